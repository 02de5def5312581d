"""Layers of a decoder block. Weights may be bfloat16; activations are float32."""

import functools
import itertools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from sae_jax.models.architecture import Architecture
from sae_jax.runtime.hardware import compute_einsum
from sae_jax.runtime.sharding import ALL

type Memory = Float[Array, "#batch kv_heads seen head_width"]
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "silu": jax.nn.silu,
}


class Linear(struct.PyTreeNode):
    weight: Float[Array, "*layers outputs inputs"]
    bias: Float[Array, "*layers outputs"] | None = None
    split_axis: int | None = struct.field(pytree_node=False, default=None)
    """The axis of `weight`, counted from the end, that is split over all devices."""

    def gather_weight(self) -> Linear:
        """All-gather a sharded weight. The gathered copy is live only while it is used."""
        if self.split_axis is None:
            return self
        axis = self.weight.ndim + self.split_axis
        return Linear(jax.lax.all_gather(self.weight, ALL, axis=axis, tiled=True), self.bias)

    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        y = compute_einsum(
            "ti,oi->to", x.reshape(-1, x.shape[-1]), self.gather_weight().weight, self.weight.dtype
        )
        if self.bias is not None:
            y += self.bias[None]
        return y.reshape(*x.shape[:-1], -1)

    def get_rows(self, indices: Int[Array, "*batch"]) -> Float[Array, "*batch inputs"]:
        return index_weights(self.gather_weight().weight, indices).astype(jnp.float32)


class Norm(struct.PyTreeNode):
    scale: Float[Array, "*layers width"]
    bias: Float[Array, "*layers width"] | None = None

    def __call__(
        self, x: Float[Array, "*batch width"], architecture: Architecture
    ) -> Float[Array, "*batch width"]:
        if architecture.norm == "layer":
            x -= x.mean(-1, keepdims=True)
        x *= _freeze(
            jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + architecture.norm_epsilon), architecture
        )
        x *= jnp.broadcast_to(self.scale + 1 if architecture.norm == "rms_plus_one" else self.scale, x.shape)
        return x if self.bias is None else x + jnp.broadcast_to(self.bias, x.shape)


def index_weights(
    weights: Float[Array, "entries ..."], index: Int[Array, "..."] | int
) -> Float[Array, "..."]:
    """Return `weights[index]`. On a CPU, index bfloat16 as uint16 to avoid upcasting the whole array."""

    def index_as_uint16() -> Float[Array, "..."]:
        # The barrier keeps XLA from copying all the bits ahead of the loop over layers.
        barrier_weights, barrier_index = jax.lax.optimization_barrier((weights, index))
        return barrier_weights.view(jnp.uint16)[barrier_index].view(jnp.bfloat16)

    if weights.dtype != jnp.bfloat16:
        return weights[index]
    return jax.lax.platform_dependent(cpu=index_as_uint16, default=lambda: weights[index])


def apply_soft_cap(x: Float[Array, "*shape"], cap: float | None) -> Float[Array, "*shape"]:
    return x if cap is None else cap * jnp.tanh(x / cap)


def apply_rope(
    x: Float[Array, "batch heads tokens head_width"],
    positions: Int[Array, "batch tokens"],
    frequencies: tuple[float, ...],
) -> Float[Array, "batch heads tokens head_width"]:
    """Rotary position embedding, pairing each coordinate with the one half a head away."""
    angles = positions[:, None, :, None].astype(jnp.float32) * jnp.asarray(frequencies)[None, None, None]
    # Without the barrier, XLA recomputes the sines for every head.
    cos, sin = jax.lax.optimization_barrier((jnp.cos(angles), jnp.sin(angles)))
    first_half, second_half = jnp.split(x, 2, axis=-1)
    return jnp.concatenate(
        [first_half * cos - second_half * sin, second_half * cos + first_half * sin], axis=-1
    )


def compute_attention(
    queries: Float[Array, "batch heads tokens head_width"],
    kv_segments: Sequence[tuple[Memory, Memory]],
    attention_mask: Bool[Array, "batch tokens seen"],
    architecture: Architecture,
) -> Float[Array, "batch heads tokens head_width"]:
    """Attend over consecutive (keys, values) segments, without the copy that concatenation needs."""
    batch, _, _, head_width = queries.shape
    grouped = queries.reshape(batch, architecture.kv_heads, -1, head_width) * architecture.attention_scale
    scores = jnp.concatenate(
        [compute_einsum("bhtd,bhsd->bhts", grouped, keys, keys.dtype) for keys, _ in kv_segments], -1
    )
    scores = apply_soft_cap(scores, architecture.attention_cap).reshape(*queries.shape[:3], -1)
    # A finite mask value avoids NaN in padding rows, where every key is masked.
    weights = jax.nn.softmax(jnp.where(attention_mask[:, None], scores, -1e30)).reshape(
        *grouped.shape[:3], -1
    )
    ends = list(itertools.accumulate(keys.shape[2] for keys, _ in kv_segments))
    segment_outputs = (
        compute_einsum("bhts,bhsd->bhtd", segment_weights, values, values.dtype)
        for segment_weights, (_, values) in zip(
            jnp.split(_freeze(weights, architecture), ends[:-1], -1), kv_segments, strict=True
        )
    )
    return functools.reduce(jnp.add, segment_outputs).reshape(queries.shape)


def _freeze(x: Float[Array, "*shape"], architecture: Architecture) -> Float[Array, "*shape"]:
    return jax.lax.stop_gradient(x) if architecture.is_frozen else x
