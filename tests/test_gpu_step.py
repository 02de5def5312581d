"""The two GPU paths. On a CPU, `fused_gpu` runs in Pallas's interpreter; `--platform=gpu` tests the chip."""

import dataclasses
import signal
import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from jax.experimental.compilation_cache import compilation_cache
from jax.extend.core import jaxprs_in_params
from processes import finish, hosts, last_checkpoint, wait_for
from tiny import arguments, results, run, weights, write_corpus, write_weights
from transformers import LlamaConfig

from sae_jax.config.targets import CHIPS
from sae_jax.planning.programs import trace_phases
from sae_jax.training.dispatch import trace_step
from sae_jax.training.synthetic import SyntheticRun, make_synthetic_job

TINY, MEDIUM, LARGE = (128, 512, 3, 64), (768, 4096, 16, 512), (2048, 32_768, 64, 4096)
"""Width, latents, k and batch."""
FULL_SIZES = [LARGE, (768, 24_576, 32, 4096), (2304, 65_536, 64, 4096)]
GPU_KERNELS = ["fused_gpu", "gathers"]
slow, needs_gpu = pytest.mark.slow, pytest.mark.accelerator("gpu")


def make_job(size, kernels, overrides=None):
    keys = {"train.kernels": kernels, "model.dtype": "bfloat16", "mesh.data": 1, "mesh.model": 1}
    job = make_synthetic_job(*size, keys | (overrides or {}))
    return job.replace_chip(CHIPS["h100"])


def replace_like(old, new):
    return jax.tree.map(lambda a, b: jax.device_put(np.asarray(b, a.dtype), a.sharding), old, new)


def start_run(job):
    """A state in mid-training: Zipfian firing rates, dead latents, and a tenth of the tokens masked."""
    training, random = SyntheticRun.start(job), np.random.default_rng(0)
    state, buffer = jax.device_get((training.state, training.buffer))
    parameters, latent_count = state.parameters, len(state.tokens_since_fired)
    parameters = parameters.replace(
        encoder_weights=0.02 * random.standard_normal(parameters.decoder.shape),
        encoder_bias=random.permutation(1.2 - 0.2 * np.log1p(np.arange(latent_count))),
        decoder_bias=0.1 * random.standard_normal(job.width),
        thresholds=jax.tree.map(lambda x: 0.05 * random.standard_normal(x.shape), parameters.thresholds),
    )
    # Positive moments keep the update continuous where a gradient is near 0.
    moments = jax.tree.map(lambda x: np.full(x.shape, 1e-10), state.moments)
    tokens_since_fired = np.where(np.arange(latent_count) % 5 == 0, 2**29, 0)
    state = state.replace(
        parameters=parameters, moments=moments, tokens_since_fired=tokens_since_fired, step=100
    )
    buffer = buffer._replace(is_usable=random.random(buffer.is_usable.shape) < 0.9)
    training.state, training.buffer = replace_like((training.state, training.buffer), (state, buffer))
    return training


def assert_steps_match_reference(size, kernels, type_name, overrides):
    training = start_run(
        job := make_job(size, kernels, {"sae.type": type_name, "train.resample": False, **overrides})
    )
    values, is_usable = jax.device_get(training.buffer)
    for step in range(2):
        before, tokens = jax.device_get(training.state), job.schedule.get_token_indices(step)
        x, mask = (
            before.site_statistics[0].scale_activations(values.reshape(-1, job.width)[tokens]),
            is_usable.ravel()[tokens],
        )
        squared_error, gradient = reference.compute_gradient(
            before.parameters,
            x,
            x,
            mask,
            before.tokens_since_fired >= 2**29,
            type_name,
            size[2],
            job.config.train.auxk,
            "bfloat16",
        )
        entry_count = mask.sum() * job.width
        parameters, moments = reference.apply_gradient(
            before.parameters,
            before.moments,
            jax.tree.map(lambda g, entry_count=entry_count: g / entry_count, gradient),
            job.config.train.learning_rate,
        )
        assert training.advance(1).fvu[0] == pytest.approx(squared_error / entry_count, rel=2e-3)
        after = jax.device_get(training.state)
        actual_change, expected_change = (
            jax.tree.map(np.subtract, new, before.parameters) for new in (after.parameters, parameters)
        )
        reference.assert_norm_close(actual_change, expected_change, 0.03)
        reference.assert_norm_close(*jax.tree.map(np.sqrt, (after.moments, moments)), 0.02)


