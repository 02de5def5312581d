"""Held-out quality with the GPU kernels' bfloat16 roundings, beside float32, over several seeds.

python experiments/benchmarks/rounding.py --text=wiki_en.jsonl.gz --out=runs/rounding

`gathers` in bfloat16 rounds wherever `fused_gpu` does, and runs at full speed on a CPU too.
"""

from pathlib import Path

from absl import app, flags
from tabulate import tabulate

from sae_jax.commands import harvest, train
from sae_jax.config.loading import build_config
from sae_jax.config.schema import TrainConfig

TEXT = flags.DEFINE_string("text", None, "A corpus.", required=True)
OUT = flags.DEFINE_string("out", None, "A stopped run continues from this directory.", required=True)
TYPES = flags.DEFINE_list("types", ["topk"], "Values of sae.type.")
KS = flags.DEFINE_list("k", ["32", "4"], "Values of sae.k. A small one leaves dead latents to count.")
SEEDS = flags.DEFINE_list("seeds", ["0", "1", "2"], "Of the starting weights.")

MODEL, LAYER, LATENT_COUNT, TOKEN_COUNT, HELD_OUT_TOKEN_COUNT = (
    "distilbert/distilgpt2",
    2,
    3072,
    65_536,
    32_768,
)
PRECISIONS = {"float32": "loops", "bfloat16": "gathers"}


def main(_: list[str]) -> None:
    output_directory = Path(OUT.value)
    keys = {"sae.layers": LAYER, "train.tokens": TOKEN_COUNT}
    source = {"model.name": MODEL, "model.dtype": "float32", "data.train": TEXT.value}
    harvest.run(
        build_config(TrainConfig, keys | source | {"eval.tokens": HELD_OUT_TOKEN_COUNT}),
        output_directory / "harvest",
    )
    activations = output_directory / f"harvest/activations/layer_{LAYER}"
    keys |= {"data.train": f"{activations}.npy", "data.held_out": f"{activations}_held_out.npy"}
    keys |= {"sae.width": LATENT_COUNT, "sae.type": TYPES.value, "sae.k": KS.value, "sae.seed": SEEDS.value}
    rows = []
    for dtype, kernels in PRECISIONS.items():
        config = build_config(TrainConfig, keys | {"model.dtype": dtype, "train.kernels": kernels})
        for sae in train.run(config, output_directory / dtype)["saes"]:
            rows.append([sae["type"], sae["k"], dtype, sae["seed"], sae["fvu"], sae["dead_share"], sae["l0"]])
    print(
        tabulate(
            sorted(rows), ["type", "k", "dtype", "seed", "FVU", "dead share", "L0"], "github", floatfmt=".4f"
        )
    )


if __name__ == "__main__":
    app.run(main)
