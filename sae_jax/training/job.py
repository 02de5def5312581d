"""A training run with every default resolved, and the shapes that follow from it."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Int

from sae_jax.config.loading import require_resolved, with_defaults
from sae_jax.config.schema import TrainConfig, to_tuple
from sae_jax.config.targets import Chip
from sae_jax.errors import UserError
from sae_jax.models.hooks import Site
from sae_jax.probing.activations import get_chunk_row_count
from sae_jax.runtime.execution import ExecutionConfig, build_target_execution_config, get_execution_config
from sae_jax.runtime.hardware import get_compute_capability
from sae_jax.runtime.sharding import DATA, choose_mesh_shape, make_mesh, round_up, with_shardings
from sae_jax.sae.autoencoder_type import AutoencoderType
from sae_jax.sae.kernels import choose_training_kernels
from sae_jax.sae.parameters import DictionaryType, SiteStatistics
from sae_jax.sae.sites import DictionarySites
from sae_jax.sae.types import TYPES, TopK
from sae_jax.training.schedule import LearningRateSchedule
from sae_jax.training.shuffle import NO_TOKEN, ShuffleBuffer, ShuffleSchedule, get_buffer_shapes
from sae_jax.training.step import (
    MAX_TOKENS_SINCE_FIRED,
    STATE_SPECS,
    StepSettings,
    TrainState,
    initialise_state,
)

EXPANSION_FACTOR = 16
SUFFIX_PREFIXES = ("", "", "width", "k", "seed")
BASE_LEARNING_RATE = 0.15
"""The approximate update norm of a unit row in runs of up to 1,000 steps. It decays for longer runs."""


@dataclasses.dataclass(frozen=True)
class SaeSpec:
    """One of a run's SAEs."""

    name: str
    sites: DictionarySites[Site]
    type: str
    latent_count: int
    k: int
    seed: int
    dictionary_type: DictionaryType = dataclasses.field(default_factory=AutoencoderType)

    @property
    def site(self) -> Site:
        """The first input site, which names the SAE."""
        return self.sites.inputs[0]

    def get_origin_fields(self) -> dict[str, Any]:
        """Return the fields of `Origin` that name this SAE's sites."""
        names = self.sites.map_sites(lambda site: (site.layer, site.component.name.lower()))
        layer, component = names.inputs[0]
        return {"layer": layer, "component": component, "sites": names if len(names.distinct) > 1 else None}

    def get_shape(self, width: int) -> tuple[int, int, int]:
        """Return the latent count, the input width and the target width, for sites of `width`."""
        return self.latent_count, len(self.sites.inputs) * width, len(self.sites.targets) * width

    @property
    def sae_type(self) -> TopK:
        return TYPES[self.type](self.k)


def list_sae_specs(config: TrainConfig, width: int) -> list[SaeSpec]:
    """Return the product of the swept settings. Each name has the layer and every setting that varies."""
    sae, sae_specs = config.sae, []
    seed = config.seed if sae.seed is None else sae.seed
    sweep_values: list[Any] = [
        to_tuple(setting)
        for setting in (sae.component, sae.type, sae.width or EXPANSION_FACTOR * width, sae.k, seed)
    ]
    for layer, *combination in itertools.product(sae.layers or (0,), *sweep_values):
        suffixes = (
            f"_{prefix}{value}"
            for prefix, value, values in zip(SUFFIX_PREFIXES, combination, sweep_values, strict=True)
            if len(values) > 1
        )
        sites = DictionarySites.from_site(Site.from_name(layer, combination[0]))
        sae_spec = SaeSpec(f"layer_{layer}{''.join(suffixes)}", sites, *combination[1:])
        if sae_spec.k > sae_spec.latent_count:
            raise UserError(f"sae.k is {sae_spec.k}, which is above sae.width, {sae_spec.latent_count}")
        sae_specs.append(sae_spec)
    return sae_specs


def get_common_latent_divisor(sae_specs: Sequence[SaeSpec]) -> int:
    """Return the GCD of the latent counts, which the mesh's model axis must divide."""
    return math.gcd(*(sae_spec.latent_count for sae_spec in sae_specs))