@pytest.mark.parametrize(
    ("type_name", "overrides"),
    [
        ("topk", {}),
        pytest.param("jumprelu", {"mesh.model": 2}, marks=slow),
        pytest.param("matryoshka", {"mesh.data": 2, "mesh.model": 2}, marks=slow),
        *(pytest.param(name, {}, marks=slow) for name in ("batch_topk", "matryoshka", "jumprelu")),
        *(pytest.param(name, {"mesh.model": 2}, marks=slow) for name in ("topk", "batch_topk", "matryoshka")),
        *(
            pytest.param(name, {"mesh.data": 2, "mesh.model": 2}, marks=slow)
            for name in ("topk", "batch_topk", "jumprelu")
        ),
        pytest.param("topk", {"train.microbatches": 2, "train.auxk": 0.25}, marks=slow),
    ],
    ids=str,
)
def test_interpreted_fused_steps_match_reference(type_name, overrides):
    assert_steps_match_reference(TINY, "fused_gpu", type_name, overrides)


@slow
@pytest.mark.parametrize("type_name", reference.TYPE_NAMES)
def test_plain_steps_match_reference(type_name):
    assert_steps_match_reference(TINY, "gathers", type_name, {})


@needs_gpu
@pytest.mark.parametrize(
    ("kernels", "type_name", "overrides"),
    [
        *(("fused_gpu", name, {}) for name in reference.TYPE_NAMES),
        ("fused_gpu", "topk", {"train.microbatches": 2, "train.auxk": 0.25}),
        ("gathers", "topk", {}),
        ("gathers", "jumprelu", {}),
    ],
    ids=str,
)
def test_compiled_steps_match_reference(kernels, type_name, overrides):
    assert_steps_match_reference(MEDIUM, kernels, type_name, overrides)


@pytest.mark.parametrize(
    "size", [pytest.param(TINY, marks=slow), pytest.param(MEDIUM, marks=needs_gpu)], ids=str
)
def test_fused_resampling_matches_plain_jax(size):
    fused, plain = (start_run(make_job(size, kernels)) for kernels in GPU_KERNELS)
    restart_count = plain.advance(1).resampled[0]
    assert fused.advance(1).resampled[0] == restart_count > 0
    actual, expected = jax.device_get((fused.state, plain.state))
    restarted = expected.moments.decoder.max(1) == 0
    assert restarted.sum() == restart_count
    for rows in ("decoder", "encoder_weights"):
        assert not getattr(actual.moments, rows)[restarted].any()
        reference.assert_norm_close(
            *(getattr(s.parameters, rows)[restarted] for s in (actual, expected)), 1e-3
        )


@pytest.mark.parametrize(
    ("size", "kernels", "type_name"),
    [
        pytest.param(TINY, "fused_gpu", "topk", marks=slow),
        *(
            pytest.param(LARGE, kernels, name, marks=needs_gpu)
            for kernels in GPU_KERNELS
            for name in ("topk", "jumprelu")
        ),
    ],
    ids=str,
)
def test_step_bits_do_not_depend_on_grouping(size, kernels, type_name):
    grouped = start_run(make_job(size, kernels, {"sae.type": type_name}))
    separate = dataclasses.replace(grouped, state=jax.tree.map(jnp.copy, grouped.state))
    assert grouped.advance(16).resampled.sum() > 0
    for _ in range(16):
        separate.advance(1)
    chex.assert_trees_all_equal(grouped.state, separate.state)


def iterate_equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from iterate_equations(inner)


def find_atomic_additions(traced):
    """Floating-point scatter-adds whose indices may repeat."""
    return [
        equation
        for equation in iterate_equations(traced.jaxpr.jaxpr)
        if equation.primitive.name.replace("_", "-") in ("scatter-add", "scatter-sub")
        and jnp.issubdtype(equation.outvars[0].aval.dtype, jnp.floating)
        and not equation.params["unique_indices"]
    ]


def test_atomic_additions_are_found_in_the_cpu_kernels():
    job = make_job(TINY, "loops")
    assert find_atomic_additions(trace_step(job, job.sae_specs[0]))


