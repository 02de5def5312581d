"""Sampling from a decoder with a KV cache, in batches of prompts of similar length."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Key, Shaped

from sae_jax.models.batching import (
    MIN_BUCKET_LENGTH,
    Batch,
    compute_padded_lengths,
    pad_left,
    plan_batches,
    round_up_length,
)
from sae_jax.models.decoder import Cache, Decoder
from sae_jax.models.hooks import Hook
from sae_jax.runtime.execution import get_execution_config
from sae_jax.runtime.sharding import round_up


@functools.partial(jax.jit, static_argnames=("length", "temperature", "edit_prompt"))
def generate(
    decoder: Decoder,
    prompts: Int[Array, "batch prompt"],
    mask: Bool[Array, "batch prompt"],
    keys: Key[Array, " batch"],
    length: int,
    temperature: float = 1.0,
    edits: tuple[Hook, ...] = (),
    edit_prompt: bool = True,
) -> Int[Array, "batch length"]:
    """Generate `length` tokens after each left-padded prompt, with one key per row. Temperature 0 is greedy.

    Without `edit_prompt`, the edits start at the prompt's last token.
    """
    decoder.architecture.check_context(prompts.shape[1] + length - 1)

    def sample_token(hidden: Float[Array, "batch width"], keys: Key[Array, " batch"]) -> Int[Array, " batch"]:
        logits = decoder.compute_logits(hidden)
        if temperature == 0:
            return jnp.argmax(logits, axis=-1)
        # One random number per row: `jax.random.categorical` draws one per vocabulary entry.
        probabilities = jax.nn.softmax(logits / temperature)
        sample_index = functools.partial(jax.random.choice, a=logits.shape[-1])
        return jax.vmap(sample_index)(keys, p=probabilities)

    Carry = tuple[Int[Array, " batch"], Cache | None]

    def decode_step(carry: Carry, keys: Key[Array, " batch"]) -> tuple[Carry, Int[Array, " batch"]]:
        token, cache = carry
        stream, _ = decoder.run(decoder.embed(token[:, None], cache=cache), edits)
        token = sample_token(stream.hidden[:, -1], keys)
        return (token, stream.cache), token

    cache: Cache | None = decoder.create_cache(len(prompts), prompts.shape[1] + length - 1)
    if prompts.shape[1] > 1:
        cache = decoder.run(decoder.embed(prompts[:, :-1], mask[:, :-1], cache), edits * edit_prompt)[0].cache
    step_keys = jax.vmap(functools.partial(jax.random.split, num=length), out_axes=1)(keys)
    return jax.lax.scan(decode_step, (prompts[:, -1], cache), step_keys)[1].T


def generate_rows(
    decoder: Decoder,
    prompts: Sequence[Sequence[int]],
    edits: tuple[Hook, ...],
    length: int,
    temperature: float,
    seed: int,
) -> Int[np.ndarray, "prompts length"]:
    """Generate under fixed `edits`. Lengths are rounded up, so that a new prompt seldom compiles."""
    decoder.architecture.check_context(max(map(len, prompts)) + length - 1)
    max_length = decoder.architecture.max_context - length + 1
    padded_lengths = np.minimum([round_up_length(len(prompt)) for prompt in prompts], max_length)
    batches = plan_batches(padded_lengths, functools.partial(_compute_batch_size, decoder, length))
    return _generate_batches(decoder, prompts, batches, lambda _: edits, length, temperature, seed)


def generate_edit_sweep(
    decoder: Decoder,
    prompts: Sequence[Sequence[int]],
    hook_arguments: Shaped[np.ndarray, "edits size"],
    make_hook: Callable[[Shaped[Array, "batch size"]], Hook],
    length: int,
    temperature: float = 0.0,
    seed: int = 0,
    edit_prompt: bool = True,
) -> Int[np.ndarray, "edits prompts length"]:
    """Generate every prompt under `make_hook` of every row of `hook_arguments`. Equal rows run once."""
    decoder.architecture.check_context(max(map(len, prompts)) + length - 1)
    unique_arguments, inverse_indices = np.unique(hook_arguments, axis=0, return_inverse=True)
    batches = _plan_generation(decoder, [*prompts] * len(unique_arguments), length, temperature > 0)

    def make_edits(edit_indices: Int[np.ndarray, " batch"]) -> tuple[Hook, ...]:
        return (make_hook(jnp.asarray(unique_arguments[edit_indices])),)

    generated = _generate_batches(
        decoder, prompts, batches, make_edits, length, temperature, seed, edit_prompt
    )
    return generated.reshape(len(unique_arguments), len(prompts), length)[inverse_indices]


def _generate_batches(
    decoder: Decoder,
    prompts: Sequence[Sequence[int]],
    batches: Iterable[Batch],
    make_edits: Callable[[Int[np.ndarray, " batch"]], tuple[Hook, ...]],
    length: int,
    temperature: float,
    seed: int,
    edit_prompt: bool = True,
) -> Int[np.ndarray, "rows length"]:
    """Run `batches`, whose row index is `edit_index * len(prompts) + prompt_index`.

    A prompt's random numbers depend only on `seed` and `prompt_index`.
    """
    outputs = []
    for batch in batches:
        edit_indices, prompt_indices = np.divmod(batch.indices, len(prompts))
        tokens, mask = pad_left([prompts[index] for index in prompt_indices], batch.padded_length)
        keys, edits = _make_row_keys(seed, prompt_indices), make_edits(edit_indices)
        outputs.append(
            (batch, generate(decoder, tokens, mask, keys, length, temperature, edits, edit_prompt))
        )
    # Copy to the host only after every batch is dispatched, so that the device never waits.
    generated = np.empty((sum(batch.row_count for batch, _ in outputs), length), np.int32)
    for batch, output in outputs:
        generated[batch.indices] = output
    return generated


@jax.jit
def _make_row_keys(seed: int, indices: Int[Array, " batch"]) -> Key[Array, " batch"]:
    return jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(seed), indices)


def _plan_generation(
    decoder: Decoder, rows: Sequence[Sequence[int]], length: int, is_sampled: bool
) -> Iterator[Batch]:
    get_batch_size, extra_length = functools.partial(_compute_batch_size, decoder, length), length - 1
    if not is_sampled:
        return plan_batches(compute_padded_lengths(rows, extra_length), get_batch_size)
    # Rounding depends on a batch's shape, and is enough to change about 1 sampled token in 200. So a sampled
    # row's shape depends on its own length alone.
    token_budget = get_execution_config().sampling_token_count
    capacities = [round_up_length(len(row) + extra_length) for row in rows]
    return plan_batches(
        np.minimum(capacities, decoder.architecture.max_context) - extra_length,
        lambda _, padded_length: get_batch_size(
            max(token_budget // (padded_length + extra_length), 1), padded_length
        ),
    )


def _compute_batch_size(decoder: Decoder, length: int, row_count: int, prompt_length: int) -> int:
    """Return a batch size that splits `row_count` rows nearly evenly, to minimise padding."""
    execution = get_execution_config()
    cache_row_count = execution.kv_cache_bytes // (
        decoder.cache_bytes_per_token * (prompt_length + length - 1)
    )
    # The prefill's activations grow with the prompts' tokens, so longer prompts get fewer rows.
    token_budget = execution.generation_row_count * MIN_BUCKET_LENGTH
    max_row_count = max(min(cache_row_count, token_budget // max(prompt_length, MIN_BUCKET_LENGTH)), 1)
    batch_count = -(-row_count // max_row_count)
    # Round up coarsely, so that similar row counts share one compilation.
    return min(round_up(-(-row_count // batch_count), max(max_row_count // 16, 1)), max_row_count, row_count)