def _compute_dead_after(sae_spec: SaeSpec, total_token_count: int) -> int:
    # A latent that fires at 1/20 of the mean rate must not be classified as dead.
    return min(max(total_token_count // 16, 20 * sae_spec.latent_count // sae_spec.k), 10_000_000)


def get_default_pass_count(token_count: int) -> int:
    return min(math.ceil(2_000_000 / token_count), 4)


def apply_training_defaults[C: TrainConfig](config: C, width: int) -> C:
    """Apply the defaults that depend on the model's `width` and on `train.tokens`."""
    token_count = require_resolved(config.train.tokens)
    pass_count = config.train.passes or get_default_pass_count(token_count)
    total_token_count = token_count * pass_count
    batch_size = config.train.batch or int(
        np.clip(2 ** round(math.log2(total_token_count / 2000)), 256, 4096)
    )
    dead_after_values = {
        _compute_dead_after(sae_spec, total_token_count) for sae_spec in list_sae_specs(config, width)
    }
    learning_rate = (
        BASE_LEARNING_RATE / math.sqrt(max(width, 64)) * min(1000 * batch_size / total_token_count, 1) ** 0.5
    )
    defaults = {
        "passes": pass_count,
        "batch": batch_size,
        "dead_after": dead_after_values.pop() if len(dead_after_values) == 1 else None,
        "learning_rate": float(f"{learning_rate:.2g}"),
    }
    return with_defaults(
        config,
        {"sae.width": EXPANSION_FACTOR * width, **{f"train.{key}": value for key, value in defaults.items()}},
    )


@dataclasses.dataclass(frozen=True)
class TrainingJob:
    config: TrainConfig
    width: int
    """The width of the activations."""
    row_count: int
    platform: str = dataclasses.field(default_factory=jax.default_backend)
    devices: Sequence[Any] = dataclasses.field(default_factory=jax.devices)
    compute_capability: float = dataclasses.field(default_factory=get_compute_capability)
    execution: ExecutionConfig = dataclasses.field(default_factory=get_execution_config)

    def replace_chip(self, chip: Chip | None) -> TrainingJob:
        """Return this job with the kernels and the sizes that it would have on `chip`. None is a CPU."""
        return dataclasses.replace(
            self,
            platform=chip.platform if chip else "cpu",
            compute_capability=chip.compute_capability if chip else 0,
            execution=build_target_execution_config(chip),
        )

    @functools.cached_property
    def sae_specs(self) -> list[SaeSpec]:
        return list_sae_specs(self.config, self.width)

    @property
    def sites(self) -> tuple[Site, ...]:
        return tuple(dict.fromkeys(site for sae_spec in self.sae_specs for site in sae_spec.sites.distinct))

    def get_site_indices(self, sae_spec: SaeSpec) -> tuple[int, ...]:
        """Return the index in the shuffle buffer of each of the SAE's distinct sites."""
        return tuple(map(self.sites.index, sae_spec.sites.distinct))

    @functools.cached_property
    def schedule(self) -> ShuffleSchedule:
        train, context = self.config.train, require_resolved(self.config.data.context)
        return ShuffleSchedule(
            self.row_count,
            context,
            require_resolved(train.batch),
            require_resolved(train.passes),
            train.shuffle,
            self.config.seed,
        )

    @functools.cached_property
    def mesh(self) -> Mesh:
        def estimate_traffic(data_size: int, model_size: int) -> float:
            gradient_traffic = 4 * latent_count / model_size * self.width * (1 - 1 / data_size)
            return gradient_traffic + self.schedule.batch_size / data_size * (
                4 * self.width + model_size * k
            ) * (1 - 1 / model_size)

        latent_count, k = np.mean(
            [(sae_spec.latent_count, sae_spec.k) for sae_spec in self.sae_specs], axis=0
        )
        shape = choose_mesh_shape(
            self.config.mesh, len(self.devices), get_common_latent_divisor(self.sae_specs), estimate_traffic
        )
        return make_mesh(*shape, self.devices)

    def get_step_settings(self, sae_spec: SaeSpec) -> StepSettings:
        return self._settings[sae_spec]

    @functools.cached_property
    def _settings(self) -> dict[SaeSpec, StepSettings]:
        train, restart_count = self.config.train, max(self.schedule.batch_size // 16, 1)

        def make_settings(sae_spec: SaeSpec) -> StepSettings:
            kernels = choose_training_kernels(
                train.kernels,
                dtype=require_resolved(self.config.model.dtype),
                platform=self.platform,
                compute_capability=self.compute_capability,
                device_count=self.mesh.size,
                shape=(sae_spec.latent_count, self.width),
                has_batch_threshold=sae_spec.sae_type.has_batch_threshold,
            )
            return StepSettings(
                sae_spec.dictionary_type,
                sae_spec.sites.indices,
                sae_spec.sae_type,
                train.auxk,
                train.resample,
                restart_count,
                train.microbatches,
                kernels,
                self.mesh,
            )

        return {sae_spec: make_settings(sae_spec) for sae_spec in self.sae_specs}

    def get_learning_rate_schedule(self, sae_spec: SaeSpec) -> LearningRateSchedule:
        train = self.config.train
        dead_after = train.dead_after or _compute_dead_after(
            sae_spec, require_resolved(train.tokens) * require_resolved(train.passes)
        )
        return LearningRateSchedule(
            self.schedule.step_count,
            require_resolved(train.learning_rate),
            min(dead_after, MAX_TOKENS_SINCE_FIRED),
        )

    @property
    def steps_per_group(self) -> int:
        return self.execution.steps_per_group

    @property
    def chunk_row_count(self) -> int:
        return get_chunk_row_count(
            self.schedule.context, self.schedule.block_row_count, self.mesh, self.execution
        )

    def get_token_indices(self, steps: range) -> Int[np.ndarray, "steps batch"]:
        """One group's batches, padded so that any mesh and any number of microbatches divide them."""
        batch_size = self.schedule.batch_size
        padded_size = round_up(batch_size, self.mesh.shape[DATA] * self.config.train.microbatches)
        tokens = np.full((self.steps_per_group, padded_size), NO_TOKEN, np.int32)
        tokens[: len(steps), :batch_size] = [self.schedule.get_token_indices(step) for step in steps]
        return tokens

    def get_buffer_shapes(self) -> ShuffleBuffer:
        return get_buffer_shapes(self.schedule, len(self.sites), self.chunk_row_count, self.width, self.mesh)

    def get_state_shapes(self) -> list[TrainState]:
        def get_state_shape(sae_spec: SaeSpec) -> TrainState:
            shape, scalar = sae_spec.get_shape(self.width), jnp.float32(1)
            statistics = (SiteStatistics(jnp.zeros(self.width), scalar, scalar),) * len(
                sae_spec.sites.distinct
            )
            input_map = jnp.eye(shape[1]) if sae_spec.dictionary_type.has_input_map else None
            return initialise_state.eval_shape(
                jax.random.PRNGKey(0),
                statistics,
                input_map,
                shape,
                sae_spec.dictionary_type,
                sae_spec.sae_type,
                self.mesh,
            )

        shapes = map(get_state_shape, self.sae_specs)
        return [with_shardings(shape, STATE_SPECS, self.mesh) for shape in shapes]
