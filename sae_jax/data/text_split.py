"""Splits text and tokenises it. No document, and no near copy of one, lies on both sides."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from sae_jax.data.budget import allocate_tokens
from sae_jax.data.corpora import SAMPLED, Corpus
from sae_jax.data.hashes import BATCH_LENGTH, DataHashes
from sae_jax.data.packing import TokenFile, Tokeniser
from sae_jax.data.passages import Passage
from sae_jax.data.rows import Span
from sae_jax.data.split import Split, SplitRequest, make_all_copies_error, select_held_out
from sae_jax.runtime import files


class TextSplit(NamedTuple):
    split: Split
    training_hashes: DataHashes
    token_files: list[TokenFile]


def split_text(
    request: SplitRequest,
    get_passages: Callable[[Corpus], Iterable[Passage]],
    tokeniser: Tokeniser,
    spare_fraction: float = 0,
) -> TextSplit:
    """Tokenise into a scratch directory, with `spare_fraction` more training tokens where there are more.

    What `get_passages` returns must replay from the start at each iteration.
    """
    directory, copy_count = files.create_scratch_directory(), 0

    def drop_copies(
        passages: Iterable[Passage], hashes: DataHashes, corpus: Corpus, count_exact: bool = True
    ) -> Iterator[Passage]:
        nonlocal copy_count
        # Text that the model samples is too costly to read ahead.
        batch_length = 1 if corpus.address == SAMPLED else BATCH_LENGTH
        for passage, is_copy in hashes.flag_copies(passages, request.drop_near_copies, batch_length):
            if not is_copy:
                yield passage
            elif count_exact or not hashes.has_documents([passage.document_hash])[0]:
                copy_count += 1

    def create_file(name: str, corpus: Corpus, passages: Iterable[Passage]) -> TokenFile:
        return TokenFile(corpus.name, directory / f"{name}.bin", passages, tokeniser, request.context)

    held_out_corpora, held_out_files = request.held_out or request.train, []
    for index, corpus in enumerate(held_out_corpora):
        if request.held_out:
            passages = drop_copies(get_passages(corpus), request.training_hashes, corpus)
        else:
            passages = select_held_out(get_passages(corpus), exhaustive=request.eval_token_count is not None)
        held_out_files.append(create_file(f"held_out_{index}", corpus, passages))
    held_out_counts = allocate_tokens(
        request.eval_token_count, "eval.tokens", held_out_corpora, _get_supplies(held_out_files)
    )

    held_out_hashes, train_files = DataHashes.from_passages(_chain_passages(held_out_files)), []
    for index, corpus in enumerate(request.train):
        # Without data.held_out, the held-out documents recur here and do not count as overlap.
        passages = drop_copies(
            get_passages(corpus), held_out_hashes, corpus, count_exact=bool(request.held_out)
        )
        train_files.append(create_file(f"train_{index}", corpus, passages))
    counts = allocate_tokens(
        request.train_token_count, "train.tokens", request.train, _get_supplies(train_files)
    )
    for index, file in enumerate(train_files):
        counts[index] += file.append_tokens(int(spare_fraction * counts[index]))

    # A long training document can hold a held-out one, and yet be mostly other text.
    repeated_hashes = held_out_hashes.find_windows_in(_chain_passages(train_files))
    for index, (corpus, file) in enumerate(zip(held_out_corpora, held_out_files, strict=True)):
        unseen = list(drop_copies(file.passages, repeated_hashes, corpus))
        if len(unseen) < len(file.passages):
            if not unseen:
                raise make_all_copies_error(corpus)
            held_out_files[index] = create_file(f"held_out_{index}", corpus, unseen)
            held_out_counts[index] = held_out_files[index].append_tokens(held_out_counts[index])
    split = Split(_get_spans(train_files, counts), _get_spans(held_out_files, held_out_counts), copy_count)
    return TextSplit(
        split, DataHashes.from_passages(_chain_passages(train_files)), train_files + held_out_files
    )


def _get_supplies(token_files: Iterable[TokenFile]) -> list[Callable[[int], int]]:
    return [file.append_tokens for file in token_files]


def _get_spans(token_files: Sequence[TokenFile], token_counts: Sequence[int]) -> tuple[Span, ...]:
    pairs = zip(token_files, token_counts, strict=True)
    return tuple(dataclasses.replace(file.span, token_count=count) for file, count in pairs if count)


def _chain_passages(token_files: Iterable[TokenFile]) -> Iterator[Passage]:
    return itertools.chain.from_iterable(file.passages for file in token_files)
