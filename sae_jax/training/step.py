"""The state of one SAE in training, and the compiled steps that advance it."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Bool, Float, Int, UInt32

from sae_jax.probing.mask import compute_joint_mask
from sae_jax.runtime.hardware import DETERMINISTIC_OPTIONS
from sae_jax.runtime.sharding import ALL, DATA, MODEL, all_reduce_sum, map_over_devices
from sae_jax.sae.autoencoder import Autoencoder
from sae_jax.sae.gradients import BatchOutputs, Gradient, Objective, TokenBatch
from sae_jax.sae.kernels import FusedUpdate, Kernels, ProductRows, TokenVectors
from sae_jax.sae.parameters import PARAMETER_SPECS, DictionaryType, InputMap, Parameters, SiteStatistics
from sae_jax.sae.resampling import choose_restarts
from sae_jax.sae.sites import DictionarySites
from sae_jax.sae.types import TopK
from sae_jax.sae.update import StepSize
from sae_jax.training.optimizer import apply_dense_gradient, apply_sparse_gradient
from sae_jax.training.schedule import LearningRateSchedule
from sae_jax.training.shuffle import BUFFER_SPECS, ShuffleBuffer, sample_batch

RESAMPLING_FRACTION = 0.7
"""As a fraction of the run's steps."""
MAX_TOKENS_SINCE_FIRED = 2**30
METRIC_INTERVAL_COUNT = 100
BATCH_THRESHOLD_RATE = 0.1


@dataclasses.dataclass(frozen=True)
class StepSettings:
    """The static arguments of the train step."""

    dictionary_type: DictionaryType
    sites: DictionarySites[int]
    sae_type: TopK
    auxk: float
    resample: bool
    max_restart_count: int
    """The maximum number of latents resampled in one step."""
    microbatch_count: int
    kernels: Kernels
    mesh: Mesh

    @property
    def objective(self) -> Objective:
        return Objective(self.dictionary_type.encoder_form, self.sae_type, self.auxk, self.kernels, MODEL)

    @property
    def has_fused_update(self) -> bool:
        """A gradient that is summed over devices, microbatches or losses has to be written out first."""
        is_summed = self.mesh.shape[DATA] > 1 or self.microbatch_count > 1 or self.auxk > 0
        return isinstance(self.kernels, FusedUpdate) and not is_summed


class TrainState(struct.PyTreeNode):
    parameters: Parameters
    moments: Parameters
    """The optimiser's running means of squared gradients."""
    tokens_since_fired: Int[Array, " latents"]
    """Tokens since each latent last fired or was restarted."""
    step: Int[Array, ""]
    key: UInt32[Array, " 2"]
    site_statistics: tuple[SiteStatistics, ...]
    """For each of the dictionary's distinct sites."""
    metric_sums: Float[Array, "points 4"]
    """Per interval of the run: the sums of `StepMetrics`, and the step count."""
    batch_threshold: Float[Array, ""] | None = None
    """The running mean of the batch thresholds, which becomes the saved threshold."""


STATE_SPECS = TrainState(PARAMETER_SPECS, PARAMETER_SPECS, P(MODEL), *[P()] * 5)  # type: ignore[arg-type]


class StepMetrics(NamedTuple):
    fvu: Float[Array, "*steps"]
    dead_share: Float[Array, "*steps"]
    resampled: Float[Array, "*steps"]


class StepCarry(NamedTuple):
    """The loop carry besides the state. It is never stored."""

    rows: ProductRows | None
    """The rounded weights, where the fused update maintains them."""
    metrics: Float[Array, "steps 3"]
    step_index: Int[Array, ""]
    """The next step's row in `metrics` and in the token indices."""


CARRY_SPECS = StepCarry(P(MODEL), P(), P())  # type: ignore[arg-type]


@jax.jit(
    static_argnames=("shape", "dictionary_type", "sae_type", "mesh"), compiler_options=DETERMINISTIC_OPTIONS
)
def initialise_state(
    key: UInt32[Array, " 2"],
    site_statistics: tuple[SiteStatistics, ...],
    input_map: InputMap | None,
    shape: tuple[int, int, int],
    dictionary_type: DictionaryType,
    sae_type: TopK,
    mesh: Mesh,
) -> TrainState:
    """`shape` is the latent count, the input width and the target width."""
    (weights_key, steps_key), latent_count = jax.random.split(key), shape[0]
    parameters = dictionary_type.initialise_parameters(weights_key, shape, input_map)
    if sae_type.learns_thresholds:
        parameters = parameters.replace(thresholds=jnp.zeros(latent_count))
    tokens_since_fired, metric_sums = (
        jnp.zeros(latent_count, jnp.int32),
        jnp.zeros((METRIC_INTERVAL_COUNT, 4)),
    )
    moments = optax.tree.zeros_like(parameters)
    batch_threshold = jnp.float32(0) if sae_type.has_batch_threshold else None
    state = TrainState(
        parameters,
        moments,
        tokens_since_fired,
        jnp.int32(0),
        steps_key,
        site_statistics,
        metric_sums,
        batch_threshold,
    )
    return jax.lax.with_sharding_constraint(
        state, jax.tree.map(lambda spec: NamedSharding(mesh, spec), STATE_SPECS)
    )


