"""Asynchronous, atomic Orbax checkpoints, which open on any mesh."""

import contextlib
import glob
import logging
import os
import re
import uuid
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
from etils import epath
from jaxtyping import Array, UInt32

from sae_jax.errors import UserError, get_first_line
from sae_jax.runtime import files, hosts
from sae_jax.training.checkpoint_schema import (
    StoredTree,
    from_adam_layout,
    from_stored_tree,
    to_adam_layout,
    to_stored_tree,
)
from sae_jax.training.step import TrainState

DIRECTORY = "checkpoints"
MAX_CHECKPOINT_COUNT = 2
DAMAGE_STATUSES = ("DATA_LOSS", "FAILED_PRECONDITION", "INVALID_ARGUMENT", "NOT_FOUND", "OUT_OF_RANGE")


class Checkpoints:
    """The data position and the shuffle follow from the step, so the states are all that is stored."""

    def __init__(self, run_directory: epath.Path) -> None:
        self._directory = run_directory / DIRECTORY
        self._orbax_directory = _alias_without_wildcards(run_directory) / DIRECTORY
        self._manager: ocp.CheckpointManager | None = None

    def restore(self, shapes: Sequence[TrainState]) -> list[TrainState] | None:
        """Restore the last checkpoint or, if it is corrupt, the previous one. A corrupt one is renamed."""
        steps = hosts.run_on_first_host(lambda: list_saved_steps(self._directory))
        if not steps:
            return None
        newest = self._directory / str(steps[-1])
        if states := read_checkpoint(newest, shapes):
            return states
        states = read_checkpoint(self._directory / str(steps[-2]), shapes) if len(steps) > 1 else None
        if states is None and len(steps) > 1:
            # Two corrupt checkpoints suggest a storage fault, and restarting would discard the run.
            raise UserError(
                f"no checkpoint in {self._directory} can be read: check the storage, or move them away"
            )
        renamed_path = hosts.run_on_first_host(
            lambda: str(newest.rename(self._directory / f"torn_{newest.name}_{uuid.uuid4().hex[:4]}"))
        )
        if hosts.is_first_host():
            logging.getLogger(__name__).warning(
                "Checkpoint %s is damaged, and was moved to %s.", newest.name, renamed_path
            )
        return states

    def save(self, step: int, states: Sequence[TrainState]) -> None:
        """Block until `states` are copied to the host. Raise if the previous save failed."""
        with self._translate_write_errors():
            if self._manager is None:
                options = ocp.CheckpointManagerOptions(
                    max_to_keep=MAX_CHECKPOINT_COUNT, cleanup_tmp_directories=True
                )
                self._manager = ocp.CheckpointManager(self._orbax_directory, options=options)
            trees = [*map(to_stored_tree, states)]
            checkpoint = {"states": trees, "checksum": _compute_checksum(trees)}
            self._manager.save(step, args=ocp.args.StandardSave(checkpoint), force=True)

    def wait(self) -> None:
        if self._manager is not None:
            with self._translate_write_errors():
                self._manager.wait_until_finished()

    @contextlib.contextmanager
    def _translate_write_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            # TensorStore puts the OS error last, after the full request.
            cause = (
                "No space left on device" if "No space left" in str(error) else get_first_line(error)[:200]
            )
            raise UserError(
                f"cannot write to {self._directory} ({cause}); the same command resumes the run"
            ) from error


def list_saved_steps(directory: epath.Path) -> list[int]:
    return (
        sorted(int(path.name) for path in directory.iterdir() if path.name.isdigit())
        if directory.exists()
        else []
    )


def read_checkpoint(path: epath.Path, shapes: Sequence[TrainState]) -> list[TrainState] | None:
    """Return the states, or None on all hosts if any host finds the checkpoint corrupt."""
    layouts = [*map(to_stored_tree, shapes)]
    trees = _read_trees(path, layouts)
    if trees is None and (adam_trees := _read_trees(path, [*map(to_adam_layout, layouts)])):
        trees = [*map(from_adam_layout, adam_trees)]
    return None if trees is None else list(map(from_stored_tree, shapes, trees, strict=True))


def _read_trees(path: epath.Path, layouts: list[StoredTree]) -> list[StoredTree] | None:
    checksum = jax.ShapeDtypeStruct((), jnp.uint32, sharding=layouts[0]["max_norm"].sharding)
    checkpoint, storage_failure = None, ""
    try:
        # The bare handler has no barrier, at which the other hosts would wait for one that has failed.
        checkpoint = ocp.StandardCheckpointHandler().restore(
            _alias_without_wildcards(path) / "default",
            args=ocp.args.StandardRestore({"states": layouts, "checksum": checksum}),
        )
    except Exception as error:  # Orbax raises the base class for a shard that it cannot read.
        cause = error.__cause__ or error
        if isinstance(cause, jax.errors.JaxRuntimeError | MemoryError):
            raise
        storage_failure = "" if _indicates_corruption(cause) else get_first_line(cause)[:200]
    is_unreachable, is_damaged = hosts.all_reduce_max(bool(storage_failure), checkpoint is None)
    if is_unreachable:
        raise UserError(
            f"cannot read {path} ({storage_failure or 'on another host'}); "
            "it is unchanged, so run the same command once the storage responds"
        )
    if is_damaged or checkpoint is None:
        return None
    return (
        checkpoint["states"]
        if int(_compute_checksum(checkpoint["states"])) == int(checkpoint["checksum"])
        else None
    )


def _indicates_corruption(error: BaseException) -> bool:
    """Whether the storage responded, with a missing file or with content that does not parse."""
    # TensorStore raises ValueError for every failure, with the status code first.
    if status := re.match(r"([A-Z_]+): ", str(error)):
        return status[1] in DAMAGE_STATUSES
    return isinstance(error, FileNotFoundError | LookupError | ValueError)


def _alias_without_wildcards(directory: epath.Path) -> epath.Path:
    """Orbax globs its directory's path unescaped, so it gets a symbolic link in place of such a path."""
    if glob.escape(os.fspath(directory)) == os.fspath(directory):
        return directory
    if files.is_remote(directory):
        raise UserError(f"checkpoints in a bucket cannot have *, ? or [ in their path, as {directory} has")
    os.symlink(directory, alias := files.create_scratch_directory() / "alias")
    return alias


@jax.jit
def _compute_checksum(trees: list[StoredTree]) -> UInt32[Array, ""]:
    """Sum the leaves as uint32, which is independent of the mesh. Orbax does not detect changed bytes."""
    return jnp.stack(
        [jax.lax.bitcast_convert_type(leaf, jnp.uint32).sum() for leaf in jax.tree.leaves(trees)]
    ).sum()
