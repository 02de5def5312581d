"""SAELens's list of published SAEs, read from its package without importing it."""

import functools
import importlib.util
from pathlib import Path
from typing import Any

import yaml

from sae_jax.errors import UserError, find_nearest

SUPPORTED_FORMATS = (None, "sae_lens", "gemma_2", "dictionary_learning_1", "sparsify")
"""The registry's `conversion_func` values that sae-jax can read."""


def get_location(name: str, sae_id: str) -> str:
    """Return the SAE's Hub path, as OWNER/NAME/DIRECTORY."""
    if not (releases := _load_releases()):
        raise UserError("SAELens's names need the registry extra: run pip install '.[registry]' in the clone")
    if name not in releases:
        raise UserError(f"SAELens has no release {name}; did you mean {find_nearest(name, releases)}?")
    release, paths = releases[name], {sae["id"]: sae["path"] for sae in releases[name]["saes"]}
    if release.get("conversion_func") not in SUPPORTED_FORMATS:
        raise UserError(f"{name}: the format {release['conversion_func']} is not supported")
    if sae_id not in paths:
        raise UserError(f"{name} has no SAE {sae_id}; did you mean {find_nearest(sae_id, paths)}?")
    revision = (release.get("config_overrides") or {}).get("revision")
    return f"{release['repo_id']}{f'@{revision}' if revision else ''}/{paths[sae_id]}"


def get_settings(repository: str, directory: str) -> dict[str, Any]:
    merged_settings: dict[str, Any] = {}
    for release in (entry for entry in _load_releases().values() if entry["repo_id"] == repository):
        for sae in (entry for entry in release["saes"] if entry["path"].strip("/") == directory):
            sae_settings = {key: sae[key] for key in ("neuronpedia", "norm_scaling_factor") if sae.get(key)}
            merged_settings |= {
                "model_name": release["model"],
                **(release.get("config_overrides") or {}),
                **sae_settings,
            }
    return merged_settings


@functools.cache
def _load_releases() -> dict[str, Any]:
    package = importlib.util.find_spec("sae_lens")
    if package is None or package.origin is None:
        return {}
    return yaml.load(Path(package.origin).with_name("pretrained_saes.yaml").read_bytes(), yaml.CSafeLoader)
