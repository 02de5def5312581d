"""Splits data with one token per character, so that a test can decode both splits."""

import functools

import numpy as np
from etils import epath

from sae_jax.config.schema import DataConfig
from sae_jax.data.activation_split import split_activations
from sae_jax.data.corpora import parse_corpora
from sae_jax.data.packing import Tokeniser
from sae_jax.data.rows import concatenate_rows
from sae_jax.data.sampling import CorpusSample
from sae_jax.data.split import SplitRequest
from sae_jax.data.text_split import split_text
from sae_jax.loading.inputs import Inputs

CHARACTER_TOKENISER = Tokeniser(lambda texts: [[0, *map(ord, text)] for text in texts], bos=0)


def split(train, held_out=None, train_tokens=None, eval_tokens=None, context=16, **options):
    corpora_by_split = [
        parse_corpora("data", str(address)) if address else [] for address in (train, held_out)
    ]
    request = SplitRequest(*corpora_by_split, train_tokens, eval_tokens, context, **options)
    if corpora_by_split[0][0].holds_activations:
        return split_activations(request)[0]
    get_passages = functools.cache(lambda corpus: CorpusSample(corpus, DataConfig()))
    return split_text(request, get_passages, CHARACTER_TOKENISER).split


def decode_spans(spans):
    return "".join(
        chr(token) for row in concatenate_rows(spans) for token in row.content[1:][row.is_valid[1:]]
    )


def read_rows(spans):
    return np.concatenate([row.content[row.is_valid] for row in concatenate_rows(spans)])


def split_with_model(model, directory, train, held_out=None, train_tokens=None, eval_tokens=None):
    """Return the training and held-out tokens of one corpus, in rows of 64, as a command would store them."""
    data = DataConfig(train=str(train), held_out=held_out and str(held_out))
    stored_split = Inputs(str(model), data, 0).split_data(
        epath.Path(directory), train_tokens, eval_tokens, 64
    )
    return [
        np.fromfile(directory / span["path"], "<i4", span["tokens"])
        for split_name in ("train", "held_out")
        for span in stored_split[split_name]
    ]
