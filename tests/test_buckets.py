"""gs:// paths, with a local directory as a fake bucket."""

import importlib.machinery
import sys
import time
import types

import chex
import numpy as np
import pytest
from etils import epath
from fsspec.implementations.local import LocalFileSystem
from tiny import results, run, weights

from sae_jax.errors import UserError
from sae_jax.runtime import lock
from sae_jax.training import checkpoints, loop


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    class Bucket(LocalFileSystem):
        """Mimic gcsfs: paths have no protocol, and directories are implicit."""

        cachable = False

        def __init__(self, **_):
            super().__init__(auto_mkdir=True)

        @classmethod
        def _strip_protocol(cls, path):
            name = str(path).rpartition("://")[2].rstrip("/")
            return name if name.startswith("/") else f"{tmp_path}/{name}"

        def ls(self, path, detail=False, **options):
            entries = [
                {**entry, "name": entry["name"].removeprefix(f"{tmp_path}/")}
                for entry in super().ls(path, True)
            ]
            return entries if detail else [entry["name"] for entry in entries]

    fake_gcsfs = types.ModuleType("gcsfs")
    fake_gcsfs.__spec__ = importlib.machinery.ModuleSpec("gcsfs", None)
    monkeypatch.setitem(sys.modules, "gcsfs", fake_gcsfs)
    monkeypatch.setattr(type(epath.backend.fsspec_backend), "_get_filesystem", lambda *_: Bucket())
    monkeypatch.setattr(lock, "HEARTBEAT_SECONDS", 0.2)
    # Orbax reaches a bucket through TensorStore's own client, so it is given the local directory.
    opener = lambda path: checkpoints.Checkpoints(epath.Path(Bucket._strip_protocol(path)))  # noqa: E731
    monkeypatch.setattr(loop, "Checkpoints", opener)
    (tmp_path / "bucket").mkdir()
    return tmp_path / "bucket"


@pytest.mark.slow
def test_commands_read_and_write_bucket_paths(bucket, text_keys, text_run, corpora):
    for path in corpora:
        (bucket / path.name).write_bytes(path.read_bytes())
    keys = {**text_keys, "data.train": "gs://bucket/en.jsonl:0.7,gs://bucket/xx.txt:0.3"}
    assert run("train", keys, "gs://bucket/run")["saes"][0]["path"] == "gs://bucket/run/saes/layer_0"
    chex.assert_trees_all_equal(weights(bucket / "run"), weights(text_run))
    assert len(list((bucket / "run/tensorboard").iterdir())) == 1

    mesh = {"mesh.data": 1, "mesh.model": 1, "model.dtype": "float32"}
    evaluated_saes = run("evaluate", {"saes": "gs://bucket/run", **mesh}, "gs://bucket/again")["saes"]
    assert evaluated_saes[1]["kl"] == pytest.approx(results(text_run)["saes"][1]["kl"])
    activations_path = run("harvest", keys, "gs://bucket/harvest")["activations"][0]["path"]
    assert np.load(bucket / "harvest/activations/layer_0.npy").shape == (3000, 32)
    train_report = run(
        "train", {"data.train": activations_path, "sae.width": 64, "sae.k": 4, **mesh}, "gs://bucket/stored"
    )
    assert 0 < train_report["saes"][0]["fvu"] < 1


def test_live_lease_blocks_and_expired_lease_does_not(bucket):
    directory = epath.Path("gs://bucket/run")
    with (
        lock.lock_directory(directory),
        pytest.raises(UserError, match="another run is using"),
        lock.lock_directory(directory),
    ):
        pass
    assert not (bucket / "run/.lock").exists()
    (bucket / "run/.lock").write_text("left by a killed run")
    start_time = time.monotonic()
    with lock.lock_directory(directory):
        assert time.monotonic() - start_time > 3 * lock.HEARTBEAT_SECONDS
