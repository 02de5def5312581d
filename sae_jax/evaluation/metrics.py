"""Held-out metrics from sums that merge exactly, so that no batch size changes them."""

import dataclasses
from typing import Any

import numpy as np
from jaxtyping import Float, Int

FIRING_RATE_EDGES = np.arange(-8, 0.01, 0.25)
"""Bin edges of the histogram of log10 firing rates."""


@dataclasses.dataclass(frozen=True)
class MetricTotals:
    """One SAE's float64 sums over the evaluated tokens."""

    token_count: int
    outlier_count: int
    mean: Float[np.ndarray, " width"]
    total_sum_of_squares: float
    """Σ|x - mean|²."""
    squared_error: float
    """Σ|x - x̂|²."""
    firing_counts: Int[np.ndarray, " latents"]
    prediction_count: int
    losses: Float[np.ndarray, " 4"]
    """Cross-entropy of the clean, spliced and zero-ablated model, and KL from clean to spliced."""

    def __add__(self, other: MetricTotals) -> MetricTotals:
        token_count = self.token_count + other.token_count
        mean_difference, other_fraction = other.mean - self.mean, other.token_count / max(token_count, 1)
        return MetricTotals(
            token_count,
            self.outlier_count + other.outlier_count,
            self.mean + other_fraction * mean_difference,
            self.total_sum_of_squares
            + other.total_sum_of_squares
            + self.token_count * other_fraction * float(mean_difference @ mean_difference),
            self.squared_error + other.squared_error,
            self.firing_counts + other.firing_counts,
            self.prediction_count + other.prediction_count,
            self.losses + other.losses,
        )


MODEL_METRICS = ("delta_ce", "kl", "loss_recovered", "ce_clean", "ce_spliced", "ce_zero_ablated")
METRICS = ("fvu", "l0", "dead_share", *MODEL_METRICS)


def summarise_totals(totals: MetricTotals, has_model: bool) -> dict[str, Any]:
    """An undefined value is None, with its reason under `null_reasons`."""
    with np.errstate(all="ignore"):
        clean, spliced, zeroed, kl = totals.losses / totals.prediction_count
        values = {
            "fvu": np.float64(totals.squared_error) / totals.total_sum_of_squares,
            "l0": totals.firing_counts.sum() / np.float64(totals.token_count),
            "dead_share": np.mean(totals.firing_counts == 0) if totals.token_count else np.nan,
            "delta_ce": spliced - clean,
            "kl": kl,
            "loss_recovered": (zeroed - spliced) / (zeroed - clean) if zeroed > clean else np.nan,
            "ce_clean": clean,
            "ce_spliced": spliced,
            "ce_zero_ablated": zeroed,
        }

    def get_null_reason(name: str) -> str:
        if name in MODEL_METRICS and not has_model:
            return "needs the model, and the data are stored activations"
        if not totals.token_count:
            return "no held-out token passed the mask"
        if name == "loss_recovered" and zeroed <= clean:
            return "zero-ablation does not raise the loss"
        return "a division by zero, or activations that are not finite"

    rates = np.log10(totals.firing_counts[totals.firing_counts > 0] / totals.token_count)
    counts, _ = np.histogram(np.clip(rates, FIRING_RATE_EDGES[0], 0), FIRING_RATE_EDGES)
    return {
        **{name: float(value) if np.isfinite(value) else None for name, value in values.items()},
        "tokens": totals.token_count,
        "outlier_tokens": totals.outlier_count,
        "firing_rates": {"log10_edges": FIRING_RATE_EDGES.tolist(), "latents": counts.tolist()},
        "null_reasons": {
            name: get_null_reason(name) for name, value in values.items() if not np.isfinite(value)
        },
    }


def make_empty_metrics() -> dict[str, Any]:
    reasons = dict.fromkeys(METRICS, "eval.tokens is 0")
    return {**dict.fromkeys(METRICS), "tokens": 0, "null_reasons": reasons, "corpora": {}}


def has_failed(metrics: dict[str, Any]) -> bool:
    """Whether the SAE reconstructs held-out activations worse than their mean does."""
    return metrics["fvu"] is not None and metrics["fvu"] > 1