@jax.jit(static_argnames=("step_capacity", "settings"))
def make_carry(state: TrainState, step_capacity: int, settings: StepSettings) -> StepCarry:
    def run_shard(parameters: Parameters) -> StepCarry:
        rows = settings.objective.get_product_rows(parameters) if settings.has_fused_update else None
        return StepCarry(rows, jnp.zeros((step_capacity, len(StepMetrics._fields))), jnp.int32(0))

    return map_over_devices(run_shard, settings.mesh, (PARAMETER_SPECS,), CARRY_SPECS)(state.parameters)


@jax.jit(
    static_argnames="settings", donate_argnames=("state", "carry"), compiler_options=DETERMINISTIC_OPTIONS
)
def train_steps(
    state: TrainState,
    carry: StepCarry,
    buffer: ShuffleBuffer,
    site_indices: tuple[Int[Array, ""] | int, ...],
    token_indices: Int[Array, "steps batch"],
    step_count: Int[Array, ""] | int | None,
    schedule: LearningRateSchedule,
    settings: StepSettings,
) -> tuple[TrainState, StepCarry]:
    """Run the next `step_count` steps in a loop or, if that is None, one step with no loop."""

    def run_shard(
        state: TrainState,
        carry: StepCarry,
        buffer: ShuffleBuffer,
        site_indices: tuple[Array, ...],
        token_indices: Array,
        step_count: Array | None,
        schedule: LearningRateSchedule,
    ) -> tuple[TrainState, StepCarry]:
        def run_step(state: TrainState, carry: StepCarry) -> tuple[TrainState, StepCarry]:
            batch = sample_batch(buffer, site_indices, token_indices[carry.step_index])
            state, rows, metrics = _run_step(state, carry.rows, *batch, schedule, settings)
            return state, StepCarry(
                rows, carry.metrics.at[carry.step_index].set(jnp.array(metrics)), carry.step_index + 1
            )

        if step_count is None:
            return run_step(state, carry)
        return jax.lax.fori_loop(0, step_count, lambda _, loop_state: run_step(*loop_state), (state, carry))

    in_specs = (STATE_SPECS, CARRY_SPECS, BUFFER_SPECS, P(), P(), P(), P())
    sharded = map_over_devices(run_shard, settings.mesh, in_specs, (STATE_SPECS, CARRY_SPECS))
    return sharded(state, carry, buffer, site_indices, token_indices, step_count, schedule)


@jax.jit(static_argnames="mesh")
def check_finite(parameters: Parameters, metrics: Float[Array, "steps 3"], mesh: Mesh) -> Bool[Array, ""]:
    def run_shard(*arrays: object) -> Bool[Array, ""]:
        return jnp.isfinite(all_reduce_sum(sum(leaf.sum() for leaf in jax.tree.leaves(arrays)), ALL))

    return map_over_devices(run_shard, mesh, (PARAMETER_SPECS, P()), P())(parameters, metrics)


@jax.jit(static_argnames=("dictionary_type", "k", "mesh"), compiler_options=DETERMINISTIC_OPTIONS)
def extract_sae(state: TrainState, dictionary_type: DictionaryType, k: int, mesh: Mesh) -> Autoencoder:
    fold = functools.partial(dictionary_type.fold_parameters, k=k)
    parts = (state.parameters, state.site_statistics, state.batch_threshold)
    return map_over_devices(
        fold, mesh, (PARAMETER_SPECS, P(), P()), jax.eval_shape(fold, *parts).get_specs()
    )(*parts)


