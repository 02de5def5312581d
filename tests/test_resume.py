import errno
import os
import shutil
import signal
import time
from unittest.mock import Mock

import chex
import numpy as np
import pytest
from processes import checkpoint_names, finish, hosts, last_checkpoint, wait_for
from tiny import arguments, read_file_contents, results, run, weights

from sae_jax.errors import TrainingInterrupted, UserError
from sae_jax.training import checkpoints, job, loop


@pytest.fixture(scope="module")
def keys(text_keys):
    """About 400 steps over 12 blocks, with resampling."""
    return {**text_keys, "train.tokens": 12_000, "train.passes": 3, "train.checkpoint_every": 7}


@pytest.fixture(scope="module")
def uninterrupted_run(keys, tmp_path_factory):
    directory = tmp_path_factory.mktemp("unbroken")
    finish(arguments("train", {**keys, "train.checkpoint_every": 300}, directory / "out"), directory)
    assert results(directory / "out")["saes"][0]["training"]["resampled"] > 0
    return directory / "out"


@pytest.fixture
def train_until(monkeypatch):
    """Return a function that trains in-process, sends SIGTERM at `step`, and returns the steps run."""

    def train_and_stop(step, keys, output_directory):
        dispatch_group, executed_steps = loop.dispatch_steps, []

        def dispatch_and_signal(job, states, buffer, steps):
            executed_steps.extend(steps)
            if step in steps:
                os.kill(os.getpid(), signal.SIGTERM)
            return dispatch_group(job, states, buffer, steps)

        with monkeypatch.context() as patch:
            patch.setattr(loop, "dispatch_steps", dispatch_and_signal)
            if step is None:
                run("train", keys, output_directory)
            else:
                with pytest.raises(TrainingInterrupted):
                    run("train", keys, output_directory)
        return executed_steps

    return train_and_stop


def assert_same_run(output_directory, uninterrupted_run):
    chex.assert_trees_all_equal(weights(output_directory), weights(uninterrupted_run))
    actual, expected = (
        [{**sae, "path": None} for sae in results(directory)["saes"]]
        for directory in (output_directory, uninterrupted_run)
    )
    assert actual == expected


@pytest.mark.slow
@pytest.mark.exhaustive
def test_resume_after_twenty_kills_is_bit_identical(keys, uninterrupted_run, tmp_path):
    rng, output_directory, step_count = (
        np.random.default_rng(0),
        tmp_path / "out",
        results(uninterrupted_run)["steps"],
    )
    argv, partial_save_count = arguments("train", keys, output_directory), 0
    kill_steps = [0, 0, 0, *sorted(rng.integers(1, step_count - 100, 16)), step_count]

    def is_saving():
        return any(
            "tmp" in name and int(name.split(".")[0]) > last_checkpoint(output_directory)
            for name in checkpoint_names(output_directory)
        )

    for index, kill_step in enumerate(kill_steps):
        with hosts(argv, tmp_path) as (host,):
            wait_for(lambda kill_step=kill_step: last_checkpoint(output_directory) >= kill_step, host)
            if kill_step and kill_step < step_count and index % 2:
                # A directory left by the last kill is removed before the next save begins.
                wait_for(lambda: not is_saving(), host)
                wait_for(is_saving, host)
            time.sleep(rng.uniform(0, 0.01 if kill_step else 0.8))
        assert host.status() == -signal.SIGKILL
        partial_save_count += is_saving()
    assert partial_save_count >= 3
    finish(argv, tmp_path)
    assert_same_run(output_directory, uninterrupted_run)


@pytest.mark.slow
def test_sigterm_saves_checkpoint_and_lock_blocks_second_run(keys, uninterrupted_run, tmp_path):
    output_directory = tmp_path / "out"
    argv = arguments("train", {**keys, "train.checkpoint_every": None}, output_directory)
    with hosts(argv, tmp_path) as (host,):
        wait_for((output_directory / "tensorboard").exists, host)
        os.kill(host.process.pid, signal.SIGSTOP)
        with hosts(argv, output_directory.parent / "out" / "tensorboard") as (second,):
            assert second.status() == 2
            assert "another run is using" in second.output()
        host.process.terminate()
        os.kill(host.process.pid, signal.SIGCONT)
        assert host.status() == 143
    assert f"stopped at step {last_checkpoint(output_directory)};" in host.output()
    assert 0 < last_checkpoint(output_directory) < results(uninterrupted_run)["steps"]
    finish(argv, tmp_path)
    assert_same_run(output_directory, uninterrupted_run)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_full_disk_preserves_last_checkpoint(keys, uninterrupted_run, tmp_path, train_until):
    output_directory = tmp_path / "out"
    train_until(50, keys, output_directory)
    saved_step = last_checkpoint(output_directory)
    with hosts(arguments("train", keys, output_directory), tmp_path, max_file_bytes=12_000) as (host,):
        assert host.status() == 2
    # TensorStore's threads may still be failing, and printing, while the process exits.
    (line,) = [line for line in host.output().splitlines() if "sae-jax" in line or "sae_jax" in line]
    assert line.startswith("sae-jax: cannot write")
    assert last_checkpoint(output_directory) == saved_step
    assert train_until(None, keys, output_directory)[0] == saved_step
    assert_same_run(output_directory, uninterrupted_run)


