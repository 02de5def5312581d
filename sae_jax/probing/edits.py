"""Feature edits as pytree values, which combine with `+` and are passed to `logits` or `generate`."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from sae_jax.errors import UserError
from sae_jax.models.hooks import Activation, AdditiveHook, Component, Layer, Site
from sae_jax.probing.mask import compute_token_mask
from sae_jax.runtime.hardware import compute_einsum
from sae_jax.sae.autoencoder import Autoencoder

NO_FEATURE = -1
"""Pads a row of feature indices."""


def mask_first_token(change: Activation, positions: Int[Array, "batch tokens"]) -> Activation:
    """Zero `change` at position 0, which the token mask drops, and at the padding before it."""
    return jnp.where((positions > 0)[..., None], change, 0)


class _Terms(struct.PyTreeNode):
    features: Int[ArrayLike, "#batch terms"]
    is_clamp: Bool[ArrayLike, "#batch terms"]
    amounts: Float[ArrayLike, "#batch terms"]
    """The activation that a clamp sets, or else the coefficient of the added decoder row."""
    directions: Float[ArrayLike, "#batch terms width"] | None = None
    """These replace the features' own decoder rows."""


class _SaeEdit(struct.PyTreeNode):
    """All the terms of one SAE, so that it encodes once."""

    weights: Autoencoder
    layer: Layer
    max_norm: float
    terms: _Terms
    component: Component = struct.field(pytree_node=False)
    has_clamp: bool = struct.field(pytree_node=False)

    def merge(self, other: Self) -> Self:
        terms = jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=1), self.terms, other.terms)
        if not isinstance(terms.features, jax.core.Tracer):
            features, counts = np.unique(np.asarray(terms.features)[terms.is_clamp], return_counts=True)
            if counts.max(initial=0) > 1:
                raise UserError(
                    f"feature {features[counts.argmax()]} is ablated or clamped twice in one edit"
                )
        return self.replace(terms=terms, has_clamp=self.has_clamp or other.has_clamp)

    def compute_change(self, positions: Int[Array, "batch tokens"], value: Activation) -> Activation:
        token_shape, x = value.shape[:2], value.reshape(-1, value.shape[-1])
        features, is_clamp, amounts = (
            jnp.broadcast_to(leaf, (len(value), leaf.shape[1])) for leaf in jax.tree.leaves(self.terms)[:3]
        )
        amounts = jnp.broadcast_to(amounts[:, None], (*token_shape, features.shape[1]))
        if self.has_clamp:
            codes = self.weights.encode_dense(x).reshape(*token_shape, -1)
            scales = self.weights.compute_shift_and_scale(x)[1].reshape(*token_shape, 1)
            differences = amounts - jnp.take_along_axis(codes, features[:, None], axis=-1)
            # A feature's activation is defined only where the token mask passes.
            has_codes = compute_token_mask(value, positions > 0, self.max_norm)[..., None]
            differences = jnp.where(has_codes, differences * scales, 0)
            amounts = jnp.where(is_clamp[:, None], differences, amounts)
        rows = self.weights.decoder[features] if self.terms.directions is None else self.terms.directions
        change = compute_einsum("btf,bfw->btw", amounts, jnp.asarray(rows), jnp.float32)
        return mask_first_token(change, positions)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class FeatureEdit(AdditiveHook):
    """Steers, ablates or clamps features at every token but the first, and keeps the SAE's error.

    All the terms at one site read its unedited activation, so their order does not matter.
    """

    parts: tuple[_SaeEdit, ...]

    @classmethod
    def create(
        cls,
        weights: Autoencoder,
        site: Site,
        max_norm: float,
        feature: int,
        amount: ArrayLike,
        is_clamp: bool,
    ) -> Self:
        terms = _Terms(
            np.int32([[feature]]), np.array([[is_clamp]]), jnp.asarray(amount, jnp.float32).reshape(1, 1)
        )
        return cls((_SaeEdit(weights, site.layer, max_norm, terms, site.component, is_clamp),))

    @classmethod
    def create_ablation(
        cls, weights: Autoencoder, site: Site, features: Int[ArrayLike, "#batch size"]
    ) -> Self:
        """Ablate one row of `features` per batch row, outlier tokens included. NO_FEATURE pads a row."""
        terms = _Terms(features, features != NO_FEATURE, np.zeros(np.shape(features), np.float32))
        return cls((_SaeEdit(weights, site.layer, np.inf, terms, site.component, True),))

    @classmethod
    def create_along(
        cls,
        weights: Autoencoder,
        site: Site,
        max_norm: float,
        directions: Float[np.ndarray, "batch terms width"],
        features: Int[np.ndarray, "batch terms"] | None,
    ) -> Self:
        """Subtract the activations of `features` along `directions` or, with no features, add those."""
        shape, is_clamp = directions.shape[:2], features is not None
        terms = _Terms(
            np.zeros(shape, np.int32) if features is None else features,
            np.full(shape, is_clamp),
            np.full(shape, not is_clamp, np.float32),
            directions,
        )
        return cls((_SaeEdit(weights, site.layer, max_norm, terms, site.component, is_clamp),))

    def __add__(self, other: AdditiveHook) -> Self:
        if not isinstance(other, FeatureEdit):
            return NotImplemented
        parts: dict[int, _SaeEdit] = {}
        for part in self.parts + other.parts:
            key = id(part.weights.decoder)
            parts[key] = parts[key].merge(part) if key in parts else part
        return type(self)(tuple(parts.values()))

    def __repr__(self) -> str:
        descriptions = (
            f"{'clamp' if is_clamp else 'add'} feature {feature} of layer {part.layer}: {amount}"
            for part in self.parts
            for feature, is_clamp, amount in zip(
                *(leaf.ravel() for leaf in jax.tree.leaves(part.terms)[:3]), strict=True
            )
        )
        return f"FeatureEdit({'; '.join(descriptions)})"

    def visit(
        self, component: Component, layer: Layer, positions: Int[Array, "batch tokens"], value: Activation
    ) -> tuple[Self, Activation]:
        changes = (
            jax.lax.cond(
                part.layer == layer, part.compute_change, lambda _, x: jnp.zeros_like(x), positions, value
            )
            for part in self.parts
            if part.component is component
        )
        return self, sum(changes, value)
