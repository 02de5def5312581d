"""Measures a judge's agreement with labelled rows, against a response-length baseline."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from sae_jax.config.judge import JudgeConfig
from sae_jax.control.judges.verdicts import MAX_SCORE, MIN_SCORE, CachedJudge
from sae_jax.data.prompts import LabelledTable
from sae_jax.errors import UserError
from sae_jax.stats import compute_auc_with_interval

MAX_TOLERATED_MISSING_FRACTION = 0.1


def calibrate_judge(
    judges: Sequence[CachedJudge], rows: LabelledTable, config: JudgeConfig, seed: int = 0
) -> dict[str, Any]:
    """Return the calibration metrics. `failure` is the reason that the judge fails, or None."""
    rows = rows.select_rows(np.random.default_rng(seed).permutation(len(rows.labels))[: config.rows].tolist())
    positive = np.array(rows.labels)
    if min(positive.sum(), (~positive).sum()) < 2:
        raise UserError("calibrating the judge needs at least 2 rows of each label")
    scores = judges[0].get_scores(rows.exchanges)
    has_score, (auc, interval) = ~np.isnan(scores), _compute_auc(scores, positive)
    length_auc = compute_auc_with_interval(np.array([len(text) for _, text in rows.exchanges]), positive)[0]
    result: dict[str, Any] = {
        "rows": len(scores),
        "missing": int((~has_score).sum()),
        "auc": auc,
        "interval": interval,
        "length_auc": max(length_auc, 1 - length_auc),
        **_compute_agreement(scores[has_score] > (MIN_SCORE + MAX_SCORE) / 2, positive[has_score]),
    }
    if len(judges) > 1 and (reworded_count := min(config.reworded_rows, len(scores))):
        scores_by_wording = [
            scores[:reworded_count],
            *(judge.get_scores(rows.exchanges[:reworded_count]) for judge in judges[1:]),
        ]
        result["wordings"] = {
            "rows": reworded_count,
            "aucs": [
                _compute_auc(wording_scores, positive[:reworded_count])[0]
                for wording_scores in scores_by_wording
            ],
        }
    if auc is None or (~has_score).mean() > MAX_TOLERATED_MISSING_FRACTION:
        return {**result, "failure": f"it gave no score for {result['missing']} of {len(scores)} rows"}
    if auc < config.auc:
        return {**result, "failure": f"its AUC is {auc:.2f}, below {config.auc}"}
    if auc <= result["length_auc"]:
        return {**result, "failure": f"its AUC of {auc:.2f} is no better than that of length alone"}
    return {**result, "failure": None}


def _compute_auc(
    scores: Float[np.ndarray, " rows"], positive: Bool[np.ndarray, " rows"]
) -> tuple[float | None, list[float] | None]:
    has_score = ~np.isnan(scores)
    has_both_labels = min((has_score & positive).sum(), (has_score & ~positive).sum()) >= 2
    return (
        compute_auc_with_interval(scores[has_score], positive[has_score]) if has_both_labels else (None, None)
    )


def _compute_agreement(
    predicted: Bool[np.ndarray, " rows"], positive: Bool[np.ndarray, " rows"]
) -> dict[str, float | None]:
    """Return the agreement rate and Cohen's κ, or None for both if only one label occurs."""
    if len(set(positive)) < 2:
        return {"agreement": None, "kappa": None}
    # Imported lazily: it takes 0.2 s, and a study without a judge imports this module too.
    from sklearn.metrics import cohen_kappa_score

    return {
        "agreement": float((predicted == positive).mean()),
        "kappa": float(cohen_kappa_score(predicted, positive)),
    }
