"""The cross-lingual statistics on a model that sae-jax cannot run itself, read with PyTorch.

python experiments/multilingual_encoder.py --text=en.jsonl,ja.jsonl --pairs=en_ja.tsv --out=runs/xlmr
"""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import scipy.sparse
import torch
from absl import app, flags
from transformers import AutoModel, AutoTokenizer

import sae_jax
from sae_jax.commands import train
from sae_jax.config.loading import build_config
from sae_jax.config.schema import DataConfig, TrainConfig
from sae_jax.config.studies import SharingConfig
from sae_jax.data.corpora import parse_corpora
from sae_jax.data.documents import read_documents
from sae_jax.data.prompts import read_pairs
from sae_jax.features.sharing import PairedSums
from sae_jax.runtime import files
from sae_jax.sae.sae import Sae

MODEL = flags.DEFINE_string("model", "FacebookAI/xlm-roberta-base", "A BERT-like encoder.")
LAYERS = flags.DEFINE_list("layers", ["1", "5", "9"], "Blocks, counted from 0.")
TEXT = flags.DEFINE_string("text", None, "A corpus for each language.", required=True)
PAIRS = flags.DEFINE_string("pairs", None, "Translations.", required=True)
OUT = flags.DEFINE_string("out", None, "A local directory.", required=True)
TOKENS = flags.DEFINE_integer("tokens", 80_000, "To train each SAE on.")
COUNT = flags.DEFINE_integer("count", 5000, "Pairs.")
WIDTH = flags.DEFINE_integer("width", 3072, "Latents.")
BATCH, CONTEXT = 50, 64


class Encoder:
    def __init__(self, layers: Sequence[int]) -> None:
        self.layers, self.tokenizer = layers, AutoTokenizer.from_pretrained(MODEL.value)
        self._model = AutoModel.from_pretrained(MODEL.value, num_hidden_layers=max(layers) + 1)

    @torch.inference_mode()
    def read(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """Activations [layers, texts, tokens, width], and which tokens are text."""
        options = {
            "padding": True,
            "truncation": True,
            "max_length": CONTEXT,
            "return_special_tokens_mask": True,
        }
        inputs = self.tokenizer(list(texts), return_tensors="pt", **options)
        is_text = inputs.pop("special_tokens_mask").numpy() == 0
        hidden = self._model(**inputs, output_hidden_states=True).hidden_states
        return np.stack([hidden[layer + 1] for layer in self.layers]), is_text


def harvest_activations(encoder: Encoder) -> Iterator[np.ndarray]:
    """The start of each document, from each corpus in turn."""
    corpora = [read_documents(corpus, DataConfig()) for corpus in parse_corpora("--text", TEXT.value)]
    texts, token_count = itertools.chain.from_iterable(zip(*corpora, strict=False)), 0
    while token_count < TOKENS.value and (batch := [text[:1000] for text in itertools.islice(texts, BATCH)]):
        values, is_text = encoder.read(batch)
        token_count += is_text.sum()
        yield values[:, is_text]


def max_pool_codes(sae: Sae, values: np.ndarray, is_text: np.ndarray) -> scipy.sparse.csr_array:
    # Padded to a multiple of 256 tokens, so that few shapes are compiled.
    tokens = values[is_text]
    activations, features = map(np.asarray, sae.encode(np.pad(tokens, ((0, -len(tokens) % 256), (0, 0)))))
    maxima = np.zeros((len(values), sae.latent_count), np.float32)
    np.maximum.at(
        maxima, (np.nonzero(is_text)[0][:, None], features[: len(tokens)]), activations[: len(tokens)]
    )
    return scipy.sparse.csr_array(maxima)


def main(_: list[str]) -> None:
    encoder, output_directory, saes, fits = (
        Encoder([int(layer) for layer in LAYERS.value]),
        Path(OUT.value),
        [],
        [],
    )
    output_directory.mkdir(parents=True)
    for layer, values in zip(
        encoder.layers, np.concatenate(list(harvest_activations(encoder)), axis=1), strict=True
    ):
        np.save(output_directory / f"layer_{layer}.npy", values)
        keys = {
            "data.train": output_directory / f"layer_{layer}.npy",
            "sae.width": WIDTH.value,
            "sae.layers": layer,
        }
        fits += train.run(build_config(TrainConfig, keys), output_directory / f"layer_{layer}")["saes"]
        saes.append(sae_jax.load_sae(output_directory / f"layer_{layer}"))

    sides = list(read_pairs(PAIRS.value, "utf-8-sig", COUNT.value).sentences.values())
    lengths = np.sum([[len(ids) for ids in encoder.tokenizer(side)["input_ids"]] for side in sides], axis=0)
    # By length, which saves padding, and else at random, since neighbouring rows are often near copies.
    order = np.lexsort((np.random.default_rng(0).random(len(lengths)), lengths))
    sums = [PairedSums(sae.latent_count, lengths[order], SharingConfig()) for sae in saes]
    for rows in np.array_split(order, len(order) // BATCH):
        side_activations = [encoder.read([side[row] for row in rows]) for side in sides]
        for site_index, (sae, sae_sums) in enumerate(zip(saes, sums, strict=True)):
            sae_sums.add(
                *(max_pool_codes(sae, values[site_index], is_text) for values, is_text in side_activations)
            )

    layers = [
        {"layer": fit["layer"], "fvu": fit["fvu"], **sae_sums.summarise()}
        for fit, sae_sums in zip(fits, sums, strict=True)
    ]
    files.write_json(files.resolve_path(output_directory / "results.json"), {"layers": layers})
    for row in layers:
        print({key: value for key, value in row.items() if key not in ("curve", "null_reasons")})


if __name__ == "__main__":
    app.run(main)
