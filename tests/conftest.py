import dataclasses
import json
import os

# Set before jax starts. Subprocesses inherit the cache, and choose their own number of devices.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
os.environ.setdefault(
    "JAX_COMPILATION_CACHE_DIR", os.path.join(os.path.dirname(__file__), "..", ".jax_cache")
)
os.environ["TRANSFORMERS_VERBOSITY"] = "error"

import jax
import numpy as np
import pytest
from tiny import BOS, documents, planted, run, write_corpus, write_model

import sae_jax
from sae_jax.probing.lens import Lens
from sae_jax.runtime import execution
from sae_jax.runtime.hardware import keep_compiled_programs

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_rank_promotion", "raise")
keep_compiled_programs()


JAX_PLATFORMS = {"cpu": "cpu", "gpu": "cuda,cpu", "tpu": "tpu,cpu"}


def pytest_addoption(parser):
    parser.addoption("--platform", choices=list(JAX_PLATFORMS), default="cpu", help="JAX's default backend.")


def pytest_configure(config):
    os.environ["JAX_PLATFORMS"] = JAX_PLATFORMS[config.option.platform]
    jax.config.update("jax_platforms", os.environ["JAX_PLATFORMS"])


def pytest_runtest_setup(item):
    marker = item.get_closest_marker("accelerator")
    if marker and item.config.option.platform not in (marker.args or ("gpu", "tpu")):
        pytest.skip(f"needs --platform={' or '.join(marker.args or ('gpu', 'tpu'))}")


def pytest_ignore_collect(collection_path, config):
    if collection_path.name == "peers" and config.option.markexpr != "peers":
        return True
    return None


@pytest.fixture
def override_execution(monkeypatch):
    """Return a function that replaces fields of this process's `ExecutionConfig` for one test."""

    def override_fields(**fields):
        config = dataclasses.replace(execution.CPU_EXECUTION_CONFIG, **fields)
        monkeypatch.setattr(execution, "CPU_EXECUTION_CONFIG", config)
        execution.get_execution_config.cache_clear()

    yield override_fields
    execution.get_execution_config.cache_clear()


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def corpora(tmp_path_factory):
    """Two corpora of uneven length, in different alphabets."""
    directory = tmp_path_factory.mktemp("corpora")
    return write_corpus(directory / "en.jsonl", 400, "abcdefgh"), write_corpus(
        directory / "xx.txt", 157, "stuvwxyz"
    )


@pytest.fixture(scope="session")
def text_keys(model, corpora):
    """A small run on a small model, as overrides."""
    return {
        "model.name": model,
        "model.dtype": "float32",
        "data.train": f"{corpora[0]}:0.7,{corpora[1]}:0.3",
        "data.context": 16,
        "sae.layers": (0, 1),
        "sae.width": 136,
        "sae.k": 4,
        # No top-k choice of this run is near a tie, which a mesh's rounding could flip.
        "sae.seed": 1,
        "train.tokens": 3000,
        "train.passes": 2,
        "train.batch": 96,
        "train.shuffle": 1024,
        "train.dead_after": 300,
        "eval.tokens": 600,
        "mesh.data": 1,
        "mesh.model": 1,
    }


@pytest.fixture(scope="session")
def text_run(text_keys, tmp_path_factory):
    """The output directory of a finished `text_keys` run. Tests only read it."""
    output_directory = tmp_path_factory.mktemp("text_run")
    run("train", text_keys, output_directory)
    return output_directory


@pytest.fixture(scope="session")
def array_keys(tmp_path_factory):
    """A small run on stored activations with planted features."""
    path = tmp_path_factory.mktemp("activations") / "planted.npy"
    np.save(path, planted(9000)[0])
    sizes = {"sae.width": 136, "sae.k": 4, "train.tokens": 7680, "train.passes": 2, "train.batch": 96}
    other_keys = {
        "train.shuffle": 2048,
        "train.dead_after": 300,
        "eval.tokens": 1000,
        "model.dtype": "float32",
    }
    return {"data.train": path, "mesh.data": 1, "mesh.model": 1, **sizes, **other_keys}


@pytest.fixture(scope="session")
def study_model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("study_model"), embedding_scale=12)


@pytest.fixture(scope="session")
def study_keys(text_keys, study_model, tmp_path_factory):
    """An SAE with enough live features to draw controls from."""
    output_directory = tmp_path_factory.mktemp("study_run")
    sizes = {"sae.width": 256, "sae.k": 24, "sae.seed": 0, "data.context": 32, "eval.tokens": 2000}
    run("train", {**text_keys, **sizes, "model.name": study_model}, output_directory)
    return {"saes": output_directory, "model.dtype": "float32"}


@pytest.fixture(scope="session")
def pairs_file(tmp_path_factory):
    """The second language is the first with its words in reverse order, so every letter is shared."""
    texts = [" ".join(text.split()[:4]) for text in documents(400, "abcdefghstuvwxyz=", seed=5)]
    path = tmp_path_factory.mktemp("pairs") / "pairs.tsv"
    path.write_text("aa\tbb\n" + "".join(f"{text}.\t{' '.join(text.split()[::-1])}!\n" for text in texts))
    return path


@pytest.fixture(scope="session")
def lens(study_model, study_keys):
    return Lens(sae_jax.load_model(study_model, "float32"), sae_jax.load_sae(study_keys["saes"], layer=1))


@pytest.fixture(scope="session")
def trained_lines(text_run, corpora):
    """The first corpus's documents that `text_run` trained on whole, found in its rows."""
    lines = [json.loads(line)["text"] for line in corpora[0].read_text().splitlines()]
    tokens = np.fromfile(text_run / "token_rows/train_0.bin", "<i4")
    text = "".join(" " if token == 220 else chr(token + 33) for token in tokens[tokens != BOS])
    return [line for line in lines if len(line) > 30 and line in text]
