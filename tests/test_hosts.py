import chex
import numpy as np
import pytest
from processes import checkpoint_names, finish, hosts, last_checkpoint, wait_for
from tiny import arguments, results, run, weights

ANY_MESH = {"mesh.data": None, "mesh.model": None}


def assert_runs_match(output_directory, text_run):
    chex.assert_trees_all_close(weights(output_directory), weights(text_run), atol=1e-4)
    for actual, expected in zip(results(output_directory)["saes"], results(text_run)["saes"], strict=True):
        for key in ("fvu", "dead_share", "delta_ce", "kl", "tokens"):
            assert actual[key] == pytest.approx(expected[key], abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("host_count", "mesh"),
    [
        pytest.param(2, ANY_MESH, marks=pytest.mark.exhaustive),
        (4, {"mesh.data": 2, "mesh.model": 2, "model.shard": True}),
    ],
)
def test_multi_host_matches_single_host(text_keys, text_run, tmp_path, host_count, mesh):
    outputs = finish(arguments("train", {**text_keys, **mesh}, tmp_path / "out"), tmp_path, count=host_count)
    assert_runs_match(tmp_path / "out", text_run)
    assert ["Held-out metrics" in output for output in outputs] == [True] + [False] * (host_count - 1)


@pytest.mark.slow
def test_multi_host_resumes_after_sigterm_sigkill_and_corrupt_shard(text_keys, text_run, tmp_path):
    output_directory = tmp_path / "out"
    argv = arguments("train", {**text_keys, **ANY_MESH, "train.checkpoint_every": 2}, output_directory)
    with hosts(argv, tmp_path, count=2) as (first, second):
        wait_for(lambda: last_checkpoint(output_directory) >= 4, first)
        second.process.terminate()
        assert (first.status(), second.status()) == (143, 143), first.output() + second.output()
    stopped_step = last_checkpoint(output_directory)
    assert f"stopped at step {stopped_step};" in first.output()

    for path in (output_directory / "checkpoints" / str(stopped_step)).glob("default/ocdbt.process_1/d/*"):
        path.write_bytes(b"torn")
    with hosts(argv, tmp_path, count=2) as (first, second):
        wait_for(lambda: last_checkpoint(output_directory) >= stopped_step + 4, first)
        second.process.kill()
        # The other host can wait 100 s for a heartbeat, and must not commit a partial checkpoint.
        first.process.join(3)
    assert f"Checkpoint {stopped_step} is damaged" in first.output()
    assert stopped_step + 4 <= last_checkpoint(output_directory) < results(text_run)["steps"]
    run("train", text_keys, output_directory)
    assert len([name for name in checkpoint_names(output_directory) if name.startswith("torn")]) == 1
    assert_runs_match(output_directory, text_run)


@pytest.mark.slow
def test_first_host_error_propagates_to_all_hosts(text_keys, tmp_path):
    argv = arguments("train", {**text_keys, **ANY_MESH, "train.tokens": 10**8}, tmp_path / "out")
    with hosts(argv, tmp_path, count=2) as running_hosts:
        for host in running_hosts:
            assert host.status() == 2, host.output()
            assert "train.tokens needs" in host.output()


@pytest.mark.slow
def test_multi_host_harvest_and_evaluate_match_single_host(text_keys, text_run, tmp_path):
    finish(arguments("harvest", {**text_keys, **ANY_MESH}, tmp_path / "two"), tmp_path, count=2)
    single_host_files = run("harvest", text_keys, tmp_path / "one")["activations"]
    for actual, expected in zip(results(tmp_path / "two")["activations"], single_host_files, strict=True):
        np.testing.assert_allclose(np.load(actual["path"]), np.load(expected["path"]), atol=1e-5)
    finish(
        arguments("evaluate", {"saes": text_run, "model.dtype": "float32"}, tmp_path / "eval"),
        tmp_path,
        count=2,
    )
    assert results(tmp_path / "eval")["saes"][1]["kl"] == pytest.approx(
        results(text_run)["saes"][1]["kl"], abs=1e-5
    )
