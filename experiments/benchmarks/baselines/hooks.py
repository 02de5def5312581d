"""A Hugging Face model with an SAE and hooks: batched, sorted by length, and stopped early."""

import contextlib
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

BATCH_TOKENS = 2048
type Keys = dict[str, Any]


def read_json(path: Path) -> Any:
    return json.loads(path.read_text())


def read_records(path: str | Path) -> list[Any]:
    return [json.loads(line) for line in Path(path).read_text().split("\n") if line]


class EarlyExit(Exception):
    """Ends a forward pass, and carries the activations out of it."""


class Model:
    def __init__(self, name: str, layer: int) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(False)
        self.model.to(torch.get_default_device())
        self.body, self.bos = self.model.base_model, self.tokenizer.bos_token_id
        self.blocks = self.body.h if self.model.config.model_type == "gpt2" else self.body.layers
        self.block = self.blocks[layer]

    def tokenise(self, texts: Sequence[str]) -> list[list[int]]:
        return self.tokenizer(list(texts), add_special_tokens=False, verbose=False)["input_ids"]

    def rows(self, texts: Sequence[str]) -> list[list[int]]:
        return [[self.bos, *ids] for ids in self.tokenise(texts)]

    def padded(self, rows: Sequence[Sequence[int]], side: str = "right") -> Tensor:
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], True, self.bos, side)

    def batches(self, rows: Sequence[Sequence[int]]) -> Iterator[tuple[list[int], Tensor]]:
        """Yield row indices and padded tokens. Padding adds at most 50% to a row."""
        order = sorted(range(len(rows)), key=lambda index: -len(rows[index]))
        while order:
            max_length = len(rows[order[0]])
            batch_indices = [
                row_index
                for row_index in order[: max(BATCH_TOKENS // max_length, 1)]
                if 1.5 * len(rows[row_index]) >= max_length
            ]
            yield batch_indices, self.padded([rows[index] for index in batch_indices])
            del order[: len(batch_indices)]

    def read(self, tokens: Tensor) -> Tensor:
        def raise_early_exit(block: Any, inputs: Any, x: Tensor) -> None:
            raise EarlyExit(x)

        try:
            with self.block.register_forward_hook(raise_early_exit):
                self.body(tokens, use_cache=False)
        except EarlyExit as early_exit:
            return early_exit.args[0]
        raise AssertionError("the block never ran")

    def editing(self, edit: Callable[[Tensor], Tensor]) -> contextlib.AbstractContextManager[Any]:
        return self.block.register_forward_hook(lambda block, inputs, x: edit(x))

    def predict(
        self, tokens: Tensor, where: Tensor, edit: Callable[[Tensor], Tensor] = lambda x: x
    ) -> Tensor:
        """Log-probabilities, at the chosen tokens alone."""
        with self.editing(edit):
            hidden = self.body(tokens, use_cache=False).last_hidden_state
        return self.model.lm_head(hidden[where]).log_softmax(1, torch.float32)

    def generate(
        self, rows: Sequence[Sequence[int]], length: int, change: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """Greedy, in one batch, with `change` added at every token after BOS."""
        tokens = self.padded(rows, "left")
        is_text = tokens != self.bos
        options = {"do_sample": False, "max_new_tokens": length, "eos_token_id": None, "pad_token_id": 0}
        real = is_text | is_text.roll(-1, 1)
        with self.editing(lambda x: x + change(x) * (is_text[..., None] if x.shape[1] > 1 else 1)):
            return self.model.generate(tokens, attention_mask=real.long(), **options)[:, -length:]

    def text(self, tokens: Sequence[int]) -> str:
        ends = (self.bos, self.tokenizer.eos_token_id, self.model.config.eos_token_id)
        return self.tokenizer.decode([*itertools.takewhile(lambda token: token not in ends, tokens)]).rstrip(
            "\ufffd"
        )


class ModelWithSae(Model):
    def __init__(self, keys: Keys) -> None:
        _, record = self._find_sae(keys)
        super().__init__(record["model"], record["layer"])
        self.select_sae(keys)

    @staticmethod
    def _find_sae(keys: Keys) -> tuple[Path, Any]:
        (sae_directory,) = Path(keys["saes"]).glob(f"saes/layer_{keys.get('layer', '*')}")
        return sae_directory, read_json(sae_directory / "sae_jax.json")["origin"]

    def select_sae(self, keys: Keys) -> None:
        sae_directory, record = self._find_sae(keys)
        self.block = self.blocks[record["layer"]]
        self.context, self._max_norm = record["context"], record["max_norm"]
        self._k = read_json(sae_directory / "cfg.json")["k"]
        self.sae = load_file(sae_directory / "sae_weights.safetensors", str(torch.get_default_device()))
        self.decoder = self.sae["W_dec"]

    def mask(self, tokens: Tensor, x: Tensor) -> Tensor:
        return (tokens != self.bos) & (x.norm(dim=-1) <= self._max_norm)

    def encode(self, x: Tensor) -> tuple[Tensor, Tensor]:
        scores = (x - self.sae["b_dec"]) @ self.sae["W_enc"] + self.sae["b_enc"]
        values, indices = scores.topk(self._k, sorted=False)
        return values.relu(), indices

    def codes(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        values, indices = self.encode(x := self.read(tokens))
        return values * self.mask(tokens, x)[..., None], indices

    def windows(self, documents: Sequence[Sequence[int]]) -> list[tuple[int, list[int]]]:
        """Return rows that fit the SAE's context, each with its document index."""
        span = self.context - 1
        return [
            (document_index, [self.bos, *ids[start : start + span]])
            for document_index, ids in enumerate(documents)
            for start in range(0, len(ids), span)
        ]

    def pool_codes(self, documents: Sequence[Sequence[int]]) -> Tensor:
        """Each latent's maximum over each document."""
        owners, rows = zip(*self.windows(documents), strict=True)
        maxima = torch.zeros(len(documents), len(self.decoder))
        for row_indices, tokens in self.batches(rows):
            values, indices = self.codes(tokens)
            cells = (
                torch.tensor([owners[row_index] for row_index in row_indices])[:, None, None]
                * len(self.decoder)
                + indices
            )
            maxima.view(-1).scatter_reduce_(0, cells.flatten(), values.flatten(), "amax")
        return maxima
