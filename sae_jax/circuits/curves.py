"""Ablates the top n features, neurons or residual coordinates together, in the real model."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from sae_jax.circuits.estimates import BASELINE_COMPONENTS
from sae_jax.control.sweep import PerCell, Sweep
from sae_jax.models.hooks import Activation, Component, Hook, Layer, Site
from sae_jax.probing.segments import PerToken
from sae_jax.runtime.hardware import compute_einsum
from sae_jax.sae.autoencoder import Autoencoder

FEATURES = "features"
KINDS = (FEATURES, *BASELINE_COMPONENTS)
UNIT_COUNTS = (1, 2, 4, 8, 16, 32)


class Unit(NamedTuple):
    source: int
    """The index of a feature's SAE, or the layer of a neuron or coordinate."""
    group: int
    """It is ablated at the tokens of this group."""
    unit_index: int


class _Removal(struct.PyTreeNode):
    """Sets units to 0, whatever the removals at earlier layers left of them."""

    sources: Int[Array, "kinds units"]
    indices: Int[Array, "kinds units"]
    is_removed: Bool[Array, "kinds batch tokens units"]
    weights: tuple[Autoencoder, ...]
    sites: tuple[Site, ...] = struct.field(pytree_node=False)

    def visit(
        self, component: Component, layer: Layer, positions: Int[Array, "batch tokens"], value: Activation
    ) -> tuple[Self, Activation]:
        def select_units(kind: int, source: Layer) -> Bool[Array, "batch tokens units"]:
            return self.is_removed[kind] & (self.sources[kind] == source)[None, None]

        def decode_features(sae: int) -> Activation:
            weights, x = self.weights[sae], value.reshape(-1, value.shape[-1])
            latents = jnp.minimum(self.indices[0], len(weights.decoder) - 1)
            amounts = weights.encode_dense(x)[:, latents] * weights.compute_shift_and_scale(x)[1]
            amounts = jnp.where(select_units(0, sae).reshape(amounts.shape), amounts, 0)
            return compute_einsum("tu,uw->tw", amounts, weights.decoder[latents], jnp.float32).reshape(
                value.shape
            )

        removed_features = [
            jax.lax.cond(
                (site.layer == layer) & select_units(0, sae).any(),
                lambda sae=sae: decode_features(sae),
                lambda: jnp.zeros_like(value),
            )
            for sae, site in enumerate(self.sites)
            if site.component is component
        ]
        result = value - sum(removed_features)
        for kind, kind_component in enumerate(BASELINE_COMPONENTS.values(), start=1):
            if kind_component is component:
                one_hot = jax.nn.one_hot(self.indices[kind], value.shape[-1])
                is_zeroed = compute_einsum("btu,uw->btw", select_units(kind, layer), one_hot, jnp.float32) > 0
                result = jnp.where(is_zeroed, 0, result)
        return self, result


class _CurveEdits:
    """An `EditBatch` with one edit for each of `KINDS` and `UNIT_COUNTS`."""

    def __init__(self, sweep: Sweep, units: Mapping[str, Sequence[Unit]], groups: PerToken) -> None:
        lens, max_count = sweep.lens, UNIT_COUNTS[-1]
        self._lens, self._table = lens, np.zeros((len(KINDS), max_count, 3), int)
        self._is_removable = np.zeros((len(KINDS), len(groups), max_count), bool)
        self.edited_tokens, self.entry_layers = [], []
        for kind, name in enumerate(KINDS):
            sites = []
            for rank, unit in enumerate(units[name]):
                is_feature = name == FEATURES
                self._table[kind, rank] = unit
                is_eligible = sweep.encoded.mask[unit.source] if is_feature else True
                self._is_removable[kind, :, rank] = (groups == unit.group) & is_eligible
                sites.append(
                    lens.sites[unit.source] if is_feature else Site(unit.source, BASELINE_COMPONENTS[name])
                )
            for count in UNIT_COUNTS:
                self.edited_tokens.append(np.flatnonzero(self._is_removable[kind, :, :count].any(1)))
                self.entry_layers.append(min((site.entry_layer for site in sites[:count]), default=0))

    def make_hooks(self, edit_indices: PerCell, tokens: PerCell) -> tuple[Hook, ...]:
        kinds, count_indices = np.divmod(edit_indices, len(UNIT_COUNTS))
        is_in_top = np.arange(UNIT_COUNTS[-1]) < np.array(UNIT_COUNTS)[count_indices][..., None]
        is_kind = np.arange(len(KINDS))[:, None, None] == kinds
        is_removed = self._is_removable[:, tokens] & is_in_top & is_kind[..., None]
        sources, indices = jnp.asarray(self._table[..., 0]), jnp.asarray(self._table[..., 2])
        weights = tuple(sae.device_weights for sae in self._lens.saes)
        return (_Removal(sources, indices, jnp.asarray(is_removed), weights, self._lens.sites),)


def measure_curves(
    sweep: Sweep, units: Mapping[str, Sequence[Unit]], groups: PerToken
) -> Float[np.ndarray, "kinds counts prompts"]:
    """Return the change in each prompt's readout as the first `UNIT_COUNTS` of each kind's `units` go."""
    return sweep.measure_readouts(_CurveEdits(sweep, units, groups)).reshape(len(KINDS), len(UNIT_COUNTS), -1)
