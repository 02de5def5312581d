"""Plan full-size runs from abstract shapes, without allocating arrays."""

import itertools
import math

import jax
import jax.numpy as jnp
import pytest
from tiny import arguments, results, run
from transformers import Gemma2Config, LlamaConfig

from sae_jax import cli
from sae_jax.config.loading import load_config, with_defaults
from sae_jax.config.schema import TrainConfig
from sae_jax.config.targets import CHIPS, get_chip, parse_target
from sae_jax.loading.inputs import get_model_defaults
from sae_jax.models.architecture import read_architecture
from sae_jax.planning import device_check
from sae_jax.planning.costs import count_matmul_flops
from sae_jax.planning.programs import trace_phases
from sae_jax.runtime.hardware import get_fastest_dtype
from sae_jax.training.job import TrainingJob, apply_training_defaults
from sae_jax.training.synthetic import SyntheticRun, make_synthetic_job

LLM_JP = LlamaConfig(
    hidden_size=2048,
    intermediate_size=7168,
    num_hidden_layers=24,
    num_attention_heads=16,
    vocab_size=99_584,
    max_position_embeddings=4096,
)
GEMMA_9B = Gemma2Config(
    hidden_size=3584,
    intermediate_size=14_336,
    num_hidden_layers=42,
    num_attention_heads=16,
    num_key_value_heads=8,
)


def run_plan_command(model, tmp_path, *argv):
    model.save_pretrained(tmp_path / "model")
    assert cli.main([*arguments("plan", {"model.name": tmp_path / "model"}, tmp_path / "out"), *argv]) == 0
    return results(tmp_path / "out")


def assert_no_batch_by_latents(report, batch_size, latent_count):
    """Assert that no collective transfers a [batch_size, latent_count] array or a shard of one."""
    data, model = report["mesh"]["data"], report["mesh"]["model"]
    for program, collectives in report["collectives"].items():
        for shape in (shape for collective in collectives for shape in collective["shapes"]):
            token_counts = (
                {batch_size, batch_size // data}
                if program == "step"
                else {4096, 4096 * model, 4096 * model * data}
            )
            assert not (
                len(shape) > 1 and math.prod(shape[:-1]) in token_counts and shape[-1] == latent_count
            ), (
                program,
                shape,
            )
    max_element_count = max(
        math.prod(shape) for collective in report["collectives"]["step"] for shape in collective["shapes"]
    )
    assert max_element_count < batch_size * latent_count / data


@pytest.mark.parametrize(("chip", "lowering"), [("v5p", "tpu"), ("h100", "cuda")])
def test_study_programs_lower(chip, lowering):
    config, architecture = load_config(TrainConfig, "llm_jp_3_1_8b"), read_architecture(LLM_JP)
    job = TrainingJob(
        apply_training_defaults(with_defaults(config, get_model_defaults(config, architecture)), 2048),
        2048,
        15_625,
    ).replace_chip(CHIPS[chip])
    programs = {
        name: traced
        for phase in trace_phases(job, architecture, True).values()
        for name, traced in phase.programs.items()
    }
    assert list(programs) == ["read", "step", "clean pass", "SAE", "splice", "losses", "zero-ablated loss"]
    for traced in programs.values():
        assert "stablehlo.dot_general" in traced.lower(lowering_platforms=(lowering,)).as_text()

    # Two operations per weight and token, in blocks 0 to 20 alone.
    weight_count = 21 * (4 * 2048 * 2048 + 3 * 2048 * 7168)
    assert count_matmul_flops(programs["read"].jaxpr.jaxpr) == pytest.approx(
        2 * weight_count * 4096, rel=0.02
    )


@pytest.mark.slow
@pytest.mark.parametrize(("target", "device_count"), [("h100-8", 8), ("v5p-128", 64)])
def test_study_compiles_without_batch_by_latents_collective(tmp_path, target, device_count):
    report = run_plan_command(LLM_JP, tmp_path, "--config=llm_jp_3_1_8b", f"--config.target={target}")
    data, model = report["mesh"]["data"], report["mesh"]["model"]
    assert (report["fits"], report["model_sharded"], data * model) == (True, False, device_count)
    assert report["memory"]["training"]["SAEs and optimiser"] == pytest.approx(
        3 * 4 * (4 * 32_768 * 2048 / model + 2 * 2048**2), rel=0.01
    )
    assert report["memory"]["evaluation"]["model"] == pytest.approx(2 * 1.868e9, rel=0.01)
    assert_no_batch_by_latents(report, 1024, 32_768)
    collective_shapes = [
        shape for collective in report["collectives"]["step"] for shape in collective["shapes"]
    ]
    assert [1024 // data, 64 * model] in collective_shapes


@pytest.mark.slow
def test_9b_model_with_million_latents_fits_64_v5p_chips(tmp_path):
    keys = {"target": "v5p-128", "sae.width": 2**20, "sae.k": 64, "train.tokens": 10**9, "model.shard": True}
    report = run_plan_command(GEMMA_9B, tmp_path, *(f"--config.{key}={value}" for key, value in keys.items()))
    assert report["fits"]
    assert report["bytes_per_device"] < 95e9
    assert report["memory"]["evaluation"]["model"] == pytest.approx(2 * 9.24e9 / 64, rel=0.02)
    assert_no_batch_by_latents(report, 4096, 2**20)


def test_data_parallel_traffic_and_memory_overflow_are_reported(array_keys, tmp_path, capsys):
    keys = {**array_keys, "target": "v5e-4", "sae.width": 2**25, "mesh.data": 4}
    assert cli.main(arguments("plan", keys, tmp_path)) == 0
    assert results(tmp_path)["traffic_bytes_per_step"] == pytest.approx(
        2 * 3 / 4 * 4 * 2**25 * (2 * 32 + 2), rel=0.01
    )
    assert not results(tmp_path)["fits"]
    assert "To fit:" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "device_count"),
    [
        ("v4-32", 16),
        ("v5litepod-16", 16),
        ("V5P-128", 64),
        ("v6e-8", 8),
        ("a100", 1),
        ("a100-40gb-4", 4),
        ("h100-8", 8),
    ],
)
def test_parse_target_device_count(name, device_count):
    assert parse_target(name).devices == device_count


