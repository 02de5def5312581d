"""The training loop: fill the shuffle from the model, step every SAE on it, and save as it goes."""

import contextlib
import functools
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator

import grain
import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from jax.sharding import PartitionSpec as P

from sae_jax.data.rows import prefetch_batches
from sae_jax.errors import TrainingInterrupted, UserError
from sae_jax.probing.activations import Reader
from sae_jax.probing.mask import compute_joint_mask, measure_max_norm
from sae_jax.runtime import hosts
from sae_jax.runtime.progress import create_progress_bar
from sae_jax.runtime.sharding import DATA, round_up, shard_arrays
from sae_jax.sae.parameters import SiteStatistics
from sae_jax.training.checkpoints import Checkpoints
from sae_jax.training.dispatch import GroupResult, PendingWork, dispatch_steps
from sae_jax.training.job import SaeSpec, TrainingJob
from sae_jax.training.logs import EventLog
from sae_jax.training.shuffle import NO_TOKEN, ShuffleBuffer, fill_buffer, sample_unsharded_batch
from sae_jax.training.step import TrainState, initialise_state

CHECKPOINT_SECONDS = 300
CALIBRATION_TOKEN_COUNT = 16_384


def run_training_loop(
    job: TrainingJob, reader: Reader, dataset: grain.MapDataset, run_directory: epath.Path
) -> list[TrainState]:
    """Train from the last checkpoint in `run_directory` to the end, and return each SAE's state."""
    schedule, checkpoint_interval = job.schedule, job.config.train.checkpoint_every
    # Raises before the model runs if this hardware lacks train.kernels.
    job.get_step_settings(job.sae_specs[0])
    checkpoints, log = Checkpoints(run_directory), EventLog(run_directory / "tensorboard")
    states = checkpoints.restore(job.get_state_shapes()) or []
    step = saved_step = int(states[0].step) if states else 0
    saved_at, pending = time.monotonic(), PendingWork(job.execution.max_pending_count)

    def save_and_stop_if_due() -> None:
        nonlocal saved_step, saved_at
        stop_signal, is_overdue = hosts.all_reduce_max(
            get_caught_signal(), time.monotonic() - saved_at > CHECKPOINT_SECONDS
        )
        if step > saved_step and (
            stop_signal
            or step == schedule.step_count
            or (step % checkpoint_interval == 0 if checkpoint_interval else is_overdue)
        ):
            # This raises if a step was not finite, so that no such state is saved.
            pending.wait_for_all()
            checkpoints.save(step, states)
            log.upload()
            saved_step, saved_at = step, time.monotonic()
        if stop_signal:
            raise TrainingInterrupted(stop_signal, step)

    def report_group(results: list[GroupResult], steps: range) -> None:
        scalars = _read_scalars(job, results, steps)
        log.write(steps.stop, scalars)
        bar.set_postfix_str(f"training FVU {scalars[f'{job.sae_specs[0].name}/fvu']:.3f}", refresh=False)
        bar.update(len(steps))

    buffer = jax.tree.map(
        lambda shape: jnp.zeros(shape.shape, shape.dtype, device=shape.sharding), job.get_buffer_shapes()
    )
    with contextlib.ExitStack() as stack:
        get_caught_signal = stack.enter_context(_catch_stop_signals())
        bar = stack.enter_context(create_progress_bar("training", schedule.step_count, "step", step))
        stack.callback(checkpoints.wait)
        blocks = range(step // schedule.steps_per_block, schedule.block_count)
        batches = prefetch_batches(
            dataset, job.chunk_row_count, job.mesh, map(schedule.get_row_indices, blocks)
        )
        for block in blocks:
            for chunk in range(math.ceil(len(schedule.get_row_indices(block)) / job.chunk_row_count)):
                bar.set_postfix_str(f"reading block {block + 1} of {schedule.block_count}", refresh=False)
                bar.update(0)
                buffer, is_usable = fill_buffer(buffer, chunk, reader, next(batches), job.mesh)
                pending.add(is_usable.block_until_ready)
                save_and_stop_if_due()
            states = states or [create_initial_state(job, buffer, sae_spec) for sae_spec in job.sae_specs]
            while step < (end := (block + 1) * schedule.steps_per_block):
                stop = min(
                    step + job.steps_per_group,
                    end,
                    round_up(step + 1, checkpoint_interval) if checkpoint_interval else end,
                )
                steps = range(step, stop)
                pending.add(
                    functools.partial(report_group, dispatch_steps(job, states, buffer, steps), steps)
                )
                step = stop
                save_and_stop_if_due()
    return states


def create_initial_state(job: TrainingJob, buffer: ShuffleBuffer, sae_spec: SaeSpec) -> TrainState:
    """Measure each site's statistics on the first block, and initialise the SAE."""
    token_count = len(job.schedule.get_row_indices(0)) * job.schedule.context
    token_indices = (
        np.random.default_rng(job.config.seed)
        .permutation(token_count)[:CALIBRATION_TOKEN_COUNT]
        .astype(np.int32)
    )
    token_indices = np.pad(
        token_indices, (0, -len(token_indices) % job.mesh.shape[DATA]), constant_values=NO_TOKEN
    )
    activations, is_usable = hosts.fetch_arrays(
        sample_unsharded_batch(buffer, job.get_site_indices(sae_spec), token_indices, job.mesh)
    )
    max_norms = [measure_max_norm(x[is_usable]) for x in activations]
    mask = np.asarray(compute_joint_mask(activations, is_usable, max_norms))
    statistics, scaled_samples = [], {}
    for site, x, max_norm in zip(sae_spec.sites.distinct, activations, max_norms, strict=True):
        if np.isnan(x).any():
            raise UserError(f"the model's activations at layer {site.layer} hold NaN: check its weights")
        if len(sample := x[mask]) < 2 or not np.ptp(sample, axis=0).any():
            raise UserError(
                f"the activations at layer {site.layer} have zero variance over {len(sample):,} "
                "calibration tokens: check data.train"
            )
        statistics.append(SiteStatistics.from_sample(sample, max_norm))
        scaled_samples[site] = statistics[-1].scale_activations(sample)
    scaled_inputs = np.concatenate([scaled_samples[site] for site in sae_spec.sites.inputs], axis=1)
    input_map = sae_spec.dictionary_type.calibrate_input_map(scaled_inputs)
    key = jax.random.fold_in(jax.random.PRNGKey(sae_spec.seed), sae_spec.site.layer)
    return initialise_state(
        *shard_arrays((key, tuple(statistics), input_map), P(), job.mesh),
        sae_spec.get_shape(job.width),
        sae_spec.dictionary_type,
        sae_spec.sae_type,
        job.mesh,
    )


def _read_scalars(job: TrainingJob, results: list[GroupResult], steps: range) -> dict[str, float]:
    """Wait for a group of steps, and return the mean of each SAE's metrics."""
    scalars: dict[str, float] = {}
    for sae_spec, result in zip(job.sae_specs, jax.device_get(results), strict=True):
        if not result.all_finite:
            raise UserError(
                f"the loss at layer {sae_spec.site.layer} turned NaN or infinite by step {steps.stop}: "
                f"lower train.learning_rate from {job.config.train.learning_rate}, with a new --out"
            )
        scalars |= {
            f"{sae_spec.name}/{name}": float(values.mean())
            for name, values in result.get_metrics(len(steps))._asdict().items()
        }
    return scalars


@contextlib.contextmanager
def _catch_stop_signals() -> Iterator[Callable[[], int]]:
    """Yield a function that returns the received stop signal, or 0. A second SIGINT raises at once."""
    received_signals = [0]

    def handle_signal(signal_number: int, frame: object) -> None:
        if received_signals[0] and signal_number == signal.SIGINT:
            raise KeyboardInterrupt
        received_signals[0] = signal_number

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for signal_number in (signal.SIGTERM, signal.SIGINT):
                stack.callback(signal.signal, signal_number, signal.signal(signal_number, handle_signal))
        yield lambda: received_signals[0]