def find_largest_file(directory):
    return max(
        (path for path in directory.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size
    )


def flip_bits(directory):
    data = bytearray((path := find_largest_file(directory)).read_bytes())
    data[len(data) // 2 : len(data) // 2 + 4] = b"\x55" * 4
    path.write_bytes(data)


CORRUPTIONS = {
    "cut short": lambda directory: os.truncate(find_largest_file(directory), 100),
    "file lost": lambda directory: find_largest_file(directory).unlink(),
    "emptied": lambda directory: shutil.rmtree(directory / "default"),
    "all files empty": lambda directory: [
        os.truncate(path, 0) for path in directory.rglob("*") if path.is_file()
    ],
    "bits flipped": flip_bits,
}


@pytest.mark.slow
@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupt_checkpoint_falls_back_to_previous(text_keys, text_run, tmp_path, train_until, corruption):
    keys = {**text_keys, "train.checkpoint_every": 16}
    train_until(30, keys, tmp_path)
    assert last_checkpoint(tmp_path) == 32
    CORRUPTIONS[corruption](tmp_path / "checkpoints" / "32")
    assert train_until(None, keys, tmp_path)[0] == 16
    assert_same_run(tmp_path, text_run)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_resume_from_2x4_mesh_on_4x2_mesh(text_keys, text_run, tmp_path, train_until):
    before = train_until(30, {**text_keys, "mesh.data": 2, "mesh.model": 4, "model.shard": True}, tmp_path)
    after = train_until(None, {**text_keys, "mesh.data": 4, "mesh.model": 2}, tmp_path)
    assert before + after == list(range(results(text_run)["steps"]))
    chex.assert_trees_all_close(weights(tmp_path), weights(text_run), atol=1e-4)


def test_resume_preserves_resolved_defaults(text_keys, text_run, tmp_path, train_until, monkeypatch):
    train_until(10, text_keys, tmp_path)
    monkeypatch.setattr(job, "BASE_LEARNING_RATE", 5.0)
    train_until(None, text_keys, tmp_path)
    assert_same_run(tmp_path, text_run)


def test_resume_during_evaluation_skips_training(text_keys, text_run, tmp_path, train_until):
    output_directory = shutil.copytree(text_run, tmp_path / "moved")
    (output_directory / "results.json").unlink()
    shutil.rmtree(output_directory / "saes")
    assert train_until(None, text_keys, output_directory) == []
    assert_same_run(output_directory, text_run)


@pytest.mark.slow
def test_every_checkpoint_evaluates_in_a_fresh_process(uninterrupted_run, tmp_path):
    fvus = []
    for name in sorted(checkpoint_names(uninterrupted_run), key=int):
        finish(
            arguments(
                "evaluate",
                {"saes": uninterrupted_run / "checkpoints" / name, "model.dtype": "float32"},
                tmp_path / name,
            ),
            tmp_path,
        )
        fvus.append([sae["fvu"] for sae in results(tmp_path / name)["saes"]])
    earlier, last = fvus
    assert last == pytest.approx([sae["fvu"] for sae in results(uninterrupted_run)["saes"]], abs=1e-6)
    assert earlier == pytest.approx(last, abs=0.05)
    assert earlier != last


@pytest.mark.slow
def test_peak_memory_is_independent_of_corpus_size(array_keys, tmp_path):
    peaks = []
    for row_count in (13_288, 13_288, 123_880):
        np.save(
            path := tmp_path / "x.npy", np.random.default_rng(0).standard_normal((row_count, 256), np.float32)
        )
        keys = {
            **array_keys,
            "data.train": path,
            "train.tokens": row_count - 1000,
            "train.batch": 1024,
            "train.passes": 1,
        }
        finish(arguments("train", keys, tmp_path / str(len(peaks))), tmp_path)
        peaks.append(int((tmp_path / "host0.peak").read_text()))
    # The first run fills the compilation cache.
    assert peaks[2] < 1.1 * peaks[1]


def test_unreadable_checkpoints_do_not_restart_training(text_keys, tmp_path, train_until):
    keys = {**text_keys, "train.checkpoint_every": 16}
    train_until(30, keys, tmp_path)
    for step in ("16", "32"):
        CORRUPTIONS["cut short"](tmp_path / "checkpoints" / step)
    with pytest.raises(UserError, match="no checkpoint"):
        run("train", keys, tmp_path)
    assert sorted(checkpoint_names(tmp_path)) == ["16", "32"]


@pytest.mark.parametrize(
    "error",
    [
        ValueError("UNAVAILABLE: HTTP response code: 503"),
        ValueError("DEADLINE_EXCEEDED: timed out"),
        OSError(errno.EIO, "Input/output error"),
        Exception("Service Unavailable, 503"),
    ],
    ids=repr,
)
def test_storage_failure_leaves_the_checkpoints_unchanged(text_keys, text_run, tmp_path, monkeypatch, error):
    output_directory = shutil.copytree(text_run, tmp_path / "copy")
    (output_directory / "results.json").unlink()
    before = read_file_contents(output_directory / "checkpoints")
    monkeypatch.setattr(checkpoints.ocp.StandardCheckpointHandler, "restore", Mock(side_effect=error))
    with pytest.raises(UserError, match="it is unchanged"):
        run("train", text_keys, output_directory)
    assert read_file_contents(output_directory / "checkpoints") == before


def test_run_resumes_in_a_directory_with_wildcard_characters(text_keys, text_run, tmp_path, train_until):
    output_directory = tmp_path / "sweep*" / "run[1]"
    stopped_steps = train_until(30, text_keys, output_directory)
    assert train_until(None, text_keys, output_directory)[0] == stopped_steps[-1] + 1
    assert_same_run(output_directory, text_run)
