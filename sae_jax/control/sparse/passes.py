"""The compiled passes of sparse control, over one chunk of left-padded prompts.

A patched pass starts from the cached unpatched activations. At each block it recomputes only the tokens that
the patch can affect, and uses the cached keys and values of the others.
"""

import functools
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from sae_jax.models.decoder import AttentionSpans, Cache, Decoder, Stream
from sae_jax.models.hooks import ALL_INDICES, Activation, Component, Hook, Layer, Patch
from sae_jax.runtime.hardware import compute_einsum

NO_POSITION = -2
"""Sentinel position: the prompt does not have this named position."""

type SiteArrays = dict[Component, Float[Array, "*readouts layers prompts slots width"]]
type FinalHidden = Float[Array, "prompts width"]


class PromptChunk(NamedTuple):
    tokens: Int[Array, "prompts tokens"]
    mask: Bool[Array, "prompts tokens"]
    slot_positions: Int[Array, "prompts slots"]
    """The token index of each of the task's named positions, such as END."""
    options: Int[Array, "prompts options words"]


class UnpatchedActivations(NamedTuple):
    chunk: PromptChunk
    hidden: Float[Array, "layers+1 prompts suffix width"]
    """The input of each block and the final output, from the first patchable token onwards."""
    past: Cache


class PatchReach(NamedTuple):
    """The first block at which each set of tokens is recomputed. None skips that stage."""

    last_token: Layer
    named_positions: Layer | None
    """Spans at most one block, since the other tokens attend to these positions in the next."""
    suffix: Layer | None


class _ColumnRecordHook(struct.PyTreeNode):
    """Records `component` at `columns`, at every layer."""

    columns: Int[Array, "prompts slots"]
    values: Float[Array, "layers prompts slots width"]
    component: Component = struct.field(pytree_node=False)

    def visit(
        self, component: Component, layer: Layer, positions: Int[Array, "batch tokens"], value: Activation
    ) -> tuple[Self, Activation]:
        if component is not self.component:
            return self, value
        column_values = jnp.take_along_axis(value, self.columns[..., None], axis=1, mode="clip")
        return self.replace(values=self.values.at[layer].set(column_values)), value


class _GradientProbeHook(struct.PyTreeNode):
    """Adds zeros at every site. The gradient with respect to `added` is the activation gradient."""

    slot_positions: Int[Array, "prompts slots"]
    added: SiteArrays

    def visit(
        self, component: Component, layer: Layer, positions: Int[Array, "batch tokens"], value: Activation
    ) -> tuple[Self, Activation]:
        if component not in self.added:
            return self, value
        on_token = (self.slot_positions[..., None] == positions[:, None]) | (
            self.slot_positions[..., None] == ALL_INDICES
        )
        return self, value + compute_einsum(
            "bst,bsw->btw", on_token, self.added[component][layer], jnp.float32
        )


@functools.partial(jax.jit, static_argnames=("components", "suffix_length"))
def run_clean_pass(
    decoder: Decoder, chunk: PromptChunk, components: tuple[Component, ...], suffix_length: int
) -> tuple[UnpatchedActivations, SiteArrays]:
    prompt_count, token_count = chunk.tokens.shape

    def make_record_hook(component: Component, columns: Int[Array, "prompts slots"]) -> _ColumnRecordHook:
        shape = (decoder.depth, *columns.shape, component.get_width(decoder.architecture))
        return _ColumnRecordHook(columns, jnp.zeros(shape), component)

    embedded = decoder.embed(chunk.tokens, chunk.mask, decoder.create_cache(prompt_count, token_count))
    last_columns = jnp.broadcast_to(
        jnp.arange(token_count - suffix_length, token_count), (prompt_count, suffix_length)
    )
    hooks = (
        make_record_hook(Component.RESID_POST, last_columns),
        *(make_record_hook(component, _get_slot_columns(chunk)) for component in components),
    )
    stream, (residual_hook, *site_hooks) = decoder.run(embedded, hooks)
    assert stream.cache is not None
    hidden = jnp.concatenate([embedded.hidden[None, :, -suffix_length:], residual_hook.values])
    return UnpatchedActivations(chunk, hidden, stream.cache), {
        hook.component: hook.values for hook in site_hooks
    }


