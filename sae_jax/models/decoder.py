"""One decoder for all families, as a pytree of weights with its blocks stacked."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Bool, Float, Int

from sae_jax.models.architecture import Architecture
from sae_jax.models.hooks import Activation, Component, Hook, Layer
from sae_jax.models.layers import (
    ACTIVATIONS,
    Linear,
    Norm,
    apply_rope,
    apply_soft_cap,
    compute_attention,
    index_weights,
)
from sae_jax.runtime.hardware import prevent_fusion
from sae_jax.runtime.sharding import ALL

LOGIT_TILE = 256
"""Tokens per unembedding tile, which bounds the memory of the logits."""


class Cache(struct.PyTreeNode):
    """Keys and values of the tokens that have been run."""

    keys: Float[Array, "layers batch kv_heads capacity head_width"]
    values: Float[Array, "layers batch kv_heads capacity head_width"]
    valid_mask: Bool[Array, "batch capacity"]
    length: Int[Array, ""]


class AttentionSpans(struct.PyTreeNode):
    """Which keys each token attends to, in space linear in the tokens.

    A token sees a key if its rank is from the key's start up to, but not including, the key's end.
    """

    ranks: Int[Array, "#batch tokens"]
    key_starts: Int[Array, "#batch keys"]
    key_ends: Int[Array, "batch keys"]
    key_positions: Int[Array, "batch keys"]

    def compute_mask(
        self, positions: Int[Array, "batch tokens"], window: Int[Array, ""]
    ) -> Bool[Array, "batch tokens keys"]:
        ranks, is_near = self.ranks[:, :, None], positions[:, :, None] - self.key_positions[:, None] < window
        return (self.key_starts[:, None] <= ranks) & (ranks < self.key_ends[:, None]) & is_near


class Stream(struct.PyTreeNode):
    """The state of a forward pass between layers."""

    hidden: Activation
    positions: Int[Array, "batch tokens"]
    spans: AttentionSpans
    cache: Cache | None
    past: Cache | None = None
    """Earlier tokens that are read and never written, so that passes under `vmap` share one copy."""


class Block(struct.PyTreeNode):
    attention_norm: Norm
    query: Linear
    key: Linear
    value: Linear
    output: Linear
    mlp_norm: Norm
    up: Linear
    down: Linear
    gate: Linear | None = None
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    attention_output_norm: Norm | None = None
    mlp_output_norm: Norm | None = None


class Decoder(struct.PyTreeNode):
    """Pass it to `jax.jit` as an argument: closed over, its weights would be compiled in."""

    embedding: Linear
    position_embedding: Linear | None
    blocks: Block
    final_norm: Norm | None
    """None, like `unembedding`, when only the first layers were loaded."""
    unembedding: Linear | None
    architecture: Architecture = struct.field(pytree_node=False)

    @property
    def depth(self) -> int:
        """How many blocks are loaded."""
        return self.blocks.query.weight.shape[0]

    @property
    def cache_bytes_per_token(self) -> int:
        head_size = self.architecture.head_width * self.embedding.weight.dtype.itemsize
        return 2 * self.depth * self.architecture.kv_heads * head_size

    def freeze(self) -> Decoder:
        """Return this decoder with constant attention patterns and norm scales under `grad` and `jvp`."""
        return self.replace(architecture=dataclasses.replace(self.architecture, is_frozen=True))

    def create_cache(self, batch: int, capacity: int) -> Cache:
        shape = (self.depth, batch, self.architecture.kv_heads, capacity, self.architecture.head_width)
        zeros = jnp.zeros(shape, self.embedding.weight.dtype)
        return Cache(zeros, zeros, jnp.zeros((batch, capacity), bool), jnp.int32(0))

    def embed(
        self,
        tokens: Int[Array, "batch tokens"],
        valid_mask: Bool[Array, "batch tokens"] | None = None,
        cache: Cache | None = None,
        past: Cache | None = None,
    ) -> Stream:
        """Start a forward pass. `valid_mask` is False on padding, which may be on either side."""
        valid_mask = jnp.ones(tokens.shape, bool) if valid_mask is None else valid_mask
        start: Any = 0
        if cache is not None:
            start = cache.length
            valid_mask = jax.lax.dynamic_update_slice_in_dim(cache.valid_mask, valid_mask, start, axis=1)
            cache = cache.replace(valid_mask=valid_mask, length=start + tokens.shape[1])
        if past is not None:
            start += past.valid_mask.shape[1]
            valid_mask = jnp.hstack(
                [jnp.broadcast_to(past.valid_mask, (len(valid_mask), past.valid_mask.shape[1])), valid_mask]
            )
        key_positions = jnp.maximum(jnp.cumsum(valid_mask, axis=1, dtype=jnp.int32) - 1, 0)
        positions = jax.lax.dynamic_slice_in_dim(key_positions, start, tokens.shape[1], axis=1)
        # Left padding sees the first valid token, so that its values do not depend on its length.
        ranks = jnp.maximum(start + jnp.arange(tokens.shape[1])[None], valid_mask.argmax(1, keepdims=True))
        key_count = valid_mask.shape[1]
        spans = AttentionSpans(
            ranks, jnp.arange(key_count)[None], jnp.where(valid_mask, key_count, 0), key_positions
        )
        return self._create_stream(tokens, positions, spans, cache).replace(past=past)

    def embed_packed(
        self, tokens: Int[Array, "batch tokens"], positions: Int[Array, "batch tokens"]
    ) -> Stream:
        """Start a forward pass over packed rows, with no attention between texts.

        A token at position p follows the latest one at p - 1, so texts may share a prefix.
        """
        columns = jnp.arange(tokens.shape[1])[None]
        starts_branch = (columns[:, :, None] > columns[:, None]) & (
            positions[:, :, None] <= positions[:, None]
        )
        branch_ends = jnp.where(starts_branch, columns[:, :, None], tokens.shape[1]).min(1)
        return self._create_stream(
            tokens, positions, AttentionSpans(columns, columns, branch_ends, positions), None
        )

    def _create_stream(
        self,
        tokens: Int[Array, "batch tokens"],
        positions: Int[Array, "batch tokens"],
        spans: AttentionSpans,
        cache: Cache | None,
    ) -> Stream:
        hidden = self.embedding.get_rows(tokens) * self.architecture.embedding_scale
        if self.position_embedding is not None:
            hidden += self.position_embedding.get_rows(positions)
        return Stream(hidden, positions, spans, cache)

    def run[Hooks: tuple[Hook, ...]](
        self, stream: Stream, hooks: Hooks, start: Layer = 0, stop: Layer | None = None
    ) -> tuple[Stream, Hooks]:
        """Runs blocks `start` to `stop - 1`. The bounds may be traced, except under `grad`."""
        return jax.lax.fori_loop(
            start, self.depth if stop is None else stop, self._make_block_step(0), (stream, hooks)
        )

    def run_to_last_token(
        self, stream: Stream, hooks: tuple[Hook, ...], start: Layer = 0
    ) -> Float[Array, "batch width"]:
        """Return the last token's final residual stream.

        For the other tokens, the last block computes only keys and values.
        """
        carry = self.run(stream, hooks, start, self.depth - 1)
        return self._make_block_step(-1)(self.depth - 1, carry)[0].hidden[:, 0]

    def resume[Hooks: tuple[Hook, ...]](
        self, stream: Stream, hooks: Hooks, after: Layer, component: Component = Component.RESID_POST
    ) -> tuple[Stream, Hooks]:
        """Resume from the residual stream after block `after`, applying `hooks` to it first.

        For a `component` other than RESID_POST, `stream` must be the input of that block.
        """
        if component is not Component.RESID_POST:
            return self.run(stream, hooks, start=after)
        hooks, hidden = _apply_hooks(hooks, Component.RESID_POST, after, stream.positions, stream.hidden)
        return self.run(stream.replace(hidden=hidden), hooks, start=after + 1)

    def compute_logits(self, hidden: Float[Array, "*batch width"]) -> Float[Array, "*batch vocabulary"]:
        logits = (self.unembedding or self.embedding)(self._apply_final_norm(hidden))
        return apply_soft_cap(logits, self.architecture.logit_cap)

    def compute_selected_logits(
        self, hidden: Float[Array, "batch width"], tokens: Int[Array, "batch chosen"]
    ) -> Float[Array, "batch chosen"]:
        rows = (self.unembedding or self.embedding).get_rows(tokens)
        return apply_soft_cap(
            (rows * self._apply_final_norm(hidden)[:, None]).sum(-1), self.architecture.logit_cap
        )

    def compute_log_probabilities(
        self, hidden: Float[Array, "*batch width"]
    ) -> Float[Array, "*batch vocabulary"]:
        return jax.nn.log_softmax(prevent_fusion(lambda: self.compute_logits(hidden), hidden))

    def make_logit_function(
        self, hidden: Float[Array, "batch width"]
    ) -> Callable[[Int[Array, " ids"]], Float[Array, "batch ids"]]:
        """Return a function from token ids to their logits, rounded as in `compute_logits`."""
        weight = (self.unembedding or self.embedding).gather_weight().weight
        normed = self._apply_final_norm(hidden).astype(weight.dtype)

        def compute_logits(ids: Int[Array, " ids"]) -> Float[Array, "batch ids"]:
            rows = index_weights(weight, ids)
            logits = prevent_fusion(lambda: Linear(rows)(normed), hidden)
            return apply_soft_cap(logits, self.architecture.logit_cap)

        return compute_logits

    def get_specs(self) -> Decoder:
        """Return the partition spec of each weight."""

        def make_spec(module: Linear | Norm) -> Linear | Norm:
            specs = jax.tree.map(lambda _: P(), module)
            if isinstance(module, Norm) or module.split_axis is None:
                return specs
            return specs.replace(weight=P(*[None] * (module.weight.ndim + module.split_axis), ALL))

        return jax.tree.map(make_spec, self, is_leaf=lambda node: isinstance(node, Linear | Norm))

    def _apply_final_norm(self, hidden: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
        if self.final_norm is None:
            raise ValueError(f"only the first {self.depth} layers were loaded, so there are no logits")
        return self.final_norm(hidden, self.architecture)

    def _make_block_step[Hooks: tuple[Hook, ...]](
        self, first_column: int
    ) -> Callable[[Layer, tuple[Stream, Hooks]], tuple[Stream, Hooks]]:
        """Return a loop body that runs one block and its hooks on the tokens from `first_column` on."""

        # Under `grad`, each block's weights would otherwise be kept a second time.
        @functools.partial(jax.checkpoint, prevent_cse=False, policy=jax.checkpoint_policies.dots_saveable)
        def run_block(layer: Layer, carry: tuple[Stream, Hooks]) -> tuple[Stream, Hooks]:
            stream, hooks = carry

            def apply_hooks(component: Component, value: Activation) -> Activation:
                nonlocal hooks
                hooks, value = _apply_hooks(
                    hooks, component, layer, stream.positions[:, -value.shape[1] :], value
                )
                return value

            return self._run_block(layer, stream, apply_hooks, first_column), hooks

        return run_block

    def _run_block(
        self,
        layer: Layer,
        stream: Stream,
        apply_hooks: Callable[[Component, Activation], Activation],
        first_column: int,
    ) -> Stream:
        architecture = self.architecture
        block: Block = jax.tree.map(lambda stacked: index_weights(stacked, layer), self.blocks)

        def apply_norm(norm: Norm | None, x: Activation) -> Activation:
            return x if norm is None else norm(x, architecture)

        hidden = apply_hooks(Component.RESID_PRE, stream.hidden)
        heads, cache = self._compute_heads(
            block, layer, stream, apply_norm(block.attention_norm, hidden), first_column
        )
        attended = block.output(apply_hooks(Component.HEADS, heads))
        hidden = hidden[:, first_column:] + apply_hooks(
            Component.ATTN_OUT, apply_norm(block.attention_output_norm, attended)
        )

        x = apply_hooks(
            Component.MLP_IN_NORMED, apply_norm(block.mlp_norm, apply_hooks(Component.MLP_IN, hidden))
        )
        activation = ACTIVATIONS[architecture.activation]
        neurons = activation(block.up(x)) if block.gate is None else activation(block.gate(x)) * block.up(x)
        hidden += apply_hooks(
            Component.MLP_OUT,
            apply_norm(block.mlp_output_norm, block.down(apply_hooks(Component.NEURONS, neurons))),
        )
        return stream.replace(hidden=apply_hooks(Component.RESID_POST, hidden), cache=cache)

    def _compute_heads(
        self, block: Block, layer: Layer, stream: Stream, x: Activation, first_column: int
    ) -> tuple[Activation, Cache | None]:
        architecture, cache = self.architecture, stream.cache
        batch, tokens, _ = x.shape

        def project_heads(
            projection: Linear, norm: Norm | None = None, first_column: int = 0
        ) -> Float[Array, "batch heads tokens width"]:
            projected = projection(x[:, first_column:])
            heads = projected.reshape(*projected.shape[:2], -1, architecture.head_width).swapaxes(1, 2)
            return heads if norm is None else norm(heads, architecture)

        queries, keys = (
            project_heads(block.query, block.query_norm, first_column),
            project_heads(block.key, block.key_norm),
        )
        if frequencies := architecture.rope_frequencies:
            queries = apply_rope(queries, stream.positions[:, first_column:], frequencies)
            keys = apply_rope(keys, stream.positions, frequencies)
        keys, values = (heads.astype(block.key.weight.dtype) for heads in (keys, project_heads(block.value)))
        if cache is not None:
            start_indices = (layer, 0, 0, cache.length - tokens, 0)
            cache = cache.replace(
                keys=jax.lax.dynamic_update_slice(cache.keys, keys[None], start_indices),
                values=jax.lax.dynamic_update_slice(cache.values, values[None], start_indices),
            )
            keys, values = cache.keys[layer], cache.values[layer]
        attention_mask = stream.spans.compute_mask(stream.positions, jnp.asarray(architecture.windows)[layer])
        past = [] if stream.past is None else [(stream.past.keys[layer], stream.past.values[layer])]
        heads = compute_attention(
            queries, [*past, (keys, values)], attention_mask[:, first_column:], architecture
        )
        return heads.swapaxes(1, 2).reshape(batch, heads.shape[2], -1), cache


def _apply_hooks[Hooks: tuple[Hook, ...]](
    hooks: Hooks, component: Component, layer: Layer, positions: Int[Array, "batch tokens"], value: Activation
) -> tuple[Hooks, Activation]:
    updated_hooks = []
    for hook in hooks:
        hook, value = hook.visit(component, layer, positions, value)
        updated_hooks.append(hook)
    return type(hooks)(updated_hooks), value
