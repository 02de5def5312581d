"""One train step of each contender, on random activations. Each imports its own framework when chosen."""

import contextlib
import dataclasses
import json
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.special import ndtri

type Stepper = Callable[[bool], int]
"""Runs some steps, with Zipfian or uniform firing rates, waits for the device, and returns their count."""

LEARNING_RATE = 1e-6
"""It does not affect a step's time, and this small it leaves the firing rates as they were set."""
ACCELERATOR_GROUP_COUNT, GPU_PEER_STEP_COUNT = 4, 32
"""Per round, so that the one wait for the device is a negligible part of its time."""


@dataclasses.dataclass(frozen=True)
class Size:
    width: int
    latent_count: int
    k: int
    batch: int

    def __str__(self) -> str:
        return f"{self.width} → {self.latent_count:,}, k = {self.k}, batch {self.batch}"


def make_encoder_bias(size: Size, zipf: bool) -> np.ndarray:
    """In standard deviations of a score. With `zipf`, firing rates are proportional to 1 / rank."""
    rates = np.minimum(size.k / np.log(size.latent_count) / np.arange(1, size.latent_count + 1), 0.95)
    return zipf * np.random.default_rng(0).permutation(ndtri(rates) + 1).astype(np.float32)


def sae_jax(size: Size, kernels: str | None = None, type_name: str = "topk") -> Stepper:
    """The default recipe, resampling and the draw from the shuffle included."""
    import jax

    from sae_jax.sae.autoencoder_type import ENCODER_GAIN
    from sae_jax.training.synthetic import SyntheticRun, make_synthetic_job

    overrides = {"train.kernels": kernels, "sae.type": type_name, "train.learning_rate": LEARNING_RATE}
    run = SyntheticRun.start(make_synthetic_job(*dataclasses.astuple(size), overrides=overrides))
    run.advance(1)
    biases = [ENCODER_GAIN * make_encoder_bias(size, zipf) for zipf in (False, True)]
    group_count = 1 if run.job.platform == "cpu" else ACCELERATOR_GROUP_COUNT

    def run_steps(zipf: bool) -> int:
        parameters = run.state.parameters
        bias = jax.device_put(biases[zipf], parameters.encoder_bias.sharding)
        # Rewinding keeps every round in the part of the run that resamples.
        step = jax.device_put(np.int32(0), run.state.step.sharding)
        run.state, run.step = (
            run.state.replace(parameters=parameters.replace(encoder_bias=bias), step=step),
            0,
        )
        results = [run.dispatch(run.job.steps_per_group) for _ in range(group_count)]
        assert all(result.all_finite for result in results)
        return run.step

    return run_steps


def encoder_product(size: Size, dtype: str | None = None) -> Stepper:
    """The one dense product of a TopK trainer, in full."""
    import jax

    from sae_jax.runtime.hardware import compute_einsum, get_fastest_dtype

    dtype = dtype or get_fastest_dtype()
    x, rows = (
        jax.random.normal(jax.random.key(0), (n, size.width), dtype) for n in (size.batch, size.latent_count)
    )
    multiply = jax.jit(lambda x, rows: compute_einsum("td,md->tm", x, rows, dtype))

    def step(zipf: bool) -> int:
        multiply(x, rows).block_until_ready()
        return 1

    step(False)
    return step


def sparsify(size: Size, optimizer: str, micro_acc_steps: int, weight_dtype: str) -> Stepper:
    """The calls that sparsify's Trainer makes for one batch, less its model and its bookkeeping."""
    import torch
    from schedulefree import ScheduleFreeWrapper
    from sparsify import SparseCoder, SparseCoderConfig
    from sparsify.sign_sgd import SignSGD

    config = SparseCoderConfig(num_latents=size.latent_count, k=size.k)
    sae = SparseCoder(size.width, config, torch_device(), getattr(torch, weight_dtype))
    # sparsify enables autocast on a GPU only.
    autocast = torch.autocast(
        "cpu", torch.bfloat16, enabled=torch_device() == "cpu" and torch_prefers_bfloat16()
    )
    descent: Any = torch.optim.Adam(sae.parameters(), lr=LEARNING_RATE)
    if optimizer == "signum":
        descent = ScheduleFreeWrapper(SignSGD(sae.parameters(), lr=LEARNING_RATE), momentum=0.95)
        descent.train()

    def step(x: Any) -> None:
        sae.set_decoder_norm_to_unit_norm()
        variance = (x - x.mean(0)).pow(2).sum()
        for part in x.chunk(micro_acc_steps):
            with autocast:
                loss = sae(part, total_variance=variance).fvu
            loss.backward()
        sae.remove_gradient_parallel_to_decoder_directions()
        descent.step()
        descent.zero_grad()

    return _torch_stepper(step, size, sae.encoder.weight, sae.encoder.bias)