def _get_slot_columns(chunk: PromptChunk) -> Int[Array, "prompts slots"]:
    """Return each named position's padded column. `ALL_INDICES` and `NO_POSITION` map to the last column."""
    padding_counts = (~chunk.mask).sum(1, keepdims=True)
    return jnp.where(chunk.slot_positions < 0, chunk.mask.shape[1] - 1, chunk.slot_positions + padding_counts)


def _build_suffix_stream(decoder: Decoder, clean: UnpatchedActivations, hidden: Activation) -> Stream:
    """Build a stream of the last `hidden.shape[1]` tokens, with the unpatched prefix as its cache."""
    chunk, prefix_length = clean.chunk, clean.chunk.mask.shape[1] - hidden.shape[1]
    past = clean.past.replace(valid_mask=chunk.mask & (jnp.arange(chunk.mask.shape[1]) < prefix_length)[None])
    if hidden.shape[1] > 1:
        # Slicing copies the cache, which is worthwhile only if it removes many tokens.
        past = Cache(
            past.keys[..., :prefix_length, :],
            past.values[..., :prefix_length, :],
            past.valid_mask[:, :prefix_length],
            past.length,
        )
    stream = decoder.embed(
        chunk.tokens[:, prefix_length:], chunk.mask[:, prefix_length:], past=past if prefix_length else None
    )
    return stream.replace(hidden=hidden)


def _build_slot_stream(
    clean: UnpatchedActivations, columns: Int[Array, "prompts slots"], hidden: Activation
) -> Stream:
    """Build a stream of the tokens at `columns`. Each attends to itself and its unpatched prefix."""
    mask, slot_count = clean.chunk.mask, columns.shape[1]
    padding_counts = (~mask).sum(1, keepdims=True)
    past_columns = jnp.broadcast_to(jnp.arange(mask.shape[1]), mask.shape)
    # Two slots may share a column, so each gets a distinct rank within that column.
    ranks = columns * slot_count + jnp.arange(slot_count)[None]
    spans = AttentionSpans(
        ranks,
        key_starts=jnp.hstack([(past_columns + 1) * slot_count, ranks]),
        key_ends=jnp.hstack([jnp.where(mask, mask.shape[1] * slot_count, 0), ranks + 1]),
        key_positions=jnp.hstack([past_columns, columns]) - padding_counts,
    )
    return Stream(hidden, columns - padding_counts, spans, None, clean.past)


def _run_last_token(
    decoder: Decoder,
    clean: UnpatchedActivations,
    hooks: tuple[Hook, ...],
    start: Layer,
    stop: Layer | None = None,
) -> Float[Array, "prompts 1 width"]:
    """Recompute only the last token, in blocks `start` to `stop`."""
    stream = _build_suffix_stream(decoder, clean, clean.hidden[start, :, -1:])
    return decoder.run(stream, hooks, start, stop)[0].hidden


def _run_suffix(
    decoder: Decoder, clean: UnpatchedActivations, hooks: tuple[Hook, ...], start: Layer, hidden: Activation
) -> FinalHidden:
    """Recompute the whole suffix from `hidden`, the input of block `start`."""
    return decoder.run_to_last_token(_build_suffix_stream(decoder, clean, hidden), hooks, start)


