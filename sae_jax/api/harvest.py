"""Writes the activations that pass the token mask to one .npy file per site."""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from typing import IO, Any

import jax
import numpy as np
from etils import epath
from jax.sharding import Mesh
from jaxtyping import Bool

from sae_jax.config.loading import require_resolved
from sae_jax.config.schema import TrainConfig, to_tuple
from sae_jax.data.budget import DEFAULT_TOKEN_COUNTS
from sae_jax.data.packing import TokenFile
from sae_jax.data.passages import Passage
from sae_jax.data.row_sources import save_row_sources
from sae_jax.data.rows import Span, compute_interleaved_order, interleave_rows, prefetch_batches
from sae_jax.data.split import Split, count_tokens
from sae_jax.loading.inputs import Inputs
from sae_jax.models.hooks import Site
from sae_jax.probing.activations import Reader, get_chunk_row_count, measure_max_norms, read_activations
from sae_jax.probing.mask import compute_token_mask
from sae_jax.probing.provenance import HELD_OUT_SUFFIX, Provenance
from sae_jax.runtime import files, hosts
from sae_jax.runtime.fingerprints import fingerprint_file
from sae_jax.runtime.progress import create_progress_bar
from sae_jax.runtime.sharding import choose_mesh_shape, make_mesh

SPARE_FRACTION = 1.0
"""Extra fraction of `train.tokens` to tokenise, to replace the tokens that the mask drops."""


def harvest_activations(
    inputs: Inputs, config: TrainConfig, split: Split, directory: epath.Path
) -> dict[str, Any]:
    """Write the files of `split` into `directory`, and return the content of results.json."""
    assert inputs.source is not None
    mesh = make_mesh(*choose_mesh_shape(config.mesh, jax.device_count(), config.mesh.model or 1))
    components = to_tuple(config.sae.component)
    names = {
        Site.from_name(layer, component): f"layer_{layer}" + f"_{component}" * (len(components) > 1)
        for layer in require_resolved(config.sae.layers)
        for component in components
    }
    reader = inputs.load_reader(config.model, list(names), mesh, all_layers=False)
    max_norms = measure_max_norms(reader, split.train, mesh)
    provenances = Provenance.from_model(inputs.source, reader, require_resolved(config.data.context), mesh)
    entries = []
    subsets = {
        "": (split.train, config.train.tokens or DEFAULT_TOKEN_COUNTS["train.tokens"]),
        HELD_OUT_SUFFIX: (split.held_out, count_tokens(split.held_out)),
    }
    for suffix, (spans, token_count) in subsets.items():
        if not spans:
            continue
        paths = [directory / f"{name}{suffix}.npy" for name in names.values()]
        masks = _write_activations(reader, spans, token_count, max_norms, paths, mesh)
        hosts.run_on_first_host(functools.partial(_save_sources, inputs.token_files, spans, paths, masks))
        for path, mask, max_norm, provenance in zip(paths, masks, max_norms, provenances, strict=True):
            origin = dataclasses.replace(provenance.origin, max_norm=max_norm)
            hosts.run_on_first_host(
                functools.partial(dataclasses.replace(provenance, origin=origin).save_sidecar, path)
            )
            entries.append(
                {
                    "layer": origin.layer,
                    "path": str(path),
                    "tokens": int(mask.sum()),
                    "width": inputs.width,
                    "held_out": bool(suffix),
                }
            )
    return {"activations": entries, "overlap_dropped": split.overlap_count}


def _write_activations(
    reader: Reader,
    spans: Sequence[Span],
    token_count: int,
    max_norms: Sequence[float],
    paths: Sequence[epath.Path],
    mesh: Mesh,
) -> Bool[np.ndarray, "sites rows context"]:
    """Return which tokens of the interleaved rows were written."""
    dataset, counts = interleave_rows(spans), [0] * len(paths)
    masks = np.zeros((len(paths), len(dataset), spans[0].context), bool)
    chunk_row_count = get_chunk_row_count(spans[0].context, len(dataset), mesh)
    with contextlib.ExitStack() as stack:
        bar = stack.enter_context(create_progress_bar("harvesting", token_count, "token"))
        outputs = {
            site_index: stack.enter_context(files.write_atomically(path))
            for site_index, path in enumerate(paths)
            if hosts.is_first_host()
        }
        for chunk_index, rows in enumerate(prefetch_batches(dataset, chunk_row_count, mesh)):
            start = chunk_index * chunk_row_count
            values, is_usable = hosts.fetch_arrays(read_activations(reader, rows, mesh))
            for site_index, activations in enumerate(values):
                mask = np.array(compute_token_mask(activations, is_usable, max_norms[site_index]))
                mask &= mask.cumsum().reshape(mask.shape) <= token_count - counts[site_index]
                masks[site_index, start : start + chunk_row_count] = mask[: len(dataset) - start]
                counts[site_index] += int(mask.sum())
                if site_index in outputs:
                    _append_rows(outputs[site_index], activations[mask], counts[site_index])
            bar.update(min(counts) - bar.n)
            if min(counts) == token_count:
                break
    return masks


def _save_sources(
    token_files: Sequence[TokenFile],
    spans: Sequence[Span],
    paths: Sequence[epath.Path],
    masks: Bool[np.ndarray, "sites rows context"],
) -> None:
    files_by_name = {epath.Path(file.span.path).name: file for file in token_files}
    passages: list[Passage] = []
    parts = []
    for span in spans:
        file = files_by_name[epath.Path(span.path).name]
        parts.append(len(passages) + file.get_passage_indices(len(span)))
        passages += file.passages
    passage_indices = np.concatenate(parts)[compute_interleaved_order(spans)]
    for path, mask in zip(paths, masks, strict=True):
        save_row_sources(path, fingerprint_file(path), passages, passage_indices[mask])


def _append_rows(file: IO[bytes], rows: np.ndarray, total_row_count: int) -> None:
    """NumPy pads a header so that the first axis can grow in place."""
    file.seek(0)
    np.lib.format.write_array_header_1_0(
        file, {"descr": "<f4", "fortran_order": False, "shape": (total_row_count, rows.shape[1])}
    )
    file.seek(0, 2)
    file.write(rows.astype("<f4").tobytes())
