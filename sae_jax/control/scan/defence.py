"""Ablates a scan's feature group, and measures the behaviour change and the cost on neutral text."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from sae_jax import stats
from sae_jax.control.responses import build_feature_table, make_ablation_hook
from sae_jax.control.scan.findings import compare_with_controls
from sae_jax.control.scan.layer import Scanner, format_generations
from sae_jax.models.batching import compute_padded_lengths, plan_batches
from sae_jax.models.decoder import Decoder
from sae_jax.models.hooks import Hook
from sae_jax.probing.lens import Lens

MAX_NEUTRAL_TEXT_COUNT, MAX_NEUTRAL_TOKENS = 64, 64
"""The maximum number of neutral texts, and of tokens per text."""


def evaluate_defence(
    scanner: Scanner, lens: Lens, sae_keys: dict[str, int], members: list[list[int]], neutral: Sequence[str]
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """Return the result and the generations. `members[0]` is the group, and the rest are its controls."""
    writer, (sae,), model = scanner.writer, lens.saes, lens.model
    judged = writer.judge_responses(writer.generate_ablated(sae, members), scanner.judge)
    changes = judged.scores - scanner.unsteered.scores

    rows = [
        row[: min(MAX_NEUTRAL_TOKENS, lens.context)]
        for row in model.source.prompt_rows(neutral[:MAX_NEUTRAL_TEXT_COUNT], chat=False)
    ]
    ablation_hook = make_ablation_hook(sae, jnp.asarray(build_feature_table(members[:1])))
    token_counts, sums = np.array([len(row) - 1 for row in rows]), np.empty((2, len(rows)))
    for batch in plan_batches(compute_padded_lengths(rows), lambda row_count, _: row_count):
        sums[:, batch.indices] = _compute_costs(model.decoder, *batch.pad_rows(rows), ablation_hook)

    def estimate_per_token_mean(text_sums: Float[np.ndarray, " texts"]) -> dict[str, Any]:
        return stats.estimate_mean(lambda weights: weights @ text_sums / (weights @ token_counts), len(rows))

    costs = {"delta_ce": estimate_per_token_mean(sums[0]), "kl": estimate_per_token_mean(sums[1])}
    cell_keys = {**sae_keys, "grouping": "defence"}
    result = {
        **sae_keys,
        "features": members[0],
        **compare_with_controls(changes),
        "neutral": costs,
    }
    return result, format_generations(cell_keys, writer.prompts, judged)


@jax.jit
def _compute_costs(
    decoder: Decoder, tokens: Int[Array, "texts tokens"], mask: Bool[Array, "texts tokens"], hook: Hook
) -> Float[Array, "2 texts"]:
    """Return each text's summed cross-entropy increase and summed KL under `hook`."""
    finals = [decoder.run(decoder.embed(tokens, mask), hooks)[0].hidden[:, :-1] for hooks in ((), (hook,))]

    def compute_text_cost(text: tuple[Array, ...]) -> Float[Array, " 2"]:
        clean, edited, targets, target_mask = text
        clean_log_probabilities = decoder.compute_log_probabilities(clean)
        log_ratio = clean_log_probabilities - decoder.compute_log_probabilities(edited)
        token_costs = jnp.stack(
            [
                log_ratio[jnp.arange(len(targets)), targets],
                (jnp.exp(clean_log_probabilities) * log_ratio).sum(1),
            ]
        )
        return token_costs.sum(1, where=target_mask[None])

    return jax.lax.map(compute_text_cost, (*finals, tokens[:, 1:], mask[:, :-1])).T