@pytest.mark.parametrize("kernels", GPU_KERNELS)
@pytest.mark.parametrize(
    ("size", "overrides"),
    [
        *((size, {}) for size in FULL_SIZES),
        *(
            pytest.param(size, {"sae.type": name}, marks=slow)
            for size in FULL_SIZES
            for name in reference.TYPE_NAMES[1:]
        ),
        pytest.param(
            LARGE, {"train.auxk": 0.25, "train.microbatches": 2, "mesh.data": 2, "mesh.model": 4}, marks=slow
        ),
    ],
    ids=str,
)
def test_step_lowers_for_cuda_without_atomic_addition(kernels, size, overrides):
    job = make_job(size, kernels, overrides)
    traced = trace_step(job, job.sae_specs[0])
    assert find_atomic_additions(traced) == []
    program = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert ("mosaic_gpu" in program) == (kernels == "fused_gpu")


def test_evaluation_has_no_atomic_addition():
    programs = trace_phases(make_job(TINY, None), None, False)["evaluation"].programs
    assert [find_atomic_additions(traced) for traced in programs.values()] == [[], []]


def write_text_run_keys(directory, width, latent_count, k, batch, token_count):
    """A random Llama, and a corpus for it."""
    config = LlamaConfig(
        hidden_size=width, intermediate_size=width, num_attention_heads=2, num_hidden_layers=2, vocab_size=257
    )
    random = np.random.default_rng(0)

    def make_tensor(name, shape):
        scale = 1 if "embed" in name else shape[-1] ** -0.5
        return np.ones(shape) if "norm" in name else scale * random.standard_normal(shape)

    return {
        "model.name": write_weights(directory / "model", config, make_tensor),
        "data.train": write_corpus(
            directory / "corpus.jsonl", token_count // 30, "abcdefghijklmnopqrstuvwxyz"
        ),
        "sae.layers": 0,
        "sae.width": latent_count,
        "sae.k": k,
        "train.batch": batch,
        "train.tokens": token_count,
        "eval.tokens": token_count // 8,
        "mesh.data": 1,
        "mesh.model": 1,
    }


@slow
@pytest.mark.exhaustive
def test_interpreted_fused_run_from_text_matches_exact_kernels(tmp_path):
    keys = write_text_run_keys(tmp_path, *TINY, 2048) | {"model.dtype": "float32", "train.resample": False}
    fused, exact = (
        run("train", {**keys, "train.kernels": name}, tmp_path / name)["saes"][0]
        for name in ("fused_gpu", "loops")
    )
    assert fused["fvu"] == pytest.approx(exact["fvu"], rel=0.05)
    assert fused["fvu"] < 0.5
    assert fused["kl"] > 0
    assert (tmp_path / "fused_gpu/report.html").exists()


@slow
def test_fused_step_compiles_once_in_a_new_process():
    program = f"""
from sae_jax.training import step, synthetic
job = synthetic.make_synthetic_job(*{TINY}, {{"train.kernels": "fused_gpu"}})
training = synthetic.SyntheticRun.start(job)
training.advance(1), training.advance(2)
print(step.train_steps._cache_size())
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split()[-1] == "1"


@needs_gpu
@pytest.mark.parametrize("kernels", GPU_KERNELS)
def test_killed_run_resumes_bit_for_bit(tmp_path, request, kernels):
    keys = write_text_run_keys(tmp_path, 768, 8192, 32, 2048, 262_144) | {
        "train.passes": 8,
        "train.kernels": kernels,
    }
    words = arguments("train", {**keys, "train.checkpoint_every": 100}, resumed := tmp_path / "resumed")
    with hosts(words, tmp_path) as (host,):
        wait_for(lambda: last_checkpoint(resumed) > 0, host)
    assert host.status() == -signal.SIGKILL
    stopped_at = last_checkpoint(resumed)
    finish(words, tmp_path)
    # This process compiles every program anew, so that the bits cannot owe anything to the cache.
    jax.config.update("jax_enable_compilation_cache", False)
    request.addfinalizer(lambda: jax.config.update("jax_enable_compilation_cache", True))
    compilation_cache.reset_cache()
    unbroken = run("train", keys, tmp_path / "unbroken")
    assert 0 < stopped_at < unbroken["steps"]
    assert unbroken["saes"][0]["training"]["resampled"] > 0
    chex.assert_trees_all_equal(weights(resumed), weights(tmp_path / "unbroken"))
    assert results(resumed)["saes"][0]["fvu"] == unbroken["saes"][0]["fvu"] < 0.5


@pytest.mark.accelerator
def test_check_device_passes(tmp_path):
    checked = run("check_device", {}, tmp_path)
    assert checked["passed"], checked["checks"]
