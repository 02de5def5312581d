"""A task's text and its tokenisation for one model. Validation errors name the input row."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from sae_jax.control.sparse.evaluator import PromptSet
from sae_jax.control.sparse.passes import NO_POSITION
from sae_jax.data.answers import needs_space
from sae_jax.errors import UserError
from sae_jax.models.batching import compute_padded_lengths
from sae_jax.models.hooks import ALL_INDICES
from sae_jax.models.source import ModelSource

END, ALL_POSITIONS = "END", "ALL"
MAX_TOKEN_COUNT = 2**17
"""Maximum padded token count over all prompts, whose unpatched activations are cached."""


@dataclasses.dataclass(frozen=True)
class Pair:
    source: str
    target: str
    options: Sequence[Sequence[str]]
    """Word sets. Index 0 is the correct answer for `target`, and index 1 for `source`."""
    held_out: bool = False
    positions: Mapping[str, int] = dataclasses.field(default_factory=dict)
    """Zero-based token indices in both prompts, by name. END, the last token, is implicit."""
    location: str = "a pair"


@dataclasses.dataclass(frozen=True)
class Task:
    pairs: Sequence[Pair]
    off_target: Sequence[str]
    chat: bool = False
    all_options: bool = False
    feedback: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The published gain, tolerance and targets."""
    dropped_count: int = 0


@dataclasses.dataclass(frozen=True)
class PromptBatch:
    fitting: tuple[PromptSet, PromptSet]
    """(source prompts, target prompts)."""
    held_out: tuple[PromptSet, PromptSet]
    off_target: PromptSet
    position_names: list[str]
    weights: Float[np.ndarray, "readouts options"]


def tokenise_prompts(
    model: ModelSource, prompts: Sequence[str], chat: bool, answer_prefix: str = ""
) -> list[list[int]]:
    """Tokenise each prompt plus `answer_prefix`. Only the tokenizer or the chat template adds a BOS."""
    if chat:
        return model.tokenise([model.render_chat(prompt) + answer_prefix for prompt in prompts])
    return [
        model.default_prefix + ids for ids in model.tokenise([prompt + answer_prefix for prompt in prompts])
    ]


def tokenise_task(task: Task, model: ModelSource, has_all_positions: bool = False) -> PromptBatch:
    pairs, held_out = task.pairs, np.array([pair.held_out for pair in task.pairs], bool)
    if held_out.all() or not held_out.any() or not task.off_target:
        raise UserError("a task needs at least one fitting pair, one held-out pair and one off-target prompt")
    sources, targets = (
        tokenise_prompts(model, [getattr(pair, side) for pair in pairs], task.chat)
        for side in ("source", "target")
    )
    off_target_rows = tokenise_prompts(model, task.off_target, task.chat)
    model.architecture.check_context(max(map(len, sources + targets + off_target_rows)))
    token_count = sum(compute_padded_lengths(rows).sum() for rows in (sources + targets, off_target_rows))
    if token_count > MAX_TOKEN_COUNT:
        raise UserError(
            f"the task's padded prompts have {token_count:,} tokens, and the limit is {MAX_TOKEN_COUNT:,}"
        )
    position_names = [name for name in pairs[0].positions if name != END]
    named_positions = np.array(
        [
            _resolve_positions(*pair_and_rows, position_names, task.chat, model)
            for pair_and_rows in zip(pairs, sources, targets, strict=True)
        ]
    )
    options = np.array(
        [_tokenise_options(pair, row, task.chat, model) for pair, row in zip(pairs, targets, strict=True)]
    )

    def build_prompt_set(
        rows: list[list[int]], named_positions: np.ndarray, options: np.ndarray
    ) -> PromptSet:
        columns: list[Any] = [
            [len(row) - 1 for row in rows],
            named_positions,
            *[np.full(len(rows), ALL_INDICES)] * has_all_positions,
        ]
        return PromptSet(rows, np.column_stack(columns).astype(np.int32), options.astype(np.int32))

    def select_split(mask: np.ndarray) -> tuple[PromptSet, PromptSet]:
        source, target = ([rows[index] for index in np.flatnonzero(mask)] for rows in (sources, targets))
        return build_prompt_set(source, named_positions[mask], options[mask]), build_prompt_set(
            target, named_positions[mask], options[mask]
        )

    option_count = options.shape[1]
    weights = (
        np.eye(option_count)
        if task.all_options
        else np.array([[1] + [-1 / (option_count - 1)] * (option_count - 1)])
    )
    off_target = build_prompt_set(
        off_target_rows,
        np.full((len(off_target_rows), len(position_names)), NO_POSITION),
        np.zeros((len(off_target_rows), 1, 1)),
    )
    return PromptBatch(
        select_split(~held_out),
        select_split(held_out),
        off_target,
        [END, *position_names, *[ALL_POSITIONS] * has_all_positions],
        weights,
    )


def _resolve_positions(
    pair: Pair,
    source: list[int],
    target: list[int],
    position_names: list[str],
    chat: bool,
    model: ModelSource,
) -> list[int]:
    def make_error(cause: str) -> UserError:
        return UserError(f"{pair.location}: {cause}")

    start = 0 if chat else len(model.default_prefix)
    if source == target:
        raise make_error("source and target are the same, so their readouts do not differ")
    if pair.positions.keys() - {END} != set(position_names) or ALL_POSITIONS in position_names:
        raise make_error(
            f"every pair must name the same positions, and none {ALL_POSITIONS}; "
            f"the first names {position_names}"
        )
    lengths = len(source) - start, len(target) - start
    if position_names and lengths[0] != lengths[1]:
        raise make_error(
            f"the source has {lengths[0]} tokens and the target {lengths[1]}, so positions do not align"
        )
    for name, position in pair.positions.items():
        if not 0 <= position < lengths[1] or (name == END and position != lengths[1] - 1):
            raise make_error(
                f"{name} is {position}, but this model's tokenizer ends the prompt at {lengths[1] - 1}"
            )
    return [start + pair.positions[name] for name in position_names]


def _tokenise_options(pair: Pair, target: list[int], chat: bool, model: ModelSource) -> list[list[int]]:
    """Return each option word's token id after the prompt. Multi-word options use first tokens."""

    def get_token_id(word: str, require_single_token: bool) -> int:
        word = word.strip(" ")
        has_space = not chat and needs_space(pair.target, word)
        (row,) = tokenise_prompts(model, [pair.target], chat, " " * has_space + word)
        if row[: len(target)] != target or len(row) == len(target):
            raise UserError(
                f"{pair.location}: the answer {word!r} does not start a new token after the prompt"
            )
        if require_single_token and len(row) > len(target) + 1:
            raise UserError(
                f"{pair.location}: the answer {word!r} is {len(row) - len(target)} tokens, and must be one"
            )
        return row[len(target)]

    options = [[get_token_id(word, len(words) == 1) for word in words] for words in pair.options]
    if sorted(options[0]) == sorted(options[1]):
        raise UserError(f"{pair.location}: answer and foil are the same token, so the readouts do not differ")
    return options
