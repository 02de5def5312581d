"""Hooks that read and edit activations, for harvesting, splicing, ablation and steering.

A hook is a pytree that the decoder threads through its layers and calls on every activation. Its sites are
arrays, so one compilation serves every site, and `vmap` can map over them.
"""

import abc
import enum
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from sae_jax.errors import UserError
from sae_jax.models.architecture import Architecture
from sae_jax.runtime.hardware import compute_einsum

type Activation = Float[Array, "batch tokens width"]
type Layer = Int[Array, ""] | int
ALL_INDICES = -1
"""The head or position index that selects all heads or positions."""


class Component(enum.IntEnum):
    HEADS = 0
    """The concatenated attention heads, before the output projection."""
    ATTN_OUT = 1
    MLP_OUT = 2
    RESID_POST = 3
    RESID_PRE = 4
    MLP_IN = 5
    """The residual stream as the MLP reads it, before its norm. An edit leaves the stream itself alone."""
    MLP_IN_NORMED = 6
    NEURONS = 7
    """After the activation function and any gate."""

    def get_width(self, architecture: Architecture) -> int:
        if self is Component.NEURONS:
            return architecture.mlp_width
        return architecture.heads * architecture.head_width if self is Component.HEADS else architecture.width

    @property
    def is_inside_mlp(self) -> bool:
        return self >= Component.MLP_IN


class Site(NamedTuple):
    """The layer and component of an activation."""

    layer: int
    component: Component = Component.RESID_POST

    @classmethod
    def from_name(cls, layer: int | None, component: str) -> Self:
        return cls(layer or 0, Component[component.upper()])

    @property
    def entry(self) -> Site:
        """The residual-stream site from which `Decoder.resume` reaches this site."""
        return self if self.component is Component.RESID_POST else Site(self.layer, Component.RESID_PRE)

    @property
    def entry_layer(self) -> int:
        """The block whose output is `entry`, or -1 for the embedding."""
        return self.layer - (self.component is not Component.RESID_POST)


class Hook(Protocol):
    def visit(
        self, component: Component, layer: Layer, positions: Int[Array, "batch tokens"], value: Activation
    ) -> tuple[Self, Activation]:
        """Return the updated hook and the activation that replaces `value`."""
        ...


class AdditiveHook(abc.ABC):
    """A hook that adds to others of its kind, and treats padding as absent, so that rows may be padded."""

    @abc.abstractmethod
    def __add__(self, other: AdditiveHook) -> Self: ...

    @abc.abstractmethod
    def visit(
        self, component: Component, layer: Layer, positions: Int[Array, "batch tokens"], value: Activation
    ) -> tuple[Self, Activation]: ...


class Record(struct.PyTreeNode):
    """Keeps the activations at several layers: of one component, or of one for each.

    Where the components differ in width, the narrower ones are padded with zeros.
    """

    layers: Int[Array, " sites"]
    values: Float[Array, "sites batch tokens width"]
    components: tuple[Component, ...] = struct.field(pytree_node=False)

    @classmethod
    def at(
        cls,
        architecture: Architecture,
        layers: Sequence[int],
        token_shape: tuple[int, ...],
        component: Component | Sequence[Component] = Component.RESID_POST,
    ) -> Self:
        architecture.check_layers(layers)
        components = (component,) * len(layers) if isinstance(component, Component) else tuple(component)
        if len(set(zip(layers, components, strict=True))) < len(layers):
            raise UserError(f"the layers {tuple(layers)} name one layer twice")
        values = jnp.zeros(
            (
                len(layers),
                *token_shape,
                max(site_component.get_width(architecture) for site_component in components),
            )
        )
        return cls(jnp.asarray(layers), values, components)

    @classmethod
    def of(cls, architecture: Architecture, sites: Sequence[Site], token_shape: tuple[int, ...]) -> Self:
        return cls.at(
            architecture, [site.layer for site in sites], token_shape, [site.component for site in sites]
        )

    def visit(
        self, component: Component, layer: Layer, positions: Int[Array, "batch tokens"], value: Activation
    ) -> tuple[Self, Activation]:
        if component not in self.components:
            return self, value
        slot, is_match = _find_slot(self.layers, self.components, layer, component)
        padded = jnp.pad(value, ((0, 0), (0, 0), (0, self.values.shape[-1] - value.shape[-1])))
        slot_value = jnp.where(is_match, padded, self.values[slot])
        return self.replace(values=self.values.at[slot].set(slot_value)), value