def saelens(size: Size, weight_dtype: str, **settings: bool) -> Stepper:
    from sae_lens import TopKTrainingSAE, TopKTrainingSAEConfig
    from sae_lens.config import SAETrainerConfig
    from sae_lens.training.sae_trainer import SAETrainer

    device = torch_device()
    config = TopKTrainingSAEConfig(
        d_in=size.width,
        d_sae=size.latent_count,
        k=size.k,
        device=device,
        dtype=weight_dtype,
        **SAELENS_LEAN,
        **settings,
    )
    trainer_config = SAETrainerConfig(
        10**9,
        size.batch,
        lr=LEARNING_RATE,
        lr_end=LEARNING_RATE,
        device=device,
        autocast=torch_prefers_bfloat16(),
    )
    sae = TopKTrainingSAE(config)
    return _torch_stepper(SAETrainer(trainer_config, sae, iter(())).step, size, sae.W_enc.T, sae.b_enc)


SAELENS_LEAN = {"aux_loss_coefficient": 0.0, "rescale_acts_by_decoder_norm": False}

WEIGHT_DTYPES = ("float32", "bfloat16")
"""Of a peer's weights and optimiser state. Its products are bfloat16 wherever the hardware has it."""

CONTENDERS: dict[str, tuple[Callable[..., Stepper], list[dict[str, Any]]]] = {
    "sae-jax": (sae_jax, [{}]),
    "sparsify": (
        sparsify,
        [
            {"optimizer": optimizer, "micro_acc_steps": microbatch_count, "weight_dtype": dtype}
            for dtype in WEIGHT_DTYPES
            for optimizer, microbatch_count in [("signum", 1), ("adam", 1), ("signum", 4)]
        ],
    ),
    "SAELens": (
        saelens,
        [
            {"use_sparse_activations": is_sparse, "weight_dtype": dtype}
            for dtype in WEIGHT_DTYPES
            for is_sparse in (False, True)
        ],
    ),
    "encoder product": (encoder_product, [{}]),
}
"""Each with the settings that are tried, of which the fastest is kept."""


def torch_device() -> str:
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"


def torch_prefers_bfloat16() -> bool:
    import torch

    return (
        torch.cuda.is_bf16_supported() if torch.cuda.is_available() else torch.cpu._is_avx512_bf16_supported()
    )


def _torch_stepper(step: Callable[[Any], object], size: Size, encoder: Any, encoder_bias: Any) -> Stepper:
    import torch

    torch.set_float32_matmul_precision("high")
    x = torch.randn(size.batch, size.width, device=encoder.device, dtype=encoder.dtype)
    deviation = encoder.detach().norm(dim=1).mean().item()
    biases = [
        deviation * torch.tensor(make_encoder_bias(size, zipf), device=x.device) for zipf in (False, True)
    ]

    def run_steps(zipf: bool, step_count: int = GPU_PEER_STEP_COUNT if x.is_cuda else 1) -> int:
        encoder_bias.data.copy_(biases[zipf])
        for _ in range(step_count):
            step(x)
        if x.is_cuda:
            torch.cuda.synchronize()
        return step_count

    run_steps(False, 1)
    return run_steps


def serve(name: str, size: dict[str, int], settings: dict[str, Any]) -> None:
    """Print an empty line once warmed up. Answer `uniform` or `zipf` with the seconds per step."""
    with contextlib.redirect_stdout(sys.stderr):
        stepper = CONTENDERS[name][0](Size(**size), **settings)
    print(flush=True)
    for line in sys.stdin:
        started = time.perf_counter()
        step_count = stepper(line.strip() == "zipf")
        print((time.perf_counter() - started) / step_count, flush=True)


if __name__ == "__main__":
    serve(*json.loads(sys.argv[1]))