@pytest.mark.parametrize("name", ["v9-8", "v5p-7", "v5e-0", "v5p-4096"])
def test_unknown_target_is_rejected(name, tmp_path):
    assert cli.main(arguments("plan", {"target": name}, tmp_path)) == 2


def test_matmul_flops_include_loop_iterations():
    loop = jax.make_jaxpr(lambda x: jax.lax.fori_loop(0, 5, lambda _, y: y @ jnp.ones((3, 3)), x))
    assert count_matmul_flops(loop(jnp.ones((2, 3))).jaxpr) == 5 * 2 * 2 * 3 * 3


def test_matmul_flops_use_largest_branch():
    branches = jax.make_jaxpr(lambda x: jax.lax.cond(x[0, 0] > 0, lambda: x @ x, lambda: x @ x @ x))
    assert count_matmul_flops(branches(jnp.ones((3, 3))).jaxpr) == 2 * 2 * 3**3


@pytest.mark.slow
@pytest.mark.exhaustive
def test_check_device_compares_a_mesh_with_one_cpu(tmp_path):
    report = run("check_device", {"mesh.data": 1, "mesh.model": 2}, tmp_path)
    assert report["passed"], report["checks"]
    errors = {(check["name"], check["dtype"]): check["error"] for check in report["checks"]}
    assert errors["model activations", "float32"] < 1e-5 < errors["model activations", "bfloat16"]
    assert errors["two runs of the train step", get_fastest_dtype()] == 0
    assert all(row["tokens_per_second"] > 0 for row in report["speed"])
    assert (get_chip("TPU v5 lite").flops, get_chip("TPU v5").flops, get_chip("cpu")) == (
        197e12,
        459e12,
        None,
    )


@pytest.mark.slow
def test_check_device_detects_nondeterministic_step(monkeypatch):
    advance, noise = SyntheticRun.advance, itertools.count(1)

    def advance_with_noise(training, step_count):
        advance(training, step_count)
        training.state = training.state.replace(metric_sums=training.state.metric_sums + next(noise))

    monkeypatch.setattr(SyntheticRun, "advance", advance_with_noise)
    job = make_synthetic_job(16, 64, 4, 128, {"mesh.data": 1, "mesh.model": 1})
    assert not device_check._check_determinism(job)["passed"]
