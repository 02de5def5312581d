"""sparsify's own Trainer on rows that sae-jax tokenised, so that both see the same tokens.

The first run keeps the activations. Later ones replay them in place of the model, to try other settings.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from sparsify import SaeConfig, TrainConfig, Trainer
from sparsify.utils import get_layer_list
from token_rows import load_shuffled_rows
from transformers import AutoModel

WARM_UP = 0.02
"""Of the run. sparsify's default, 1,000 steps, would fill a run this short."""


class Replay(torch.nn.Module):
    def __init__(self, activations: np.ndarray) -> None:
        super().__init__()
        self._activations, self._row = activations, 0

    def forward(self, stream: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        # The Trainer first sends a short row through, to learn the width.
        if stream.shape[1:] != self._activations.shape[1:]:
            return stream
        self._row += len(stream)
        return torch.tensor(self._activations[self._row - len(stream) : self._row]).to(stream)


class Stopwatch:
    def __init__(self) -> None:
        self.seconds = 0.0

    def start(self, *_: Any) -> None:
        self.seconds -= time.perf_counter()

    def stop(self, *_: Any) -> None:
        self.seconds += time.perf_counter()


def train(
    model_name: str,
    layer: int,
    rows_path: str,
    context: int,
    latent_count: int,
    k: int,
    out: str,
    depth: int | None,
    **settings: Any,
) -> dict[str, float]:
    """Train, and return the seconds spent caching activations and running the blocks after `layer`.

    sparsify runs the whole model, unless `depth` truncates it.
    """
    rows = load_shuffled_rows(rows_path, context)
    depth_override = {"num_hidden_layers": depth} if depth else {}
    model = AutoModel.from_pretrained(model_name, dtype=torch.float32, **depth_override).eval()
    model.config.use_cache = False
    blocks, cache_path = get_layer_list(model)[1], Path(rows_path).with_name("activations.bin")
    cache_timer, later_blocks_timer = Stopwatch(), Stopwatch()

    def cache_activations(block: torch.nn.Module, inputs: Any, stream: torch.Tensor) -> None:
        cache_timer.start()
        if stream.shape[1] == context:
            with cache_path.open("ab") as file:
                stream.numpy().tofile(file)
        cache_timer.stop()

    if cache_path.exists():
        shape = (len(rows), context, model.config.hidden_size)
        for block_index in range(len(blocks)):
            blocks[block_index] = Replay(
                np.memmap(cache_path, np.float32, "r", shape=shape) if block_index == layer else np.empty(0)
            )
    else:
        blocks[layer].register_forward_hook(cache_activations)
        blocks[layer + 1].register_forward_pre_hook(later_blocks_timer.start)
        blocks[-1].register_forward_hook(later_blocks_timer.stop)
    batch_size = settings.pop("batch") // context
    config = TrainConfig(
        SaeConfig(num_latents=latent_count, k=k),
        batch_size=batch_size,
        layers=[layer],
        exclude_tokens=[int(rows[0, 0])],
        lr_warmup_steps=round(WARM_UP * len(rows) / batch_size),
        save_every=10**9,
        log_to_wandb=False,
        save_dir=out,
        run_name="sparsify",
        **settings,
    )
    Trainer(config, Dataset.from_dict({"input_ids": rows.astype(np.int64)}).with_format("torch"), model).fit()
    return {"keeping": cache_timer.seconds, "later_blocks": later_blocks_timer.seconds}


if __name__ == "__main__":
    arguments = json.loads(sys.argv[1])
    Path(arguments["out"], "seconds.json").write_text(json.dumps(train(**arguments)))
