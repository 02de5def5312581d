"""What the key `saes` names: saved SAEs, or the SAEs inside a training checkpoint."""

import dataclasses
import functools
import operator
import os
from collections.abc import Callable
from typing import Any

import jax
from etils import epath, epy

from sae_jax.config.loading import update_config
from sae_jax.config.schema import TrainConfig
from sae_jax.data.activation_split import hash_span
from sae_jax.data.hashes import HASH_FILES, DataHashes
from sae_jax.data.packing import read_passage_ids
from sae_jax.data.rows import Span
from sae_jax.data.split import TOKEN_DIRECTORY, Split
from sae_jax.errors import UserError
from sae_jax.loading.inputs import list_activation_files, load_split, move_activations
from sae_jax.models.source import ModelSource
from sae_jax.runtime import files, hosts, runs
from sae_jax.runtime.fingerprints import FULL_HASH_VERSION, fingerprint_arrays, fingerprint_file
from sae_jax.sae.files import find_saes
from sae_jax.sae.formats.directories import HUB
from sae_jax.sae.record import Origin, get_common_bos
from sae_jax.sae.sae import Sae

# Only a checkpoint needs the trainer, which is slow to import.
with epy.lazy_imports():
    from sae_jax.training import checkpoints, job, step


@dataclasses.dataclass(frozen=True)
class SaeReference:
    path: str
    origin: Origin
    load: Callable[[], Sae]


@dataclasses.dataclass(frozen=True)
class TrainingRun:
    """The `train` run whose directory contains the SAEs."""

    split: Split
    format_version: int
    activation_fingerprints: dict[str, str]
    """By the path of each .npy file."""

    @classmethod
    def open(cls, record: dict[str, Any], run_directory: epath.Path) -> TrainingRun:
        def locate_file(path: str) -> str:
            """Resolve a missing `path` relative to `run_directory`, in case both were moved."""
            if "directory" not in record or epath.Path(path).exists():
                return path
            return os.path.normpath(os.path.join(run_directory, os.path.relpath(path, record["directory"])))

        fingerprints = dict(list_activation_files(record["inputs"]))
        paths = {path: locate_file(path) for path in fingerprints}
        split = move_activations(load_split(record["split"], run_directory), paths)
        version = record.get("format_version", 1)
        return cls(split, version, {paths[path]: value for path, value in fingerprints.items()})

    def is_unchanged(self, span: Span) -> bool:
        if not epath.Path(span.path).exists():
            return False
        expected = self.activation_fingerprints.get(span.path)
        return expected is None or expected == fingerprint_file(span.path, self.format_version)


@dataclasses.dataclass(frozen=True)
class SaeCollection:
    references: list[SaeReference]
    stored_hashes: DataHashes
    run: TrainingRun | None
    compute_fingerprints: Callable[[int], list[str]]
    """Returns each SAE's fingerprint for a format version."""

    @property
    def held_out(self) -> tuple[Span, ...]:
        return self.run.split.held_out if self.run else ()

    @property
    def bos(self) -> int | None:
        return get_common_bos(sae.origin for sae in self.references)

    def load_training_hashes(self, source: ModelSource | None) -> DataHashes:
        """Formats 1 and 2 hashed no windows and no rows, so those come from the run's data if it is there."""
        hashes = self.stored_hashes
        if self.run is None or self.run.format_version >= FULL_HASH_VERSION:
            return hashes
        for span in filter(self.run.is_unchanged, self.run.split.train):
            if span.holds_activations:
                hashes |= hash_span(span)
            elif source is not None:
                hashes |= DataHashes.from_texts(
                    source.attach_text(ids).text for ids in read_passage_ids(span)
                )
        return hashes

    def check_held_out_files(self) -> None:
        """In a changed .npy file, the run's held-out indices may point at its training rows."""
        for span in self.held_out:
            if self.run and not self.run.is_unchanged(span):
                raise UserError(
                    f"{span.path} has changed or moved since the SAE was trained: "
                    "name the data as data.held_out, and what was trained on is left out"
                )

    def check_single(self) -> None:
        layers = [reference.origin.layer for reference in self.references]
        if repeated := [
            reference for reference in self.references if layers.count(reference.origin.layer) > 1
        ]:
            raise UserError(
                f"several SAEs read the same layer: set --config.saes to one, such as {repeated[0].path}"
            )
        if len(layers) > 1:
            raise UserError(f"set --config.layer to one of {', '.join(map(str, layers))}")