def _run_step(
    state: TrainState,
    rows: ProductRows | None,
    activations: list[TokenVectors],
    is_usable: Bool[Array, " tokens"],
    schedule: LearningRateSchedule,
    settings: StepSettings,
) -> tuple[TrainState, ProductRows | None, StepMetrics]:
    form = settings.dictionary_type.encoder_form
    mask = compute_joint_mask(activations, is_usable, [site.max_norm for site in state.site_statistics])
    scaled = [
        jnp.where(mask[:, None], site.scale_activations(x), 0)
        for site, x in zip(state.site_statistics, activations, strict=True)
    ]
    batch, was_dead = (
        TokenBatch(*settings.sites.join_activations(scaled), mask),
        state.tokens_since_fired >= schedule.dead_after,
    )
    token_count = all_reduce_sum(mask.sum(), DATA)
    entry_count = jnp.maximum(token_count, 1).astype(jnp.float32) * batch.targets.shape[1]
    gradient, outputs = _compute_gradient(state.parameters, rows, batch, was_dead, settings)

    fired_indices = jnp.where(outputs.codes.values > 0, outputs.codes.indices, len(state.tokens_since_fired))
    fired = jnp.zeros_like(state.tokens_since_fired).at[fired_indices].set(1, mode="drop")
    tokens_since_fired = jnp.where(
        all_reduce_sum(fired, DATA) > 0,
        0,
        jnp.minimum(state.tokens_since_fired + token_count, MAX_TOKENS_SINCE_FIRED),
    )
    is_dead, progress = tokens_since_fired >= schedule.dead_after, state.step / schedule.step_count
    is_restartable = is_dead & (progress < RESAMPLING_FRACTION) & settings.resample
    key = jax.random.fold_in(state.key, state.step)
    restarts = choose_restarts(
        key, form, settings.max_restart_count, settings.sae_type.k, is_restartable, batch.targets, outputs
    )

    step_size = StepSize(schedule.compute_learning_rate(state.step), 1 / entry_count)
    if isinstance(gradient, Parameters):
        parameters, moments = apply_dense_gradient(
            form, state.parameters, state.moments, gradient, step_size, restarts
        )
    else:
        assert rows is not None
        assert isinstance(settings.kernels, FusedUpdate)
        parameters, moments, rows = apply_sparse_gradient(
            form, state.parameters, state.moments, rows, gradient, step_size, restarts, settings.kernels
        )
    tokens_since_fired = jnp.where(restarts.is_restarted, 0, tokens_since_fired)
    state = state.replace(
        parameters=parameters, moments=moments, tokens_since_fired=tokens_since_fired, step=state.step + 1
    )
    if state.batch_threshold is not None and outputs.batch_threshold is not None:
        state = state.replace(
            batch_threshold=state.batch_threshold
            + jnp.maximum(BATCH_THRESHOLD_RATE, 1 / state.step)
            * (outputs.batch_threshold - state.batch_threshold)
        )

    metrics = StepMetrics(
        fvu=all_reduce_sum(jnp.square(outputs.residual).sum(1).sum(), DATA) / entry_count,
        dead_share=jax.lax.pmean(is_dead.mean(dtype=jnp.float32), MODEL),
        resampled=all_reduce_sum(restarts.is_restarted.sum(dtype=jnp.float32), MODEL),
    )
    interval = (progress * METRIC_INTERVAL_COUNT).astype(jnp.int32)
    metric_sums = state.metric_sums.at[interval].add(jnp.array([*metrics, 1]), unique_indices=True)
    return state.replace(metric_sums=metric_sums), rows, metrics


def _compute_gradient(
    parameters: Parameters,
    rows: ProductRows | None,
    batch: TokenBatch,
    is_dead: Bool[Array, " latents"],
    settings: StepSettings,
) -> tuple[Gradient | Parameters, BatchOutputs]:
    """Return the summed loss's gradient: as sparse factors for a fused update, and otherwise dense."""
    objective = settings.objective
    rows = rows or objective.get_product_rows(parameters)

    def compute_dense(microbatch: TokenBatch) -> tuple[Parameters, BatchOutputs]:
        sparse_gradient, outputs = objective.backpropagate(parameters, rows, microbatch, is_dead)
        return objective.densify_gradient(sparse_gradient), outputs

    def accumulate(accumulated: Parameters, microbatch: TokenBatch) -> tuple[Parameters, BatchOutputs]:
        gradient, outputs = compute_dense(microbatch)
        return optax.tree.add(accumulated, gradient), outputs

    # Every shard of the latents contributes to the shared map's gradient.
    if settings.has_fused_update:
        factors, outputs = objective.backpropagate(parameters, rows, batch, is_dead)
        return factors._replace(input_map=all_reduce_sum(factors.input_map, MODEL)), outputs
    if settings.microbatch_count == 1:
        gradient, outputs = compute_dense(batch)
    else:
        microbatches = jax.tree.map(lambda x: x.reshape(settings.microbatch_count, -1, *x.shape[1:]), batch)
        gradient, microbatch_outputs = jax.lax.scan(
            accumulate, optax.tree.zeros_like(parameters), microbatches
        )
        outputs = jax.tree.map(lambda stacked: jax.lax.collapse(stacked, 0, 2), microbatch_outputs)
    return all_reduce_sum(
        gradient.replace(input_map=all_reduce_sum(gradient.input_map, MODEL)), DATA
    ), outputs
