"""The first steps of the commands that take a `TrainConfig` and read its data: `train` and `harvest`."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
from etils import epath

from sae_jax.config.loading import require_resolved, with_defaults
from sae_jax.config.schema import TrainConfig
from sae_jax.loading.inputs import Inputs
from sae_jax.runtime.runs import Run, open_run
from sae_jax.runtime.sharding import choose_mesh_shape


@contextlib.contextmanager
def open_training_run(
    output_directory: epath.PathLike, command: str, config: TrainConfig, inputs: Inputs, latent_divisor: int
) -> Iterator[tuple[Run, TrainConfig]]:
    """Yield the locked run, and `config` with the defaults of an earlier start and then of `inputs`.

    An invalid layer, context or mesh raises before `output_directory` is created.
    """
    defaults = inputs.get_defaults(config)
    choose_mesh_shape(config.mesh, jax.device_count(), latent_divisor)
    with open_run(output_directory, command) as run:
        yield run, with_defaults(run.reconcile_config(config, inputs.compute_fingerprints), defaults)


def split_training_data(
    inputs: Inputs, config: TrainConfig, output_directory: epath.Path, spare_fraction: float = 0
) -> dict[str, Any]:
    """Split and tokenise the data into `output_directory`, and return the record for `load_split`."""
    counts = (config.train.tokens, config.eval.tokens, require_resolved(config.data.context))
    return inputs.split_data(output_directory, *counts, spare_fraction=spare_fraction)
