"""Text that a model writes itself, for runs that download no data."""

import itertools
from collections.abc import Iterator

import jax
import jax.numpy as jnp

from sae_jax.models.generation import generate
from sae_jax.models.language_model import LanguageModel

BATCH_SIZE, MAX_DOCUMENT_LENGTH = 64, 128


def sample_documents(language_model: LanguageModel, seed: int) -> Iterator[str]:
    """Yield documents indefinitely, each sampled from BOS at temperature 1."""
    source, length = (
        language_model.source,
        min(MAX_DOCUMENT_LENGTH, language_model.decoder.architecture.max_context),
    )
    prompts, is_valid = jnp.full((BATCH_SIZE, 1), source.bos), jnp.ones((BATCH_SIZE, 1), bool)
    for batch_index in itertools.count():
        keys = jax.random.split(jax.random.fold_in(jax.random.key(seed), batch_index), BATCH_SIZE)
        for row in generate(language_model.decoder, prompts, is_valid, keys, length).tolist():
            for is_end, tokens in itertools.groupby(row, source.end_tokens.__contains__):
                if not is_end and (
                    text := source.tokenizer.decode(list(tokens), skip_special_tokens=True).strip()
                ):
                    yield text