def _run_patched_pass(
    decoder: Decoder, clean: UnpatchedActivations, hooks: tuple[Hook, ...], reach: PatchReach
) -> FinalHidden:
    last_hidden = _run_last_token(decoder, clean, hooks, reach.last_token, reach.named_positions)
    if reach.named_positions is None or reach.suffix is None:
        return last_hidden[:, 0]
    columns = _get_slot_columns(clean.chunk)
    # Negative column indices, since `clean.hidden` stores only the suffix.
    indices = (jnp.arange(len(columns))[:, None], columns - clean.chunk.mask.shape[1])
    stream = _build_slot_stream(
        clean, columns, clean.hidden[reach.named_positions].at[:, -1:].set(last_hidden)[indices]
    )
    named_hidden = decoder.run(stream, hooks, reach.named_positions, reach.suffix)[0].hidden
    hidden = clean.hidden[reach.suffix].at[indices].set(named_hidden)
    return _run_suffix(decoder, clean, hooks, reach.suffix, hidden)


def _run_all_blocks(decoder: Decoder, clean: UnpatchedActivations, hooks: tuple[Hook, ...]) -> FinalHidden:
    """Recompute every block with static bounds, which reverse-mode differentiation requires."""
    if clean.hidden.shape[2] == 1:
        return _run_last_token(decoder, clean, hooks, 0)[:, 0]
    return _run_suffix(decoder, clean, hooks, 0, clean.hidden[0])


@jax.jit
def run_patched_passes(
    decoder: Decoder, clean: UnpatchedActivations, patches: Patch, reach: PatchReach
) -> Float[Array, "patches prompts width"]:
    return jax.vmap(lambda patch: _run_patched_pass(decoder, clean, (patch,), reach))(patches)


@jax.jit
def run_scored_passes(
    decoder: Decoder, clean: UnpatchedActivations, patches: Patch, reach: PatchReach
) -> Float[Array, "patches prompts options"]:
    finals = run_patched_passes(decoder, clean, patches, reach)
    return jax.vmap(score_options, (None, 0, None))(decoder, finals, clean.chunk.options)


@jax.jit
def run_tangent_passes(
    decoder: Decoder, clean: UnpatchedActivations, patches: Patch, reach: PatchReach
) -> Float[Array, "patches prompts width"]:
    """Return the derivative of the final residual stream along each patch, at strength 0."""

    def compute_tangent(patch: Patch) -> FinalHidden:
        def compute_final_hidden(vectors: Float[Array, "sites prompts width"]) -> FinalHidden:
            return _run_patched_pass(decoder, clean, (patch.replace(vectors=vectors),), reach)

        return jax.jvp(compute_final_hidden, (jnp.zeros_like(patch.vectors),), (patch.vectors,))[1]

    return jax.vmap(compute_tangent)(patches)


@jax.jit
def score_options(
    decoder: Decoder, final: FinalHidden, options: Int[Array, "prompts options words"]
) -> Float[Array, "prompts options"]:
    """Return each option's mean logit. Differences of these equal differences of mean log-probabilities."""
    return (
        decoder.compute_selected_logits(final, options.reshape(len(options), -1))
        .reshape(options.shape)
        .mean(-1)
    )


@functools.partial(jax.jit, static_argnames="components")
def run_gradient_pass(
    decoder: Decoder,
    clean: UnpatchedActivations,
    patch: Patch,
    weights: Float[Array, "readouts options"],
    components: tuple[Component, ...],
) -> tuple[Float[Array, "prompts options"], SiteArrays]:
    """Return the scores under `patch` and every site's gradient, with one VJP per readout."""
    chunk = clean.chunk

    def compute_scores(added: SiteArrays) -> Float[Array, "prompts options"]:
        final = _run_all_blocks(decoder, clean, (patch, _GradientProbeHook(chunk.slot_positions, added)))
        return score_options(decoder, final, chunk.options)

    shape = (decoder.depth, *chunk.slot_positions.shape)
    option_scores, backward = jax.vjp(
        compute_scores,
        {
            component: jnp.zeros((*shape, component.get_width(decoder.architecture)))
            for component in components
        },
    )
    return option_scores, jax.lax.map(
        lambda row: backward(jnp.broadcast_to(row, option_scores.shape))[0], weights
    )
