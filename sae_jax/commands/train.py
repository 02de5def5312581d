"""`sae-jax train`: train an SAE on each chosen layer, save them, and evaluate them on held-out data."""

from typing import Any

from etils import epath

from sae_jax.api.training import run_training
from sae_jax.config.schema import TrainConfig


def run(config: TrainConfig, out: epath.PathLike) -> dict[str, Any]:
    return run_training(config, out)