class Offsets(struct.PyTreeNode):
    """Adds a vector to each token at each of several distinct sites."""

    layers: Int[Array, " sites"]
    values: Float[Array, "sites batch tokens width"]
    components: tuple[Component, ...] = struct.field(pytree_node=False)
    is_relative: bool = struct.field(pytree_node=False, default=False)
    """Whether `values` are multiples of the activation's own entries."""

    @classmethod
    def of(
        cls,
        sites: Sequence[Site],
        values: Float[Array, "sites batch tokens width"],
        is_relative: bool = False,
    ) -> Self:
        layers, components = zip(*sites, strict=True)
        return cls(cast(Array, np.int32(layers)), values, components, is_relative)

    def visit(
        self, component: Component, layer: Layer, positions: Int[Array, "batch tokens"], value: Activation
    ) -> tuple[Self, Activation]:
        if component not in self.components:
            return self, value
        slot, is_match = _find_slot(self.layers, self.components, layer, component)
        offset = jnp.where(is_match, self.values[slot], 0)
        return self, value + (offset * value if self.is_relative else offset)


def _find_slot(
    layers: Int[Array, " sites"], components: tuple[Component, ...], layer: Layer, component: Component
) -> tuple[Int[Array, ""], Bool[Array, ""]]:
    """Return the index of the site at `layer` and `component`, and whether there is one."""
    is_match = (layers == layer) & np.equal(components, component)
    return jnp.argmax(is_match), is_match.any()


class Rewrite(struct.PyTreeNode):
    """Replaces one activation by a function of it: a `jax.tree_util.Partial`, whose arrays stay data."""

    layer: Layer
    function: Callable[[Activation], Activation]
    component: Component = struct.field(pytree_node=False, default=Component.RESID_POST)

    def visit(
        self, component: Component, layer: Layer, positions: Int[Array, "batch tokens"], value: Activation
    ) -> tuple[Self, Activation]:
        if component is not self.component:
            return self, value
        # `where` would run the function at every layer, and let its NaN gradients through.
        return self, jax.lax.cond(self.layer == layer, lambda x: self.function(x), lambda x: x, value)


class Sites(struct.PyTreeNode):
    """A batch of sites. Positions are relative to each prompt's first token, excluding padding."""

    layer: Int[Array, " sites"]
    component: Int[Array, " sites"]
    head: Int[Array, " sites"]
    position: Int[Array, "sites #batch"]
    head_width: int = struct.field(pytree_node=False)
    enters_mlp: bool = struct.field(pytree_node=False, default=False)
    """Static, so that a patch with no site inside an MLP does no work at that width."""

    @classmethod
    def at(
        cls,
        architecture: Architecture,
        layer: Sequence[int],
        component: Sequence[Component] | Component = Component.RESID_POST,
        head: Sequence[int] | int = ALL_INDICES,
        position: Sequence[Sequence[int]] | Sequence[int] | int = ALL_INDICES,
    ) -> Self:
        """Each argument has one value per site, or one for all. A site's position may differ by prompt."""
        architecture.check_layers(layer)
        components, heads = (np.broadcast_to(np.asarray(values), len(layer)) for values in (component, head))
        if np.any((heads < ALL_INDICES) | (heads >= architecture.heads)):
            raise UserError(f"a head is out of range: this model has heads 0 to {architecture.heads - 1}")
        if np.any((heads != ALL_INDICES) & (components != Component.HEADS)):
            raise UserError("only Component.HEADS has heads")
        positions = np.full(len(layer), position) if np.ndim(position) == 0 else np.asarray(position)
        arrays = (layer, components, heads, positions.reshape(len(layer), -1))
        layers, component_ids, head_indices, position_indices = (
            jnp.asarray(array, jnp.int32) for array in arrays
        )
        enters_mlp = any(Component(site_component).is_inside_mlp for site_component in components.tolist())
        return cls(layers, component_ids, head_indices, position_indices, architecture.head_width, enters_mlp)


class Patch(struct.PyTreeNode):
    """Adds a vector at each site.

    A head's vector is at that head's offset in the concatenated heads. Where components differ in width, each
    uses the leading entries of its vector.
    """

    sites: Sites
    vectors: Float[Array, "sites #batch width"]

    def visit(
        self, component: Component, layer: Layer, positions: Int[Array, "batch tokens"], value: Activation
    ) -> tuple[Self, Activation]:
        sites, (batch, _, width) = self.sites, value.shape
        if component.is_inside_mlp and not sites.enters_mlp:
            return self, value
        is_match = ((sites.layer == layer) & (sites.component == int(component)))[:, None, None]
        position, head = sites.position[:, :, None], sites.head[:, None, None]
        token_mask = is_match & ((position == ALL_INDICES) | (position == positions[None]))
        head_mask = (head == ALL_INDICES) | (head == jnp.arange(width)[None, None] // sites.head_width)
        padding_width = max(width - self.vectors.shape[-1], 0)
        vectors = jnp.pad(self.vectors, ((0, 0), (0, 0), (0, padding_width)))[..., :width]
        vectors = jnp.broadcast_to(jnp.where(head_mask, vectors, 0), (len(vectors), batch, width))
        return self, value + compute_einsum("sbt,sbw->btw", token_mask, vectors, jnp.float32)
