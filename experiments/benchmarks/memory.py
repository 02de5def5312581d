"""Peak memory on a CPU: training beside `plan`'s figure at full size, and commands at ten times the data.

python experiments/benchmarks/memory.py --text=wiki_en.jsonl.gz
"""

import itertools
import json
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from absl import app, flags
from measuring import run_command
from transformers import AutoTokenizer, LlamaConfig

from sae_jax.config.schema import DataConfig
from sae_jax.data.corpora import parse_corpora
from sae_jax.data.documents import read_documents
from sae_jax.models.architecture import read_architecture
from sae_jax.models.layout import build_layout

TEXT = flags.DEFINE_string("text", None, "A corpus of at least 2,000 documents and 1M tokens.", required=True)
PAIRS = flags.DEFINE_string("pairs", None, "For the part `studies`: at least 10,000 translations.")
SAES = flags.DEFINE_string("saes", None, "For the part `studies`: a run that was not trained on --text.")
PARTS = flags.DEFINE_list("parts", ["full_size", "ten_times"], "Which to measure: these, and `studies`.")

SMALL_MODEL = "distilbert/distilgpt2"
LLM_JP = {"hidden_size": 2048, "intermediate_size": 7168, "num_hidden_layers": 24, "num_attention_heads": 16}


def write_random_llm_jp(directory: Path) -> None:
    """Random bfloat16 weights in llm-jp-3-1.8b's layout, one file to a kind of tensor."""
    config = LlamaConfig(**LLM_JP, vocab_size=99_584, max_position_embeddings=4096)
    config.save_pretrained(directory)
    AutoTokenizer.from_pretrained(SMALL_MODEL).save_pretrained(directory)
    random, index = np.random.default_rng(0), {}
    for file_index, weight_spec in enumerate(
        jax.tree.leaves(build_layout(read_architecture(config), "bfloat16"))
    ):
        shape = weight_spec.shape[weight_spec.stacked :]
        values = (
            np.ones(shape) if "norm" in weight_spec.name else 0.02 * random.standard_normal(shape, np.float32)
        )
        # Every block gets the same numbers, which changes neither memory nor time.
        tensors = dict.fromkeys(
            map(weight_spec.name.format, range(config.num_hidden_layers)), values.astype(jnp.bfloat16)
        )
        safetensors.numpy.save_file(tensors, directory / f"{file_index}.safetensors")
        index |= dict.fromkeys(tensors, f"{file_index}.safetensors")
    (directory / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))


def measure_full_size(directory: Path) -> None:
    write_random_llm_jp(directory / "model")
    keys = {"model.name": directory / "model", "data.train": TEXT.value, "eval.tokens": 128}
    keys |= {"train.tokens": 3072, "train.passes": 1, "train.batch": 1024, "train.shuffle": 3072}
    run_command("plan", {**keys, "target": "cpu"}, directory / "plan", preset="llm_jp_3_1_8b")
    planned = json.loads((directory / "plan/results.json").read_text())["bytes_per_device"] / 1e9
    measured = run_command("train", keys, directory / "train", preset="llm_jp_3_1_8b")["GB"]
    print(f"Full size: planned {planned:.2f} GB, measured {measured:.2f} GB, {planned / measured - 1:+.1%}")


def measure_data_scaling(directory: Path) -> None:
    peaks = []
    # The first run only fills the compilation cache, so that the other two start alike.
    for run_index, scale in enumerate((1, 1, 10)):
        documents = read_documents(parse_corpora("--text", TEXT.value)[0], DataConfig())
        lines = (json.dumps({"text": text}) for text in itertools.islice(documents, 200 * scale))
        (directory / "text.jsonl").write_text("\n".join(lines))
        keys = {
            "model.name": SMALL_MODEL,
            "data.train": directory / "text.jsonl",
            "sae.layers": 0,
            "sae.width": 1024,
        }
        keys |= {"train.tokens": 65_536 * scale, "train.passes": 1, "train.batch": 4096, "eval.tokens": 256}
        peaks.append(run_command("train", keys, directory / f"run{run_index}")["GB"])
    print(f"Ten times: {peaks[1]:.2f} GB, then {peaks[2]:.2f} GB, {peaks[2] / peaks[1] - 1:+.1%}")


def measure_studies(directory: Path) -> None:
    size_settings = {"browse": ("eval.tokens", 16_384), "cross_lingual": ("sharing.pairs", 1000)}
    inputs = {"browse": {"data.held_out": TEXT.value}, "cross_lingual": {"pairs": PAIRS.value}}
    for command, (key, size) in size_settings.items():
        keys = {"saes": SAES.value, **inputs[command]}
        peaks = [
            run_command(command, {**keys, key: size * scale}, directory / f"{command}{scale}")["GB"]
            for scale in (1, 10)
        ]
        print(f"{command}: {peaks[0]:.2f} GB, then {peaks[1]:.2f} GB, {peaks[1] / peaks[0] - 1:+.1%}")


def main(_: list[str]) -> None:
    for part in PARTS.value:
        with tempfile.TemporaryDirectory() as directory:
            {"full_size": measure_full_size, "ten_times": measure_data_scaling, "studies": measure_studies}[
                part
            ](Path(directory))


if __name__ == "__main__":
    app.run(main)
