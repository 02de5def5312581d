"""Evaluates many edits on the same prompts, recomputing only what an edit can change.

The layers up to an edit run once. Each edit reruns the later layers on the prompts that it affects, from its
first token to the last measured token, packed into rows with other edits. Only measured tokens are
unembedded. Activations stay on the device.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from sae_jax.control.predictions import Effects, FinalStreams, PredictionReader
from sae_jax.models.decoder import LOGIT_TILE, Decoder
from sae_jax.models.hooks import Activation, Hook, Offsets, Site
from sae_jax.probing.lens import Lens
from sae_jax.probing.prompt_table import NO_TOKEN, PromptTable
from sae_jax.probing.segments import PerToken, pack_segments
from sae_jax.probing.token_table import TokenTable, round_up_to_power_of_two

type PerCell = Int[np.ndarray, "rows context"]

FLUSH_TOKEN_COUNT = 8 * LOGIT_TILE
"""The number of pending final streams that triggers unembedding, so that most tiles are full."""
MIN_ROW_LENGTH = 128


class EditBatch(Protocol):
    @property
    def edited_tokens(self) -> Sequence[PerToken]:
        """For each edit, the tokens at which it may change an activation."""

    @property
    def entry_layers(self) -> Sequence[int]:
        """For each edit, the `Site.entry_layer` of its first site."""

    def make_hooks(self, edit_indices: PerCell, tokens: PerCell) -> tuple[Hook, ...]:
        """Return hooks that apply, in each cell, that cell's edit to that cell's token."""


class _Chunk(NamedTuple):
    """The tokens that are read in one forward pass."""

    edit_indices: PerToken
    tokens: PerToken
    final: Activation
    cells: tuple[PerToken, PerToken]


class Sweep:
    def __init__(
        self,
        lens: Lens,
        prompts: PromptTable | Sequence[str],
        other_sites: Iterable[Site] = (),
        chunk_token_count: int | None = None,
    ) -> None:
        """Edits may be at the sites of the lens's SAEs and at `other_sites`."""
        self.lens, self._chunk_token_count = lens, chunk_token_count
        if not isinstance(prompts, PromptTable):
            prompts = PromptTable.from_texts(lens.model.source, prompts, lens.context)
        self.table = prompts
        entries = {site.entry_layer: site.entry for site in (*other_sites, *lens.sites)}
        self.encoded, self._activations = lens.encode_on_device(
            self.table.tokens, dict.fromkeys([*lens.sites, *entries.values()])
        )
        self._entries = {layer: self._activations[site] for layer, site in entries.items()}
        self._segment_starts = np.arange(len(self.encoded.ids)) - self.encoded.positions
        # Twice the longest prompt, so that edits can share its unedited tokens.
        self._row_length = max(round_up_to_power_of_two(2 * self.table.tokens.max_length), MIN_ROW_LENGTH)
        self._width = lens.model.decoder.architecture.width
        self._errors: dict[int, TokenTable] = {}

    @property
    def prompt_count(self) -> int:
        return len(self.encoded.texts)

    @functools.cached_property
    def token_texts(self) -> list[str]:
        return self.table.tokens.decode_tokens(self.lens.model.source)

    @functools.cached_property
    def predictions(self) -> PredictionReader:
        """The unedited model's."""
        finals = TokenTable(len(self.encoded.ids), self._width)
        tokens, layer = np.arange(len(self.encoded.ids)), max(self._entries)
        for chunk in self._run_chunks(_NoEdit(self, [tokens], [layer]), tokens >= 0, reads_edited_only=True):
            finals.write(chunk.tokens, chunk.final, chunk.cells)
        return PredictionReader(self.lens.model.decoder, self.table, finals)

    def read_site(self, site: Site, tokens: PerCell) -> Activation:
        return self._activations[site].read(tokens)

    def read_entry(self, entry_layer: int, tokens: PerCell) -> Activation:
        """Return the unedited residual stream after block `entry_layer`, from which a site is reached."""
        return self._entries[entry_layer].read(tokens)

    def measure_readouts(self, edits: EditBatch) -> Float[np.ndarray, "edits prompts"]:
        """Return each prompt's readout under each edit less that without it."""
        chunks = self._run_chunks(edits, self.table.is_read, reads_edited_only=False)

        def measure(finals: FinalStreams, _: PerToken) -> Float[np.ndarray, "tokens 1"]:
            return self.predictions.compute_readout_changes(finals)[:, None]

        return self._sum_by_prompt(chunks, measure, (len(edits.entry_layers), self.prompt_count, 1))[..., 0]

    def compare_predictions(
        self, edits: EditBatch, marks: Int[np.ndarray, "edits sets size"] | None = None
    ) -> Effects:
        """Compare the predictions at the edited tokens. `marks` are sets of ids padded with `NO_TOKEN`."""
        token_sets = np.zeros((len(edits.entry_layers), 1, 1), int) if marks is None else marks
        chunks = self._run_chunks(edits, self.table.next_ids != NO_TOKEN, reads_edited_only=True)

        def measure(finals: FinalStreams, edit_indices: PerToken) -> Float[np.ndarray, "tokens measures"]:
            return self.predictions.compare(finals, token_sets[edit_indices])

        shape = (len(token_sets), self.prompt_count, 3 + token_sets.shape[1])
        sums = self._sum_by_prompt(chunks, measure, shape)
        return Effects(sums[..., 0], sums[..., 1], sums[..., 2], sums[..., 3:])

    def _sum_by_prompt(
        self,
        chunks: Iterable[_Chunk],
        measure: Callable[[FinalStreams, PerToken], Float[np.ndarray, "tokens measures"]],
        shape: tuple[int, int, int],
    ) -> Float[np.ndarray, "edits prompts measures"]:
        sums, finals = np.zeros(shape), TokenTable(2 * FLUSH_TOKEN_COUNT, self._width)
        pending: list[tuple[PerToken, PerToken]] = []

        def flush() -> None:
            edit_indices, tokens = map(np.concatenate, zip(*pending, strict=True))
            measures = measure(FinalStreams(finals, np.arange(len(tokens)), tokens), edit_indices)
            np.add.at(sums, (edit_indices, self.encoded.text_indices[tokens]), measures)
            pending.clear()

        for edit_indices, tokens, final, cells in chunks:
            for start in range(0, len(tokens), FLUSH_TOKEN_COUNT):
                part, offset = slice(start, start + FLUSH_TOKEN_COUNT), sum(len(item) for _, item in pending)
                finals.write(offset + np.arange(len(tokens[part])), final, (cells[0][part], cells[1][part]))
                pending.append((edit_indices[part], tokens[part]))
                if offset + len(tokens[part]) >= FLUSH_TOKEN_COUNT:
                    flush()
        if pending:
            flush()
        return sums

    def _run_chunks(
        self, edits: EditBatch, is_readable: Bool[np.ndarray, " tokens"], reads_edited_only: bool
    ) -> Iterator[_Chunk]:
        parts = [
            self._select_tokens(edited, is_readable, reads_edited_only) for edited in edits.edited_tokens
        ]
        edit_indices = np.repeat(np.arange(len(parts)), [len(tokens) for tokens, _, _ in parts])
        if not len(edit_indices):
            return
        tokens, is_edited, is_read = map(np.concatenate, zip(*parts, strict=True))
        layers = np.asarray(edits.entry_layers)[edit_indices]
        order, shared_lengths = _sort_segments(
            layers, self._segment_starts[tokens], self.encoded.positions[tokens], is_edited
        )
        edit_indices, tokens, layers, is_read = (
            part[order] for part in (edit_indices, tokens, layers, is_read)
        )
        positions = self.encoded.positions[tokens]
        for chunk in pack_segments(positions, shared_lengths, self._row_length, self._chunk_token_count):
            cells, first_layer = chunk.tokens, layers[chunk.covered.start]
            layer = max(entry_layer for entry_layer in self._entries if entry_layer <= first_layer)
            final = _run_remaining_layers(
                self.lens.model.decoder,
                layer,
                self.read_entry(layer, tokens[cells]),
                positions[cells],
                edits.make_hooks(edit_indices[cells], tokens[cells]),
            )
            offsets = np.flatnonzero(is_read[chunk.covered])
            indices, (rows, columns) = chunk.covered.start + offsets, chunk.cells
            yield _Chunk(edit_indices[indices], tokens[indices], final, (rows[offsets], columns[offsets]))

    def _select_tokens(
        self, edited_tokens: PerToken, is_readable: Bool[np.ndarray, " tokens"], reads_edited_only: bool
    ) -> tuple[PerToken, Bool[np.ndarray, " selected"], Bool[np.ndarray, " selected"]]:
        """Return the tokens up to each segment's last read one, and which of them are edited and read."""
        starts, indices = self._segment_starts, np.arange(len(self._segment_starts))
        is_edited, last_read = np.zeros(len(indices), bool), np.full(len(indices), -1)
        is_edited[edited_tokens] = True
        follows_edit = np.maximum.accumulate(np.where(is_edited, indices, -1)) >= starts
        is_read = is_readable & (is_edited if reads_edited_only else follows_edit)
        np.maximum.at(last_read, starts[is_read], indices[is_read])
        tokens = np.flatnonzero(indices <= last_read[starts])
        return tokens, is_edited[tokens], is_read[tokens]

    def get_errors(self, sae_index: int) -> TokenTable:
        """Return each token's activation less its reconstruction, or 0 where the token mask fails."""
        if sae_index not in self._errors:
            self._errors[sae_index] = self._compute_errors(sae_index)
        return self._errors[sae_index]

    def _compute_errors(self, sae_index: int) -> TokenTable:
        sae, token_count = self.lens.saes[sae_index], len(self.encoded.ids)
        errors, tile_size = TokenTable(token_count, self._width), 32 if token_count <= 32 else LOGIT_TILE
        for start in range(0, token_count, tile_size):
            tokens = np.minimum(np.arange(start, start + tile_size), token_count - 1)
            x = self.read_site(self.lens.sites[sae_index], tokens[None])
            mask = self.encoded.mask[sae_index][tokens[None]]
            error = _subtract_masked(x, sae.decode(sae.encode(x, mask), x), mask)
            errors.write(tokens, error, (np.zeros(tile_size, int), np.arange(tile_size)))
        return errors

    @property
    def sites(self) -> list[Site]:
        """The distinct sites of the lens's SAEs."""
        return list(dict.fromkeys(self.lens.sites))

    def make_zero_offsets(self, shape: tuple[int, ...]) -> Offsets:
        return Offsets.of(self.sites, _make_zeros((len(self.sites), *shape, self._width)))


