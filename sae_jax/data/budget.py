"""Divides a number of tokens among corpora."""

from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Float

from sae_jax.data.corpora import Corpus
from sae_jax.errors import UserError

DEFAULT_TOKEN_COUNTS = {"train.tokens": 1_000_000, "eval.tokens": 131_072}

type TokenSupply = Callable[[int], int]
"""Consumes up to the given count of tokens from a corpus, and returns the count consumed."""


def allocate_tokens(
    requested_count: int | None, key: str, corpora: Sequence[Corpus], supplies: Sequence[TokenSupply]
) -> list[int]:
    """Return each corpus's token count. Without weights, the others cover an exhausted corpus's quota."""
    total_count = DEFAULT_TOKEN_COUNTS[key] if requested_count is None else requested_count
    if not total_count:
        return [0] * len(corpora)
    weights = np.array([corpus.weight or 1.0 for corpus in corpora])
    allocated_counts, has_tokens = np.zeros(len(corpora), int), np.ones(len(corpora), bool)
    while has_tokens.any() and allocated_counts.sum() < total_count:
        quotas = _compute_quotas(total_count - allocated_counts.sum(), weights * has_tokens)
        supplied_counts = np.array([supply(quota) for supply, quota in zip(supplies, quotas, strict=True)])
        allocated_counts += supplied_counts
        has_tokens &= supplied_counts == quotas
        if corpora[0].weight is not None:
            break
    message_suffix = " once the held-out part is excluded" if key == "train.tokens" else " to hold out"
    for corpus, count, quota, has_more in zip(
        corpora, allocated_counts, _compute_quotas(total_count, weights), has_tokens, strict=True
    ):
        if not count and not has_more:
            raise UserError(
                f"{corpus.address} has nothing left{message_suffix}: it is empty, too short to divide, "
                "or all copies of the other side (data.drop_near_copies=false keeps near copies)"
            )
        if requested_count and corpus.weight is not None and not has_more:
            raise UserError(
                f"{key} needs {quota:,} tokens of {corpus.address}, which has {count:,}{message_suffix}"
            )
    if requested_count and allocated_counts.sum() < requested_count:
        raise UserError(
            f"{key} is {requested_count:,}, but the data has only "
            f"{allocated_counts.sum():,} tokens{message_suffix}"
        )
    if corpora[0].weight is not None and not has_tokens.all():
        return (
            np.minimum(allocated_counts, np.round((allocated_counts / weights).min() * weights))
            .astype(int)
            .tolist()
        )
    return allocated_counts.tolist()


def _compute_quotas(total_count: int, weights: Float[np.ndarray, " corpora"]) -> list[int]:
    """Return integers proportional to `weights` that sum to `total_count`."""
    return np.diff(np.round(np.cumsum([0, *weights]) / weights.sum() * total_count)).astype(int).tolist()
