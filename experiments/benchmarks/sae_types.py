"""Each type of SAE from our trainer and from SAELens's, on the same stored activations, for one pass.

python experiments/benchmarks/sae_types.py --train=train.npy --held_out=held_out.npy

SAELens gets centred inputs of unit variance, and a rate well above its default, with a decay. Both sides are
measured by the same code, as trained and again with their thresholds scaled to one L0.
"""

import tempfile
import time
from pathlib import Path

import numpy as np
import sae_lens
import scipy.optimize
import torch
from absl import app, flags
from sae_lens.config import SAETrainerConfig
from sae_lens.training.sae_trainer import SAETrainer

import sae_jax
from sae_jax.commands import train
from sae_jax.config.loading import build_config
from sae_jax.config.schema import TrainConfig
from sae_jax.sae.types import Matryoshka

TRAIN = flags.DEFINE_string("train", None, "A .npy file of training activations.", required=True)
HELD_OUT = flags.DEFINE_string("held_out", None, "A .npy file of held-out activations.", required=True)
TYPES = flags.DEFINE_list("types", ["batch_topk", "matryoshka", "jumprelu"], "Values of sae.type.")
SIDES = flags.DEFINE_list("sides", ["sae-jax", "SAELens"], "The trainers to run.")
RATE = flags.DEFINE_float("rate", 2e-3, "SAELens's learning rate.")
TOKEN_COUNT, LATENT_COUNT, K, BATCH_SIZE, EVAL_TOKEN_COUNT = 250_000, 6144, 32, 512, 16_384


def train_sae_jax(name: str, directory: Path) -> None:
    keys = {
        "data.train": TRAIN.value,
        "sae.type": name,
        "sae.width": LATENT_COUNT,
        "sae.k": K,
        "eval.tokens": 0,
    }
    train.run(
        build_config(
            TrainConfig, {**keys, "train.tokens": TOKEN_COUNT, "train.passes": 1, "train.batch": BATCH_SIZE}
        ),
        directory,
    )


def train_saelens(name: str, directory: Path) -> None:
    x = torch.tensor(np.load(TRAIN.value)[:TOKEN_COUNT])
    mean, step_count, sizes = (
        x.mean(0),
        TOKEN_COUNT // BATCH_SIZE,
        {"d_in": x.shape[1], "d_sae": LATENT_COUNT},
    )
    deviation = float((x - mean).square().mean().sqrt())
    torch.manual_seed(0)
    if name == "batch_topk":
        sae = sae_lens.BatchTopKTrainingSAE(sae_lens.BatchTopKTrainingSAEConfig(**sizes, k=K))
    elif name == "matryoshka":
        widths = [*Matryoshka(K).prefixes(LATENT_COUNT), LATENT_COUNT]
        config = sae_lens.MatryoshkaBatchTopKTrainingSAEConfig(**sizes, k=K, matryoshka_widths=widths)
        sae = sae_lens.MatryoshkaBatchTopKTrainingSAE(config)
    else:
        # Its default threshold of 0.01 would not reach this L0 in so few steps.
        start = {"jumprelu_init_threshold": 2.0, "jumprelu_bandwidth": 0.5, "decoder_init_norm": 0.7}
        loss = {"jumprelu_sparsity_loss_mode": "quadratic", "target_l0": K, "jumprelu_ste_to_input": True}
        sae = sae_lens.JumpReLUTrainingSAE(sae_lens.JumpReLUTrainingSAEConfig(**sizes, **start, **loss))
    schedule = {
        "lr": RATE.value,
        "lr_end": 0.0,
        "lr_warm_up_steps": step_count // 50,
        "lr_decay_steps": step_count // 2,
    }
    batches = ((x[rows] - mean) / deviation for rows in torch.randperm(TOKEN_COUNT).split(BATCH_SIZE))
    sae = SAETrainer(SAETrainerConfig(step_count * BATCH_SIZE, BATCH_SIZE, **schedule), sae, batches).fit()
    sae.fold_activation_norm_scaling_factor(1 / deviation)
    sae.b_dec.data += mean
    sae.save_inference_model(directory)


def evaluate_sae(directory: Path) -> str:
    sae, x = sae_jax.load_sae(directory).weights, np.load(HELD_OUT.value)[:EVAL_TOKEN_COUNT]
    scores = np.asarray(sae.compute_scores(x))

    def compute_l0(factor: float) -> float:
        return np.count_nonzero(scores > factor * sae.threshold) / len(x)

    def compute_fvu(factor: float) -> float:
        reconstruction = np.where(scores > factor * sae.threshold, scores, 0) @ sae.decoder + sae.decoder_bias
        return np.square(x - reconstruction).sum(dtype=np.float64) / np.square(x - x.mean(0)).sum(
            dtype=np.float64
        )

    scale = scipy.optimize.brentq(lambda factor: compute_l0(factor) - K, 0, 50, xtol=1e-3)
    return f"L0 {compute_l0(1):.1f}, FVU {compute_fvu(1):.3f}; at L0 {K}, FVU {compute_fvu(scale):.3f}"


def main(_: list[str]) -> None:
    for name in TYPES.value:
        for side in SIDES.value:
            with tempfile.TemporaryDirectory() as directory:
                started = time.perf_counter()
                {"sae-jax": train_sae_jax, "SAELens": train_saelens}[side](name, Path(directory))
                print(
                    f"{name}, {side}: {time.perf_counter() - started:.0f} s, {evaluate_sae(Path(directory))}",
                    flush=True,
                )


if __name__ == "__main__":
    app.run(main)