class _NoEdit(NamedTuple):
    sweep: Sweep
    edited_tokens: list[PerToken]
    entry_layers: list[int]

    def make_hooks(self, edit_indices: PerCell, tokens: PerCell) -> tuple[Hook, ...]:
        # Zero offsets share the compiled program of real ones, and so their rounding.
        return (self.sweep.make_zero_offsets(tokens.shape),)


def _sort_segments(
    layers: PerToken, segment_ids: PerToken, positions: PerToken, is_edited: Bool[np.ndarray, " tokens"]
) -> tuple[PerToken, Int[np.ndarray, " segments"]]:
    """Return a token order, and the prefix length that each segment shares with the previous one.

    Segments are sorted by entry layer, so that a chunk skips the most blocks; then by prompt; and then by
    descending first edit position, so that later segments reuse the unedited prefix.
    """
    starts, segment = np.flatnonzero(positions == 0), np.cumsum(positions == 0) - 1
    unedited_lengths = np.diff(starts, append=len(positions))
    np.minimum.at(unedited_lengths, segment[is_edited], positions[is_edited])
    order = np.lexsort((-unedited_lengths, segment_ids[starts], layers[starts]))
    has_same_prompt = np.diff(segment_ids[starts][order], prepend=-1) == 0
    shared_lengths = np.minimum(unedited_lengths[order], np.roll(unedited_lengths[order], 1))
    return np.argsort(np.argsort(order)[segment], kind="stable"), shared_lengths * has_same_prompt


_make_zeros = jax.jit(jnp.zeros, static_argnums=0)


@jax.jit
def _subtract_masked(x: Activation, y: Activation, mask: Bool[Array, "batch tokens"]) -> Activation:
    return jnp.where(mask[..., None], x - y, 0)


@jax.jit
def _run_remaining_layers(
    decoder: Decoder,
    entry_layer: Int[Array, ""] | int,
    hidden: Activation,
    positions: Int[Array, "rows context"],
    hooks: tuple[Hook, ...],
) -> Activation:
    stream = decoder.embed_packed(jnp.zeros_like(positions), positions).replace(hidden=hidden)
    return decoder.resume(stream, hooks, entry_layer)[0].hidden
