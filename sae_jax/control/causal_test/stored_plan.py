"""plan.json: writing it, verifying its hash, and migrating the plans of formats 1 to 3."""

from typing import Any

import pydantic
from etils import epath

from sae_jax.control.plan import Plan, compute_plan_hash
from sae_jax.errors import UserError
from sae_jax.runtime import files

SAME_POSITION_VERSION = 4


def save_plan(plan: Plan, path: epath.Path) -> None:
    files.write_json(path, {"format_version": files.FORMAT_VERSION, "hash": plan.hash} | plan.to_json())


def load_plan(path: epath.Path) -> Plan:
    content = files.read_json(path)
    version, stored_hash = content.pop("format_version", 1), content.pop("hash")
    if compute_plan_hash(content) != stored_hash:
        raise UserError(f"{path} holds another plan than its hash was taken of: choose another --out")
    if version < SAME_POSITION_VERSION:
        content = _migrate_matched_plan(content)
    return pydantic.TypeAdapter(Plan).validate_python(content | {"stored_hash": stored_hash})


def _migrate_matched_plan(stored: dict[str, Any]) -> dict[str, Any]:
    """The plan keeps its own method, since changing that after planning would defeat the plan."""
    matched, steering = [], []
    for feature, controls in zip(stored["features"], stored["controls"], strict=True):
        keys = [str(latent) for latent in (feature, *controls)]
        matched.append(subject := {"features": [(0, feature)], "controls": [[latent] for latent in controls]})
        marks = {language: [ids[key] for key in keys] for language, ids in stored["marks"].items()}
        steering.append(subject | {"amounts": [[stored["maxima"][key]] for key in keys], "marks": marks})
    kept_keys = (
        "layer",
        "seed",
        "tests",
        "prompts",
        "neutral",
        "features",
        "left_out",
        "balance",
    )
    is_judged = "judge" in stored
    return {key: stored[key] for key in kept_keys} | {
        "settings": stored["settings"] | {"firing_prompts": stored["settings"]["prompts"]},
        "design": "matched",
        "readout": {"kind": "judge" if is_judged else "firing_tokens", "chat": None if is_judged else False},
        "saes": [0] * len(matched),
        "feature_tokens": [[]] * len(matched),
        "ablation": [],
        "reference": [],
        "steering": steering * bool(stored["settings"]["steering_prompts"]),
        "matched": matched,
        "unmatched": [],
        "uniform": [(0, latent) for latent in stored["uniform"]],
        "judge": stored.get("judge"),
    }
