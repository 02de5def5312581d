"""Data that saved SAEs were not trained on: their run's held-out rows, or the user's less any copies."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence

from etils import epath

from sae_jax.config.schema import DataConfig
from sae_jax.data.corpora import parse_corpora
from sae_jax.data.packing import read_passage_ids
from sae_jax.data.passages import Passage
from sae_jax.data.sampling import CorpusSample
from sae_jax.data.split import Split, count_tokens
from sae_jax.errors import UserError
from sae_jax.loading.inputs import Inputs, load_split
from sae_jax.loading.saved import SaeCollection
from sae_jax.models.source import ModelSource, TokenisedText
from sae_jax.probing.provenance import check_unseen_harvest


def split_unseen(
    saved: SaeCollection, inputs: Inputs, directory: epath.Path, max_token_count: int | None, context: int
) -> Split:
    """Store the rows of `inputs.held_out` that the SAEs were not trained on in `directory`."""
    hashes = saved.load_training_hashes(inputs.source)
    for corpus in inputs.held_out:
        if corpus.holds_activations:
            check_unseen_harvest(corpus.paths[0], hashes)
    return load_split(inputs.split_data(directory, 0, max_token_count, context, hashes), directory)


def get_run_split(saved: SaeCollection, max_token_count: int | None, context: int) -> Split:
    """Return what the SAEs' own run held out."""
    spans, available_count = saved.held_out, count_tokens(saved.held_out)
    count = max_token_count or available_count
    if count > available_count or (context != spans[0].context and not spans[0].holds_activations):
        raise UserError(
            f"the run held out {available_count:,} tokens in rows of {spans[0].context}: "
            "for another data.context or more eval.tokens, set --config.data.held_out"
        )
    return Split(
        (),
        tuple(
            dataclasses.replace(span, token_count=-(-span.token_count * count // available_count))
            for span in spans
        ),
    )


def has_held_out_text(saved: SaeCollection) -> bool:
    return bool(saved.held_out) and not saved.held_out[0].holds_activations


def load_held_out_texts(
    saved: SaeCollection, source: ModelSource, data: DataConfig, max_token_count: int
) -> list[TokenisedText]:
    """Return up to `max_token_count` tokens of `data.held_out`, or else of the run's own rows."""
    corpus_texts: list[Iterator[TokenisedText]]
    if data.held_out:
        corpora = parse_corpora("data.held_out", data.held_out)
        if not all(corpus.holds_documents for corpus in corpora):
            raise UserError("data.held_out must be text files or Hub data sets for this command")
        hashes = saved.load_training_hashes(source)
        corpus_texts = [
            _tokenise_unseen(source, hashes.flag_copies(CorpusSample(corpus, data), data.drop_near_copies))
            for corpus in corpora
        ]
    else:
        corpus_texts = [map(source.attach_text, read_passage_ids(span)) for span in saved.held_out]
    if not (texts := list(_interleave(corpus_texts, max_token_count))):
        raise UserError("data.held_out has no text that the SAE was not trained on")
    return texts


def _tokenise_unseen(
    source: ModelSource, passages: Iterable[tuple[Passage, bool]]
) -> Iterator[TokenisedText]:
    return (source.tokenise_with_ends([passage.text])[0] for passage, is_copy in passages if not is_copy)


def _interleave(
    corpus_texts: Sequence[Iterator[TokenisedText]], max_token_count: int
) -> Iterator[TokenisedText]:
    """Always draw from the corpus that has given the fewest tokens, and truncate the last text."""
    unfinished, counts = dict(enumerate(corpus_texts)), [0] * len(corpus_texts)
    while unfinished and sum(counts) < max_token_count:
        index = min(unfinished, key=counts.__getitem__)
        if (text := next(unfinished[index], None)) is None:
            del unfinished[index]
        elif text.ids:
            yield (text := text.truncate(max_token_count - sum(counts)))
            counts[index] += len(text.ids)
