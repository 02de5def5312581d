import chex
import pytest
from tiny import results, run, weights

from sae_jax.config.targets import CHIPS
from sae_jax.runtime.execution import build_execution_config, build_target_execution_config


def test_sizes_scale_with_device_memory_but_sampling_does_not():
    small, reference, large = (build_execution_config("gpu", size * 10**9) for size in (6, 12, 48))
    for field in ("max_score_count", "generation_row_count", "kv_cache_bytes", "patch_batch_token_count"):
        assert 8 * getattr(small, field) == 4 * getattr(reference, field) == getattr(large, field)
    assert 2 * small.chunk_token_count == reference.chunk_token_count == large.chunk_token_count
    assert small.sampling_token_count == large.sampling_token_count


def test_planned_sizes_equal_those_from_the_reported_memory_limit():
    assert build_target_execution_config(CHIPS["h100"]) == build_execution_config(
        "gpu", int(0.75 * 79 * 2**30)
    )


@pytest.mark.slow
def test_training_result_does_not_depend_on_execution_config(
    text_keys, text_run, tmp_path, override_execution
):
    override_execution(chunk_token_count=80, steps_per_group=3, max_pending_count=2, max_score_count=136 * 50)
    actual = run("train", text_keys, tmp_path)["saes"]
    chex.assert_trees_all_close(weights(tmp_path), weights(text_run), atol=1e-4)
    for entry, expected in zip(actual, results(text_run)["saes"], strict=True):
        assert entry["tokens"] == expected["tokens"]
        assert entry["fvu"] == pytest.approx(expected["fvu"], rel=1e-4)
