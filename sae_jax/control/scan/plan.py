"""A scan's plan, which is fixed before steering, and the schema of plan.json."""

import dataclasses
import math
from typing import Any

from sae_jax import stats
from sae_jax.config.scan import GroupsConfig, LayerScanConfig, ScanConfig
from sae_jax.control.plan import compute_plan_hash

LATE_DEPTH_FRACTION = 0.6

GROUPS_KEYS = ("texts", "rank", "vectors", "tokens", "similarity", "candidates", "size", "top")
SCAN_KEYS = (
    *("groupings", "doses", "sign", "controls", "prompts", "length", "chat", "alpha"),
    *("late_from", "disfluent", "neutral", "show_generations"),
)
"""The config keys in every plan since format version 2."""
OPTIONAL_SCAN_KEYS = ("smallest_effect",)
"""Later keys. They are stored only when set, so that an earlier plan keeps its hash."""


@dataclasses.dataclass(frozen=True)
class ScanPlan:
    sae_fingerprints: list[str]
    prompts: list[str]
    seed: int
    groups: GroupsConfig
    settings: ScanConfig
    first_late_layer: int
    detectable_effect: float
    """In control deviations, at a power of 0.8. It is simulated, so it can differ between releases."""

    def build_record(self) -> dict[str, Any]:
        """Return the content of plan.json, with the hash of the other keys."""
        optional_keys = [key for key in OPTIONAL_SCAN_KEYS if getattr(self.settings, key) is not None]
        record = {
            "saes": self.sae_fingerprints,
            "prompts": self.prompts,
            "seed": self.seed,
            "groups": {key: getattr(self.groups, key) for key in GROUPS_KEYS},
            "scan": {key: getattr(self.settings, key) for key in (*SCAN_KEYS, *optional_keys)},
            "late_from": self.first_late_layer,
            "detectable": self.detectable_effect,
        }
        return {"hash": compute_plan_hash(record), **record}


def make_scan_plan(
    config: LayerScanConfig, sae_fingerprints: list[str], layer_count: int, prompts: list[str]
) -> ScanPlan:
    settings, default_late_layer = config.scan, math.ceil(LATE_DEPTH_FRACTION * layer_count)
    cell_count = len(sae_fingerprints) * len(settings.groupings) * len(settings.doses)
    return ScanPlan(
        sae_fingerprints,
        prompts,
        config.seed,
        config.groups,
        settings,
        default_late_layer if settings.late_from is None else settings.late_from,
        stats.simulate_detectable_effect(cell_count, settings.controls, settings.alpha),
    )
