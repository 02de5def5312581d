"""Held-out evaluation of several SAEs from one clean pass of the model, overall and per corpus."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import grain
import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Float

from sae_jax.data.rows import RowBatch, Span, concatenate_rows, prefetch_batches, reorder_rows
from sae_jax.evaluation.losses import compute_spliced_losses, compute_summed_loss
from sae_jax.evaluation.metrics import MetricTotals, summarise_totals
from sae_jax.evaluation.step import Mask, MetricSums, Splice, run_clean_pass, run_sae_pass, run_spliced_pass
from sae_jax.models.hooks import Activation, Site
from sae_jax.probing.activations import Activations, Reader, get_chunk_row_count
from sae_jax.runtime.execution import get_execution_config
from sae_jax.sae.autoencoder import Autoencoder
from sae_jax.sae.kernels import get_default_kernels
from sae_jax.sae.sites import DictionarySites


class ShardedSae(NamedTuple):
    """An SAE on the mesh."""

    weights: Autoencoder
    sites: DictionarySites[Site]
    max_norms: tuple[float, ...]
    """The token mask's threshold at each of the distinct `sites`."""


def compute_metrics(
    reader: Reader,
    saes: Sequence[ShardedSae],
    spans: Sequence[Span],
    mesh: Mesh,
    report_progress: Callable[[int], object] = lambda token_count: None,
) -> list[dict[str, Any]]:
    """Return the metrics of each SAE. `reader` must record their sites and entry sites."""
    evaluator = _ChunkEvaluator(reader, saes, mesh)
    chunk_row_count = get_chunk_row_count(spans[0].context, max(len(span) for span in spans), mesh)
    totals_by_corpus: dict[str, list[MetricTotals]] = {}
    for span in spans:
        dataset = _sort_rows_by_inner_bos(span, reader)
        for chunk_index, rows in enumerate(prefetch_batches(dataset, chunk_row_count, mesh)):
            totals, start = evaluator.evaluate_chunk(rows), chunk_index * chunk_row_count
            if start:
                totals = [a + b for a, b in zip(totals_by_corpus[span.corpus], totals, strict=True)]
            totals_by_corpus[span.corpus] = totals
            report_progress(min(chunk_row_count * span.context, span.token_count - start * span.context))

    summarise = functools.partial(summarise_totals, has_model=reader.decoder is not None)
    return [
        {
            **summarise(functools.reduce(operator.add, totals)),
            "corpora": {
                corpus: summarise(corpus_totals)
                for corpus, corpus_totals in zip(totals_by_corpus, totals, strict=True)
            },
        }
        for totals in zip(*totals_by_corpus.values(), strict=True)
    ]


def _sort_rows_by_inner_bos(span: Span, reader: Reader) -> grain.MapDataset:
    """Sort rows with an inner BOS last, so that the other chunks share one zero-ablated pass."""
    rows = concatenate_rows([span])
    if reader.decoder is None:
        return rows
    has_inner_bos = [reader.bos in np.asarray(span[row].content)[1:] for row in range(len(span))]
    return reorder_rows(rows, np.argsort(has_inner_bos, kind="stable"))


class _ChunkEvaluator:
    def __init__(self, reader: Reader, saes: Sequence[ShardedSae], mesh: Mesh) -> None:
        self._reader, self._saes, self._mesh = reader, list(saes), mesh
        self._zero_ablated_cache: dict[tuple[Site, ...], Activation] = {}

    def evaluate_chunk(self, rows: RowBatch) -> list[MetricTotals]:
        activations, clean = run_clean_pass(self._reader, rows, self._mesh)
        decoder, all_sums, spliced, zero_ablated_losses = self._reader.decoder, [], [], {}
        for sae_index, (_, sites, max_norms) in enumerate(self._saes):
            sums, reconstruction, mask = self._reconstruct(sae_index, activations)
            all_sums.append(sums)
            if decoder is not None:
                splice = Splice.from_sites(self._reader, sites.targets)
                arguments = (self._reader, rows, activations, splice, reconstruction, mask)
                run_scaled_splice = functools.partial(run_spliced_pass, *arguments, mesh=self._mesh)
                spliced.append(run_scaled_splice(1.0))
                if (sites, max_norms) not in zero_ablated_losses:
                    final_hidden, has_identical_rows = self._run_zero_ablated(
                        run_scaled_splice, sites.targets, sums
                    )
                    zero_ablated_losses[sites, max_norms] = compute_summed_loss(
                        decoder, rows, activations.is_usable, final_hidden, has_identical_rows, self._mesh
                    )
        if decoder is None:
            return [_make_totals(sums, 0, np.zeros(4)) for sums in all_sums]
        losses = compute_spliced_losses(decoder, rows, activations.is_usable, clean, spliced, self._mesh)
        prediction_count, clean_loss, spliced_losses = jax.device_get(losses)
        return [
            _make_totals(
                sums,
                int(prediction_count),
                np.array([clean_loss, loss, zero_ablated_losses[sites, max_norms], kl], np.float64),
            )
            for sums, (_, sites, max_norms), (loss, kl) in zip(
                all_sums, self._saes, spliced_losses, strict=True
            )
        ]

    def _reconstruct(self, sae_index: int, activations: Activations) -> tuple[MetricSums, Activation, Mask]:
        """Run one SAE. If its codes overflow, double its capacity in `_saes` and retry."""
        sae = self._saes[sae_index]
        sums, reconstruction, mask = run_sae_pass(
            activations,
            tuple(map(self._reader.get_site_index, sae.sites.distinct)),
            sae.max_norms,
            sae.weights,
            sae.sites.indices,
            get_default_kernels(),
            get_execution_config().max_score_count,
            self._mesh,
        )
        sums = jax.device_get(sums)
        if not sums.overflow_count:
            return sums, reconstruction, mask
        self._saes[sae_index] = sae._replace(weights=sae.weights.double_capacity())
        return self._reconstruct(sae_index, activations)

    def _run_zero_ablated(
        self, run_scaled_splice: Callable[[float], Activation], targets: tuple[Site, ...], sums: MetricSums
    ) -> tuple[Activation, bool]:
        """Return the final residual stream under zero-ablation, and whether all its rows are identical.

        They are identical when the whole stream except the first BOS is zeroed.
        """
        if any(site != site.entry for site in targets) or sums.masked_count:
            return run_scaled_splice(0.0), False
        if targets not in self._zero_ablated_cache:
            self._zero_ablated_cache[targets] = run_scaled_splice(0.0)
        return self._zero_ablated_cache[targets], True


def _make_totals(sums: MetricSums, prediction_count: int, losses: Float[np.ndarray, " 4"]) -> MetricTotals:
    return MetricTotals(
        int(sums.token_count),
        int(sums.outlier_count),
        np.asarray(sums.mean, np.float64),
        float(sums.total_sum_of_squares),
        float(sums.squared_error),
        np.asarray(sums.firing_counts, np.int64),
        prediction_count,
        losses,
    )
