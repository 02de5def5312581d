"""Encodes texts with a model and its SAEs."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jaxtyping import Array, Float, Int

from sae_jax.errors import UserError
from sae_jax.models.decoder import Decoder
from sae_jax.models.hooks import Activation, Hook, Record, Site
from sae_jax.models.language_model import LanguageModel
from sae_jax.models.source import TokenisedText
from sae_jax.probing.encoded import EncodedBatch
from sae_jax.probing.fit import check_fit, get_site
from sae_jax.probing.mask import compute_token_mask
from sae_jax.probing.segments import PackedChunk, PerToken, pack_segments, sort_by_prefix
from sae_jax.probing.text_table import TextTable
from sae_jax.probing.token_table import TokenTable, round_up_to_power_of_two
from sae_jax.sae.record import get_common_bos
from sae_jax.sae.sae import Sae

BATCH_CHARACTERS = 2**15
"""Characters per batch of `Lens.stream`, which bounds its memory."""
PROMOTED_TOKEN_COUNT = 10
SHORT_ROW_LENGTHS = (32, 128)


class FeatureId(NamedTuple):
    sae: int
    """The index of its SAE in a lens."""
    latent: int


class Lens:
    """A model with SAEs that were validated against it. Each SAE is identified by its index in `saes`."""

    def __init__(self, model: LanguageModel, *saes: Sae, context: int | None = None) -> None:
        if not saes:
            raise UserError("a lens needs at least one SAE")
        model = model.with_bos(get_common_bos(sae.origin for sae in saes))
        self._attach_saes(model, saes, check_fit(model.source, model.decoder, saes, model.mesh), context)

    def _attach_saes(
        self, model: LanguageModel, saes: Sequence[Sae], max_norms: Sequence[float], context: int | None
    ) -> None:
        self.model, self.saes, self.max_norms, self._requested_context = (
            model,
            tuple(saes),
            max_norms,
            context,
        )
        self.sites = tuple(map(get_site, saes))
        self.layers = tuple(site.layer for site in self.sites)
        model.decoder.architecture.check_context(self.context)

    @staticmethod
    def create_unchecked(
        model: LanguageModel, saes: Sequence[Sae], max_norms: Sequence[float], context: int | None
    ) -> Lens:
        """Return a lens without validating that `saes` fit the model."""
        lens = Lens.__new__(Lens)
        lens._attach_saes(model, saes, max_norms, context)
        return lens

    def select_sae(self, *indices: int) -> Lens:
        """Return a lens with those SAEs alone."""
        saes, max_norms = (
            [self.saes[index] for index in indices],
            [self.max_norms[index] for index in indices],
        )
        return Lens.create_unchecked(self.model, saes, max_norms, self._requested_context)

    def identify_sae(self, index: int) -> dict[str, int]:
        """Return the keys that name an SAE in results: its layer, and its index if layers repeat."""
        has_repeats = len(set(self.layers)) < len(self.layers)
        return {"layer": self.layers[index], **({"sae": index} if has_repeats else {})}

    def identify_feature(self, feature: FeatureId) -> dict[str, int]:
        return {**self.identify_sae(feature.sae), "feature": feature.latent}

    def get_decoder_rows(self, sae_index: int) -> Float[np.ndarray, "latents width"]:
        return np.asarray(self.saes[sae_index].weights.decoder)

    @property
    def context(self) -> int:
        return (
            self._requested_context
            or self.saes[0].origin.context
            or self.model.source.architecture.default_context
        )

    def encode(
        self, texts: Sequence[str] | Sequence[TokenisedText], earlier: EncodedBatch | None = None
    ) -> EncodedBatch:
        """Encode `texts`, keeping every activation on the host. For many texts, use `stream`.

        `earlier` is the same texts encoded at an earlier layer with this context; the pass resumes from it.
        """
        table, width = TextTable.from_texts(self.model.source, texts, self.context), self._width
        sites = (*self.sites, *{self.sites[0].entry} - set(self.sites))
        activations = np.empty((len(sites), len(table.ids), width), np.float32)

        def copy_to_host(indices: PerToken, chunk: PackedChunk, values: Mapping[Site, Activation]) -> None:
            for destination, site in zip(activations, sites, strict=True):
                destination[indices] = np.asarray(values[site])[chunk.cells]

        encoded = self._encode_table(table, sites, copy_to_host, earlier=earlier)
        entry = activations[sites.index(self.sites[0].entry)]
        return dataclasses.replace(encoded, activations=activations[: len(self.saes)], entry=entry)

    def encode_on_device(
        self, table: TextTable, sites: Iterable[Site] = (), edits: tuple[Hook, ...] = ()
    ) -> tuple[EncodedBatch, dict[Site, TokenTable]]:
        """Return the codes, and on the device the activations at `sites`.

        Each site is read after the `edits` at earlier sites, and before those at its own.
        """
        tables = {site: TokenTable(len(table.ids), self._width) for site in sites}

        def store(indices: PerToken, chunk: PackedChunk, values: Mapping[Site, Activation]) -> None:
            for site, destination in tables.items():
                destination.write(indices, values[site], chunk.cells)

        # Padding one prompt to a chunk would multiply the cost of every SAE's encoder.
        row_length = next((length for length in SHORT_ROW_LENGTHS if len(table.ids) <= length), None)
        return self._encode_table(table, tables, store, edits=edits, single_row_length=row_length), tables

    @property
    def _width(self) -> int:
        return self.model.decoder.architecture.width

    def _encode_table(
        self,
        table: TextTable,
        other_sites: Iterable[Site],
        store: Callable[[PerToken, PackedChunk, Mapping[Site, Activation]], None],
        *,
        earlier: EncodedBatch | None = None,
        edits: tuple[Hook, ...] = (),
        single_row_length: int | None = None,
    ) -> EncodedBatch:
        """Return all but the activations, of which `store` gets each chunk's with its tokens' indices."""
        order, prefix_lengths = sort_by_prefix(table.ids, table.positions)
        shape, decoder = (len(self.saes), len(order)), self.model.decoder
        sites = list(dict.fromkeys([*self.sites, *other_sites]))
        mask, scales = np.empty(shape, bool), np.empty(shape, np.float32)
        code_parts: list[list[scipy.sparse.csr_array]] = [[] for _ in self.saes]
        is_text = (table.ids != self.model.source.bos) & (table.positions > 0)
        row_length = single_row_length or self.context
        if table.max_length > row_length:
            row_length = round_up_to_power_of_two(table.max_length)
        for chunk in pack_segments(table.positions[order], prefix_lengths, row_length, single_row_length):
            indices, tokens = order[chunk.covered], order[chunk.tokens]
            start = (None, 0) if earlier is None else (earlier.entry[tokens], earlier.blocks_run)
            hooks = (Record.of(decoder.architecture, sites, tokens.shape), *edits)
            recorded = _read_activations(decoder, table.ids[tokens], table.positions[tokens], hooks, *start)
            store(indices, chunk, values := dict(zip(sites, recorded, strict=True)))
            for index, (sae, site) in enumerate(zip(self.saes, self.sites, strict=True)):
                chunk_mask = _compute_token_mask(x := values[site], is_text[tokens], self.max_norms[index])
                outputs = (chunk_mask, sae.compute_scales(x), *sae.encode(x, chunk_mask))
                mask[index, indices], scales[index, indices], *codes = (
                    np.asarray(part)[chunk.cells] for part in outputs
                )
                code_parts[index].append(_make_sparse_codes(sae.latent_count, *codes))
        inverse_order, empty = np.argsort(order), np.empty((*shape, 0), np.float32)
        all_codes = [scipy.sparse.vstack(parts, format="csr")[inverse_order] for parts in code_parts]
        return EncodedBatch(*table, empty, mask, all_codes, scales, empty[0], self.sites[0].entry_layer + 1)

    def stream(self, texts: Iterable[str] | Iterable[TokenisedText]) -> Iterator[EncodedBatch]:
        batch: list[Any] = []
        character_count = 0
        for text in texts:
            batch.append(text)
            character_count += len(text if isinstance(text, str) else text.text)
            if character_count >= BATCH_CHARACTERS:
                yield self.encode(batch)
                batch, character_count = [], 0
        if batch:
            yield self.encode(batch)

    def get_promoted_tokens(self, sae_index: int, features: Sequence[int]) -> list[list[str]]:
        """Return the tokens whose logits each decoder row raises most, through the unembedding alone."""
        token_ids: list[list[int]] = []
        for start in range(0, len(features), 128):
            rows = self.get_decoder_rows(sae_index)[np.resize(features[start : start + 128], 128)]
            token_ids += _compute_promoted_tokens(self.model.decoder, rows).tolist()
        return [[self.decode_token(token) for token in tokens] for tokens in token_ids[: len(features)]]

    def decode_token(self, token: int) -> str:
        """Decode one token. A token that is only part of a character is shown by its id."""
        text = self.model.source.tokenizer.decode([token])
        return text if text and "\ufffd" not in text else f"[token {token}]"


def _make_sparse_codes(
    latent_count: int, values: Float[np.ndarray, "tokens k"], indices: Int[np.ndarray, "tokens k"]
) -> scipy.sparse.csr_array:
    tokens, slots = np.nonzero(values)
    return scipy.sparse.csr_array(
        (values[tokens, slots], (tokens, indices[tokens, slots])), (len(values), latent_count)
    )


_compute_token_mask = jax.jit(compute_token_mask)


@jax.jit
def _read_activations(
    decoder: Decoder,
    ids: Int[Array, "rows context"],
    positions: Int[Array, "rows context"],
    hooks: tuple[Record, *tuple[Hook, ...]],
    hidden: Float[Array, "rows context width"] | None,
    start: int,
) -> list[Float[Array, "rows context width"]]:
    stream = decoder.embed_packed(ids, positions)
    stream = stream if hidden is None else stream.replace(hidden=hidden)
    return list(decoder.run(stream, hooks, start, hooks[0].layers.max() + 1)[1][0].values)


@jax.jit
def _compute_promoted_tokens(
    decoder: Decoder, rows: Float[Array, "features width"]
) -> Int[Array, "features tokens"]:
    # Subtracting the logits of the zero vector removes the contribution of the final norm's bias.
    return jax.lax.top_k(
        decoder.compute_logits(rows) - decoder.compute_logits(jnp.zeros_like(rows[:1])), PROMOTED_TOKEN_COUNT
    )[1]