def open_saes(address: str, layer: int | None) -> SaeCollection:
    if not address.startswith(HUB):
        path = files.resolve_path(address)
        if path.name.isdigit() and path.parent.name == checkpoints.DIRECTORY and path.exists():
            return _open_checkpoint(path, layer)
        if not (path / "saes").exists() and (
            steps := checkpoints.list_saved_steps(path / checkpoints.DIRECTORY)
        ):
            raise UserError(
                f"{path} has not finished: resume it, or name {path / checkpoints.DIRECTORY / str(steps[-1])}"
            )
    lazy_saes = find_saes(address, layer)
    sae_directories = [sae.directory for sae in lazy_saes]
    training_run, run_addresses = (
        None,
        {directory.address.rpartition("/saes/")[0] for directory in sae_directories},
    )
    if (
        len(run_addresses) == 1
        and (run_address := run_addresses.pop())
        and not run_address.startswith(HUB)
        and (record := _read_train_record(epath.Path(run_address)))
    ):
        training_run = TrainingRun.open(record, epath.Path(run_address))
    hashes = [
        DataHashes.load(paths[0].parent)
        for directory in sae_directories
        if (paths := [directory.fetch(name) for name in HASH_FILES if name in directory.names])
    ]
    return SaeCollection(
        [SaeReference(sae.directory.address, sae.origin, sae.load) for sae in lazy_saes],
        functools.reduce(operator.or_, hashes, DataHashes()),
        training_run,
        functools.cache(lambda version: [sae.compute_fingerprint(version) for sae in lazy_saes]),
    )


def _read_train_record(run_directory: epath.Path) -> dict[str, Any] | None:
    record = files.read_json(run_directory / runs.CONFIG) if (run_directory / runs.CONFIG).exists() else None
    return record if isinstance(record, dict) and record.get("command") == "train" else None


def _open_checkpoint(path: epath.Path, layer: int | None) -> SaeCollection:
    run_directory = path.parent.parent
    record = _read_train_record(run_directory)
    if record is None:
        raise UserError(
            f"the checkpoint {path} needs its run's {runs.CONFIG}, which is not in {run_directory}"
        )
    config = update_config(
        runs.read_recorded_config(TrainConfig, record), {"mesh.data": None, "mesh.model": None}
    )
    run = TrainingRun.open(record, run_directory)
    split = run.split
    has_tokens = not split.train[0].holds_activations and epath.Path(split.train[0].path).exists()
    bos = split.train[0].read_bos() if has_tokens else None
    training_job = job.TrainingJob(config, record["activation_width"], sum(len(span) for span in split.train))
    if layer not in (None, *(config.sae.layers or ())):
        raise UserError(f"{path} has no SAE for layer {layer}, only for {config.sae.layers}")
    states = checkpoints.read_checkpoint(path, training_job.get_state_shapes())
    if states is None:
        raise UserError(f"the checkpoint {path} is damaged")
    model, references = record["inputs"].get("model.name", [config.model.name])[0], []
    for spec, state in zip(training_job.sae_specs, states, strict=True):
        if layer in (None, spec.site.layer):
            max_norm = float(state.site_statistics[0].max_norm)
            origin = Origin(
                model, context=config.data.context, max_norm=max_norm, bos=bos, **spec.get_origin_fields()
            )
            weights = hosts.fetch_arrays(
                step.extract_sae(state, spec.dictionary_type, spec.k, training_job.mesh)
            )
            references.append(
                SaeReference(f"{path}/{spec.name}", origin, functools.partial(Sae, weights, origin, None))
            )

    def compute_fingerprints(version: int) -> list[str]:
        if version < FULL_HASH_VERSION:
            return [str(path)]
        return [fingerprint_arrays(jax.tree.leaves(sae.load().weights)) for sae in references]

    return SaeCollection(
        references,
        DataHashes.load(run_directory / TOKEN_DIRECTORY),
        run,
        functools.cache(compute_fingerprints),
    )
