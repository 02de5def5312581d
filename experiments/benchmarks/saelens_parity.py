"""Measures a run's SAE in SAELens, on Hugging Face's activations, beside our figures for the same tokens.

python experiments/benchmarks/saelens_parity.py --run=runs/gpt2 --tokens=16384
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import torch
from absl import app, flags
from sae_lens import SAE
from tabulate import tabulate
from transformers import AutoModelForCausalLM

from sae_jax.commands import evaluate
from sae_jax.config.loading import build_config
from sae_jax.config.schema import EvaluateConfig


@torch.no_grad()
def evaluate_in_saelens(sae_directory: Path, rows: torch.Tensor, max_norm: float) -> dict[str, float]:
    sae = SAE.load_from_disk(sae_directory)
    model = AutoModelForCausalLM.from_pretrained(sae.cfg.metadata.model_name, dtype=torch.float32)
    blocks = model.transformer.h if model.config.model_type == "gpt2" else model.model.layers
    block, bos = blocks[int(sae.cfg.metadata.hook_name.split(".")[1])], rows[0, 0]
    inputs, errors, loss_increases = [], [], []

    def compute_losses(tokens: torch.Tensor) -> torch.Tensor:
        logits = model(tokens).logits[:, :-1]
        target_mask = (tokens[:, :-1] != bos) & (tokens[:, 1:] != bos)
        return torch.nn.functional.cross_entropy(
            logits[target_mask], tokens[:, 1:][target_mask], reduction="none"
        )

    for tokens in rows.split(8):

        def splice(_: object, __: object, x: torch.Tensor, tokens: torch.Tensor = tokens) -> torch.Tensor:
            mask, reconstruction = (tokens != bos) & (x.norm(dim=-1) <= max_norm), sae(x)
            inputs.append(x[mask].double())
            errors.append((x - reconstruction)[mask].double())
            return torch.where(mask[..., None], reconstruction, x)

        clean = compute_losses(tokens)
        with block.register_forward_hook(splice):
            loss_increases.append(compute_losses(tokens) - clean)
    x = torch.cat(inputs)
    fvu = torch.cat(errors).square().sum() / (x - x.mean(0)).square().sum()
    return {"fvu": fvu.item(), "delta_ce": torch.cat(loss_increases).mean().item(), "tokens": len(x)}


def compare(run: Path, token_count: int) -> dict[str, dict[str, float]]:
    """For the first SAE of a run on one corpus."""
    with tempfile.TemporaryDirectory() as output_directory:
        config = build_config(
            EvaluateConfig, {"saes": run, "eval.tokens": token_count, "model.dtype": "float32"}
        )
        sae_jax_metrics = evaluate.run(config, output_directory)["saes"][0]
    (span,) = json.loads((run / "config.json").read_text())["split"]["held_out"]
    rows = (
        torch.from_numpy(np.fromfile(run / span["path"], "<i4", token_count))
        .long()
        .reshape(-1, span["context"])
    )
    saelens_metrics = evaluate_in_saelens(Path(sae_jax_metrics["path"]), rows, sae_jax_metrics["max_norm"])
    return {"sae-jax": {key: sae_jax_metrics[key] for key in saelens_metrics}, "SAELens": saelens_metrics}


if __name__ == "__main__":
    RUN = flags.DEFINE_string("run", None, "The directory of a finished `sae-jax train`.", required=True)
    TOKENS = flags.DEFINE_integer("tokens", 16_384, "Held-out tokens: a multiple of the context.")

    def main(_: list[str]) -> None:
        metrics_by_library = compare(Path(RUN.value), TOKENS.value)
        print(
            tabulate(
                [{"": name, **metrics} for name, metrics in metrics_by_library.items()],
                "keys",
                floatfmt=".6f",
            )
        )

    app.run(main)
