"""Edits that add multiples of fixed directions at an SAE's site, such as ablations and their controls."""

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jaxtyping import Array, Float, Int

from sae_jax.control.sweep import PerCell, Sweep
from sae_jax.models.hooks import Hook
from sae_jax.probing.edits import FeatureEdit
from sae_jax.probing.encoded import EncodedBatch
from sae_jax.probing.lens import FeatureId
from sae_jax.probing.segments import PerToken
from sae_jax.probing.token_table import TokenTable


class Term(NamedTuple):
    """Adds `amounts` times `direction` at `tokens`, at the site of the lens's SAE of index `sae`."""

    sae: int
    direction: Float[np.ndarray, " width"] | None
    """None stands for the SAE's error at each token."""
    tokens: Int[np.ndarray, " edited"]
    amounts: Float[np.ndarray, " edited"]

    def select_tokens(self, mask: np.ndarray) -> Term:
        return self._replace(tokens=self.tokens[mask], amounts=self.amounts[mask])


class _TermGroup(NamedTuple):
    """At most one term of each edit."""

    amounts: scipy.sparse.csr_array
    """[edits, tokens]."""
    slots: Int[np.ndarray, " edits"]
    vectors: TokenTable
    is_per_token: bool
    """Whether `vectors` has a row for each token, and not for each edit."""


class Additions:
    """An `EditBatch` in which each edit is a sum of terms."""

    def __init__(self, sweep: Sweep, edits: Sequence[Sequence[Term]]) -> None:
        self._sweep, self._edit_count = sweep, len(edits)
        self.edited_tokens = [np.concatenate([term.tokens for term in terms]) for terms in edits]
        self.entry_layers = [min(sweep.lens.sites[term.sae].entry_layer for term in terms) for terms in edits]
        groups: dict[tuple[int, int | None], dict[int, Term]] = {}
        for edit_index, terms in enumerate(edits):
            for term_index, term in enumerate(terms):
                error_sae = term.sae if term.direction is None else None
                groups.setdefault((term_index, error_sae), {})[edit_index] = term
        self._groups = [self._build_group(terms, error_sae) for (_, error_sae), terms in groups.items()]

    def make_hooks(self, edit_indices: PerCell, tokens: PerCell) -> tuple[Hook, ...]:
        offsets = self._sweep.make_zero_offsets(tokens.shape)
        for group in self._groups:
            amounts = np.asarray(group.amounts[edit_indices.ravel(), tokens.ravel()]).reshape(tokens.shape)
            if amounts.any():
                vectors = group.vectors.read(tokens if group.is_per_token else edit_indices)
                values = _add_vectors(offsets.values, group.slots[edit_indices], amounts, vectors)
                offsets = offsets.replace(values=values)
        return (offsets,)

    def _build_group(self, terms: dict[int, Term], error_sae: int | None) -> _TermGroup:
        sweep, edit_indices = self._sweep, list(terms)
        saes, directions, tokens, amounts = zip(*terms.values(), strict=True)
        coordinates = np.repeat(edit_indices, list(map(len, tokens))), np.concatenate(tokens)
        shape = (self._edit_count, len(sweep.encoded.ids))
        matrix = scipy.sparse.csr_array((np.concatenate(amounts).astype(np.float32), coordinates), shape)
        slots = np.zeros(self._edit_count, int)
        slots[edit_indices] = np.array([sweep.sites.index(site) for site in sweep.lens.sites])[list(saes)]
        if error_sae is not None:
            return _TermGroup(matrix, slots, sweep.get_errors(error_sae), is_per_token=True)
        rows = np.zeros((self._edit_count, len(directions[0])), np.float32)
        rows[edit_indices] = directions
        return _TermGroup(matrix, slots, TokenTable.from_rows(rows), is_per_token=False)


class TermBuilder:
    """Makes the terms that edit features on a sweep's prompts."""

    def __init__(self, sweep: Sweep) -> None:
        self._sweep = sweep
        self._get_codes = functools.cache(lambda sae: sweep.encoded.get_scaled_codes(sae).tocsc())

    def ablate_feature(self, feature: FeatureId) -> Term:
        """Return h - z d, which preserves the SAE's error."""
        return self._make_ablation(feature, self._get_codes(feature.sae))

    def ablate_jointly(self, features: Sequence[FeatureId]) -> list[Term]:
        """A feature at a later site loses only what the ablations at earlier sites left of it."""
        lens = self._sweep.lens
        if len({lens.sites[feature.sae] for feature in features}) == 1:
            return [self.ablate_feature(feature) for feature in features]
        edits = (
            FeatureEdit.create(
                lens.saes[sae].device_weights, lens.sites[sae], lens.max_norms[sae], index, 0, True
            )
            for sae, index in features
        )
        edit = functools.reduce(operator.add, edits)
        encoded: EncodedBatch = lens.encode_on_device(self._sweep.table.tokens, edits=(edit,))[0]
        return [self._make_ablation(item, encoded.get_scaled_codes(item.sae).tocsc()) for item in features]

    def add_everywhere(self, sae: int, direction: Float[np.ndarray, " width"] | None, amount: float) -> Term:
        """Add at every token that passes the token mask."""
        tokens: PerToken = np.flatnonzero(self._sweep.encoded.mask[sae])
        return Term(sae, direction, tokens, np.full(len(tokens), amount))

    def _make_ablation(self, feature: FeatureId, codes: scipy.sparse.csc_array) -> Term:
        span = slice(*codes.indptr[feature.latent : feature.latent + 2])
        direction = self._sweep.lens.get_decoder_rows(feature.sae)[feature.latent]
        return Term(feature.sae, direction, codes.indices[span], -codes.data[span])


@functools.partial(jax.jit, donate_argnums=0)
def _add_vectors(
    offsets: Float[Array, "sites rows context width"],
    slots: Int[Array, "rows context"],
    amounts: Float[Array, "rows context"],
    vectors: Float[Array, "rows context width"],
) -> Float[Array, "sites rows context width"]:
    rows, columns = jnp.indices(slots.shape)
    return offsets.at[slots, rows, columns].add(amounts[..., None] * vectors, unique_indices=True)
