"""The files from which a scan resumes: plan.json, layers/ and generations/."""

import json
from collections.abc import Iterable
from typing import Any

from etils import epath

from sae_jax.control.scan.plan import ScanPlan
from sae_jax.runtime import files

type Record = dict[str, Any]


class ScanStore:
    def __init__(self, output_directory: epath.Path) -> None:
        self._directory, self._plan_path = output_directory, output_directory / "plan.json"

    def load_planned_prompts(self) -> list[str] | None:
        return files.read_json(self._plan_path)["prompts"] if self._plan_path.exists() else None

    def save_plan(self, plan: ScanPlan) -> str:
        """Write plan.json unless it exists, and return the stored plan's hash."""
        if not self._plan_path.exists():
            files.write_json(self._plan_path, {"format_version": files.FORMAT_VERSION, **plan.build_record()})
        return files.read_json(self._plan_path)["hash"]

    def has_layer(self, key: str) -> bool:
        return self._get_layer_path(key).exists()

    def load_layer(self, key: str) -> Record:
        return files.read_json(self._get_layer_path(key))

    def save_layer(self, key: str, record: Record, generations: Iterable[Record]) -> None:
        # The record marks the layer as finished, so it is written last.
        self.save_generations(f"layer_{key}", generations)
        files.write_json(self._get_layer_path(key), {"format_version": files.FORMAT_VERSION, **record})

    def load_layer_generations(self, key: str) -> list[Record]:
        return list(map(json.loads, self._get_generations_path(f"layer_{key}").read_bytes().splitlines()))

    def save_generations(self, name: str, generations: Iterable[Record]) -> None:
        files.write_json_lines(self._get_generations_path(name), generations)

    def _get_layer_path(self, key: str) -> epath.Path:
        return self._directory / f"layers/{key}.json"

    def _get_generations_path(self, name: str) -> epath.Path:
        return self._directory / f"generations/{name}.jsonl"
