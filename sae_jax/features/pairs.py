"""Runs translation pairs through a lens."""

from collections.abc import Callable, Iterator, Sequence

from sae_jax.config.studies import SharingConfig
from sae_jax.data.prompts import Pairs
from sae_jax.features.sharing import PairedSums
from sae_jax.probing.encoded import EncodedBatch
from sae_jax.probing.lens import Lens
from sae_jax.runtime.progress import create_progress_bar

PAIRS_PER_BATCH = 512


def encode_pairs(lens: Lens, pairs: Pairs) -> Iterator[EncodedBatch]:
    """In each batch, text 2n is a sentence and text 2n + 1 its translation."""
    with create_progress_bar("reading pairs", len(pairs), "pair") as progress_bar:
        for batch in _iterate_batches(pairs):
            yield lens.encode(batch)
            progress_bar.update(len(batch) // 2)


def compute_paired_sums(
    lens: Lens,
    pairs: Pairs,
    config: SharingConfig,
    seed: int,
    on_batch: Callable[[EncodedBatch], None] = lambda batch: None,
) -> list[PairedSums]:
    """Return one `PairedSums` per SAE of `lens`. The callback `on_batch` receives every batch."""
    token_counts = [
        len(ids) for batch in _iterate_batches(pairs) for ids in lens.model.source.tokenise(batch)
    ]
    lengths = [first + second for first, second in zip(token_counts[::2], token_counts[1::2], strict=True)]
    sums = [PairedSums(sae.latent_count, lengths, config, seed) for sae in lens.saes]
    for batch in encode_pairs(lens, pairs):
        for sae_index, sae_sums in enumerate(sums):
            pooled = batch.pool_codes(sae_index, config.pooling)
            sae_sums.add(pooled[::2], pooled[1::2])
        on_batch(batch)
    return sums


def _iterate_batches(pairs: Pairs) -> Iterator[Sequence[str]]:
    """Yield strided batches: adjacent rows are often near copies, which would bias the shuffled control."""
    first, second = pairs.sentences.values()
    stride = -(-len(pairs) // PAIRS_PER_BATCH)
    for start in range(stride):
        yield [
            text for pair in zip(first[start::stride], second[start::stride], strict=True) for text in pair
        ]
