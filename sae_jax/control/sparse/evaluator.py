"""Caches the unpatched forward pass of a prompt set, and reruns it under many patches."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from sae_jax.control.sparse import passes
from sae_jax.models.batching import compute_padded_lengths, plan_batches
from sae_jax.models.decoder import Decoder
from sae_jax.models.hooks import ALL_INDICES, Component, Patch, Sites
from sae_jax.runtime.execution import get_execution_config

type SiteArrays = dict[Component, Float[np.ndarray, "*readouts layers prompts slots width"]]

SITE_COUNT_MULTIPLE, MAX_PATCH_BATCH_SIZE = 8, 32


class PatchSite(NamedTuple):
    layer: int
    component: Component
    head: int
    slot: int
    """Index into the task's named positions."""


type Addition = tuple[PatchSite, Float[np.ndarray, "#prompts width"]]
type Edit = Sequence[Addition]


@dataclasses.dataclass(frozen=True)
class PromptSet:
    rows: list[list[int]]
    slot_positions: Int[np.ndarray, "prompts slots"]
    options: Int[np.ndarray, "prompts options words"]


class ChunkShape(NamedTuple):
    row_count: int
    suffix_length: int
    """The number of trailing tokens that a patch can affect."""


def compute_chunk_shapes(*prompt_sets: PromptSet) -> dict[int, ChunkShape]:
    """Return one shape per padded length, common to all `prompt_sets`, to reuse compiled programs."""
    rows = [row for prompts in prompt_sets for row in prompts.rows]
    set_indices = np.repeat(range(len(prompt_sets)), [len(prompts.rows) for prompts in prompt_sets])
    positions = np.concatenate([prompts.slot_positions for prompts in prompt_sets])
    reached_counts = np.array([[len(row)] for row in rows]) - np.maximum(positions, 0)
    reached_counts[positions == passes.NO_POSITION] = 0
    padded_lengths, shapes = compute_padded_lengths(rows), {}
    for length in np.unique(padded_lengths).tolist():
        in_bucket = padded_lengths == length
        row_count = int(np.bincount(set_indices[in_bucket]).max())
        chunk_count = -(-row_count // max(get_execution_config().prompt_chunk_token_count // length, 1))
        shapes[length] = ChunkShape(-(-row_count // chunk_count), int(reached_counts[in_bucket].max()))
    return shapes


class PatchEvaluator:
    def __init__(
        self,
        decoder: Decoder,
        prompts: PromptSet,
        components: tuple[Component, ...],
        shapes: Mapping[int, ChunkShape],
    ) -> None:
        self.decoder, self._prompts, self._components = decoder, prompts, components
        self.prompt_count = len(prompts.rows)
        last_positions = np.array([len(row) - 1 for row in prompts.rows])[:, None]
        self._is_slot_absent = (prompts.slot_positions == passes.NO_POSITION).all(0)
        self._is_slot_before_last = (prompts.slot_positions != last_positions).any(0) & ~self._is_slot_absent
        self._is_slot_every_token = (prompts.slot_positions == ALL_INDICES).any(0)
        padded_lengths = [min(length for length in shapes if length >= len(row)) for row in prompts.rows]
        self._chunk_indices, self._clean, chunk_activations = [], [], []
        for batch in plan_batches(np.array(padded_lengths), lambda _, length: shapes[length].row_count):
            indices, suffix_length = batch.indices, shapes[batch.padded_length].suffix_length
            arrays: list[Any] = [
                *batch.pad_rows(prompts.rows),
                prompts.slot_positions[indices],
                prompts.options[indices],
            ]
            clean, activations = passes.run_clean_pass(
                decoder, passes.PromptChunk(*arrays), components, suffix_length
            )
            self._chunk_indices.append(indices)
            self._clean.append(clean)
            chunk_activations.append(activations)
        # Each prompt's first row in the concatenated chunks.
        self._row_indices = np.unique(np.concatenate(self._chunk_indices), return_index=True)[1]
        self.activations: SiteArrays = self._concatenate_chunks(chunk_activations, axis=1)
        self.final_hidden: Float[np.ndarray, "prompts width"] = self._concatenate_chunks(
            [np.asarray(clean.hidden)[-1, :, -1] for clean in self._clean], axis=0
        )

    @functools.cached_property
    def unpatched_scores(self) -> Float[np.ndarray, "prompts options"]:
        return np.asarray(
            passes.score_options(self.decoder, self.final_hidden, self._prompts.options), np.float64
        )

    def compute_final_hiddens(self, edits: Sequence[Edit]) -> Float[np.ndarray, "edits prompts width"]:
        """Return the last token's final residual stream under each edit."""
        return self._run_batched(passes.run_patched_passes, edits, self.final_hidden)

    def compute_tangents(self, edits: Sequence[Edit]) -> Float[np.ndarray, "edits prompts width"]:
        return self._run_batched(passes.run_tangent_passes, edits, np.zeros_like(self.final_hidden))

    def compute_scores(self, edits: Sequence[Edit]) -> Float[np.ndarray, "edits prompts options"]:
        """Return the options' mean logits under each edit. The residual streams stay on the device."""
        return self._run_batched(passes.run_scored_passes, edits, self.unpatched_scores)

    def compute_gradients(
        self, edit: Edit, weights: Float[np.ndarray, "readouts options"]
    ) -> tuple[Float[np.ndarray, "prompts options"], SiteArrays]:
        outputs = [
            passes.run_gradient_pass(
                self.decoder, clean, self._build_patch(edit, indices, len(edit)), weights, self._components
            )
            for clean, indices in zip(self._clean, self._chunk_indices, strict=True)
        ]
        scores, gradients = zip(*outputs, strict=True)
        return self._concatenate_chunks(scores, axis=0).astype(np.float64), self._concatenate_chunks(
            gradients, axis=2
        )

    def _run_batched(
        self, program: Callable[..., Any], edits: Sequence[Edit], unedited: Float[np.ndarray, "prompts size"]
    ) -> Float[np.ndarray, "edits prompts size"]:
        """Run `program` on batches of edits with similar start layers. No-op edits get `unedited`."""
        results, depth = np.repeat(unedited[None], len(edits), axis=0), self.decoder.depth
        edits = [
            [(site, vector) for site, vector in edit if vector.any() and not self._is_slot_absent[site.slot]]
            for edit in edits
        ]
        reaches = np.array(
            [np.min([(depth,) * 3, *(self._get_reach(site) for site, _ in edit)], 0) for edit in edits]
        )
        first_layers, _, suffix_layers = reaches.reshape(-1, 3).T
        order, site_count = np.lexsort((first_layers, suffix_layers)), max(map(len, edits), default=0)
        outputs: list[tuple[Int[np.ndarray, " batch"], Int[np.ndarray, " rows"], jax.Array]] = []

        def store_outputs(pending_count: int) -> None:
            while len(outputs) > pending_count:
                batch, indices, output = outputs.pop(0)
                results[np.ix_(batch, indices)] = np.asarray(output)[: len(batch)]

        token_budget = get_execution_config().patch_batch_token_count
        for runs_suffix in (False, True):
            edit_indices = order[
                (first_layers[order] < depth) & ((suffix_layers[order] < depth) == runs_suffix)
            ]
            for clean, indices in zip(self._clean, self._chunk_indices, strict=True):
                token_count = len(indices) * (clean.hidden.shape[2] if runs_suffix else 1)
                batch_size = int(np.clip(token_budget // token_count, 1, MAX_PATCH_BATCH_SIZE))
                for start in range(0, len(edit_indices), batch_size):
                    batch = edit_indices[start : start + batch_size]
                    first_layer, *later_layers = reaches[batch].min(0).tolist()
                    reach = passes.PatchReach(first_layer, *(later_layers if runs_suffix else (None, None)))
                    patches = [
                        self._build_patch(edits[index], indices, site_count)
                        for index in np.resize(batch, batch_size)
                    ]
                    stacked = jax.tree.map(lambda *parts: np.stack(parts), *patches)
                    outputs.append((batch, indices, program(self.decoder, clean, stacked, reach)))
                    # Build the next patches while one program runs, but queue no more than that.
                    store_outputs(1)
        store_outputs(0)
        return results

    def _get_reach(self, site: PatchSite) -> tuple[int, int, int]:
        """Return the fields of `passes.PatchReach` for `site`, with the model's depth instead of None."""
        if not self._is_slot_before_last[site.slot]:
            return site.layer, self.decoder.depth, self.decoder.depth
        needs_suffix = self._is_slot_every_token[site.slot] or site.component is Component.RESID_PRE
        return site.layer, site.layer, site.layer + (not needs_suffix)

    def _build_patch(self, edit: Edit, prompt_indices: Int[np.ndarray, " prompts"], site_count: int) -> Patch:
        architecture, site_count = (
            self.decoder.architecture,
            max(site_count + -site_count % SITE_COUNT_MULTIPLE, SITE_COUNT_MULTIPLE),
        )
        table = np.array(
            [site for site, _ in edit] + [(0, 0, ALL_INDICES, 0)] * (site_count - len(edit)), np.int32
        )
        vectors = np.zeros(
            (
                site_count,
                len(prompt_indices),
                max(
                    component.get_width(architecture)
                    for component in Component
                    if not component.is_inside_mlp
                ),
            ),
            np.float32,
        )
        for row, (_, vector) in zip(vectors, edit, strict=False):
            row[:, : vector.shape[1]] = vector.take(prompt_indices, axis=0, mode="clip")
        positions = self._prompts.slot_positions[prompt_indices][:, table[:, 3]].T
        return Patch(Sites(*table.T[:3], positions, architecture.head_width), vectors)  # type: ignore[arg-type, call-arg]

    def _concatenate_chunks(self, chunks: Sequence[Any], axis: int) -> Any:
        return jax.tree.map(lambda *parts: np.concatenate(parts, axis).take(self._row_indices, axis), *chunks)
