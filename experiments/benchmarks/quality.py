"""What the same tokens give sparsify and sae-jax, and how soon we reach what sparsify gets from all of them.

python experiments/benchmarks/quality.py --text=wiki_en.jsonl.gz --out=runs/quality

A stopped run resumes from its output directory. Run it on a quiet machine.
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
from absl import app, flags
from etils import epath
from measuring import HERE, run_command, timed
from tabulate import tabulate
from token_rows import load_shuffled_rows

from sae_jax.config.schema import DataConfig
from sae_jax.data.split import TOKEN_DIRECTORY
from sae_jax.loading.inputs import Inputs
from sae_jax.training.job import get_default_pass_count

TEXT = flags.DEFINE_string("text", None, "A corpus.", required=True)
OUT = flags.DEFINE_string("out", None, "It needs 8 bytes per token and coordinate.", required=True)
MODEL = flags.DEFINE_string("model", "openai-community/gpt2", "By name or directory.")
LAYER = flags.DEFINE_integer("layer", 6, "Not the last.")
LATENTS = flags.DEFINE_integer("latents", 12_288, "Of every SAE.")
TOKENS = flags.DEFINE_integer("tokens", 1_000_000, "To train on.")
SHORT_TOKENS = flags.DEFINE_integer(
    "short_tokens", 250_000, "For our run against the clock. With 0, nothing is timed, which is faster."
)
HELD_OUT = flags.DEFINE_integer("held_out", 131_072, "Tokens for the FVU and the dead share.")
SPLICED = flags.DEFINE_integer("spliced", 16_384, "Of those, the tokens for ΔCE.")

CONTEXT, K = 128, 32
SPARSIFY = {
    "adam_1024": {"optimizer": "adam", "lr": 0.004, "batch": 1024},
    "signum_1024": {"optimizer": "signum", "batch": 1024},
    "signum_4096": {"optimizer": "signum", "batch": 4096},
}
"""The first is timed from the model. The last is sparsify's default."""


def split_corpus(output_directory: Path) -> None:
    """Write the training rows, their documents, and the held-out documents."""
    inputs = Inputs(MODEL.value, DataConfig(train=TEXT.value), seed=0)
    inputs.split_data(epath.Path(output_directory), TOKENS.value, HELD_OUT.value, CONTEXT)
    for name, token_file in zip(("train", "held_out"), inputs.token_files, strict=True):
        with (output_directory / f"{name}.jsonl").open("w") as file:
            file.writelines(f"{json.dumps({'text': passage.text})}\n" for passage in token_file.passages)


def train_sparsify(run_directory: Path) -> dict[str, float]:
    job = {
        "model_name": MODEL.value,
        "layer": LAYER.value,
        "context": CONTEXT,
        "latent_count": LATENTS.value,
        "k": K,
    }
    job |= {
        "rows_path": str(run_directory.parent / TOKEN_DIRECTORY / "train_0.bin"),
        "out": str(run_directory),
    }
    job["depth"] = None if SHORT_TOKENS.value else LAYER.value + 2
    seconds = timed(
        [sys.executable, HERE / "sparsify_run.py", json.dumps(job | SPARSIFY[run_directory.name])]
    )["seconds"]
    timings = json.loads((run_directory / "seconds.json").read_text())
    if not (timings["keeping"] and SHORT_TOKENS.value):
        return {}
    return {"seconds": seconds - timings["keeping"], "of which later blocks": timings["later_blocks"]}


def train_sae_jax(run_directory: Path, **overrides: Any) -> float:
    keys = {"model.name": MODEL.value, "sae.layers": LAYER.value, "sae.width": LATENTS.value, "sae.k": K}
    return run_command(
        "train",
        {**keys, "eval.tokens": 0, **overrides},
        run_directory,
        run_directory.parent / f"{run_directory.name} cache",
    )["seconds"]


def train_on_cached_activations(run_directory: Path) -> dict[str, float]:
    """Train with our defaults on the activations that sparsify's run cached."""
    output_directory = run_directory.parent
    rows = load_shuffled_rows(output_directory / TOKEN_DIRECTORY / "train_0.bin", CONTEXT)
    activations = np.memmap(output_directory / TOKEN_DIRECTORY / "activations.bin", np.float32, "r").reshape(
        rows.size, -1
    )
    np.save(output_directory / "train.npy", activations[rows.ravel() != rows[0, 0]])
    # The default follows from the count of tokens, which here lacks the BOS tokens.
    passes = get_default_pass_count(TOKENS.value)
    train_sae_jax(run_directory, **{"data.train": output_directory / "train.npy", "train.passes": passes})
    return {}


def train_short(run_directory: Path) -> dict[str, float]:
    keys = {"data.train": run_directory.parent / "train.jsonl", "train.tokens": SHORT_TOKENS.value}
    return {"seconds": train_sae_jax(run_directory, **keys, **{"train.passes": 2, "train.batch": 1024})}


def evaluate_run(run_directory: Path, name: str, keys: dict[str, Any]) -> dict[str, Any]:
    saes = run_directory / "sparsify" if run_directory.name in SPARSIFY else run_directory
    if not (
        (output_directory := run_directory.parent / f"{run_directory.name} {name}") / "results.json"
    ).exists():
        run_command("evaluate", {"saes": saes, **keys}, output_directory)
    return json.loads((output_directory / "results.json").read_text())["saes"][0]


def main(_: list[str]) -> None:
    output_directory, rows = Path(OUT.value).absolute(), {}
    if not (output_directory / "held_out.jsonl").exists():
        split_corpus(output_directory)
    keys = {
        "model.name": MODEL.value,
        "data.held_out": output_directory / "held_out.jsonl",
        "data.context": CONTEXT,
    }
    harvest = {
        "data.train": output_directory / "train.jsonl",
        "sae.layers": LAYER.value,
        "train.tokens": CONTEXT,
    }
    run_command("harvest", {**keys, **harvest, "eval.tokens": HELD_OUT.value}, output_directory / "harvest")
    stored_keys = {
        "data.held_out": output_directory / f"harvest/activations/layer_{LAYER.value}_held_out.npy"
    }

    sae_jax_trainers = {
        "ours": train_on_cached_activations,
        **({"ours_short": train_short} if SHORT_TOKENS.value else {}),
    }
    for name, train in (dict.fromkeys(SPARSIFY, train_sparsify) | sae_jax_trainers).items():
        if not (record := output_directory / f"{name}.json").exists():
            record.write_text(json.dumps(train(output_directory / name)))
        metrics = evaluate_run(output_directory / name, "fvu", stored_keys)
        rows[name] = {
            "FVU": metrics["fvu"],
            "dead share": metrics["dead_share"],
            **json.loads(record.read_text()),
        }
    for name in (min(SPARSIFY, key=lambda name: rows[name]["FVU"]), *sae_jax_trainers):
        rows[name]["ΔCE"] = evaluate_run(
            output_directory / name, "loss", {**keys, "eval.tokens": SPLICED.value}
        )["delta_ce"]
    print(tabulate([{"run": name, **row} for name, row in rows.items()], "keys", "github", floatfmt=".4g"))


if __name__ == "__main__":
    app.run(main)
