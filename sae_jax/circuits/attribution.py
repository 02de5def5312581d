"""Finds the features that make a prediction: all are estimated, and the strongest are really ablated."""

import collections
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import scipy.sparse
from jaxtyping import Float

from sae_jax import stats
from sae_jax.circuits import curves
from sae_jax.circuits.curves import UNIT_COUNTS, Unit
from sae_jax.circuits.estimates import estimate_removals, list_baseline_layers
from sae_jax.circuits.layout import MEASURING_GROUP, RANKING_GROUP, Layout, PromptLayout, TableLayout
from sae_jax.control.additions import Additions, Term, TermBuilder
from sae_jax.control.sweep import Sweep
from sae_jax.data.answers import Prompt
from sae_jax.errors import UserError
from sae_jax.features.descriptions import list_main_tokens
from sae_jax.models.hooks import Component, Site
from sae_jax.probing.lens import FeatureId, Lens
from sae_jax.probing.prompt_table import PromptTable, TokenisedPrompt, tokenise_prompts
from sae_jax.runtime.execution import get_execution_config

MAX_PROMPT_COUNT = 10_000
ESTIMATE_FACTOR, SIZE_FACTOR = 4, 2
"""Features ablated for each one listed: the strongest by estimate, and the largest. A large edit leaves the
linear range, so its estimate can be near 0 where its effect is the strongest."""
CHUNKS_PER_SWEEP = 4


def attribute_prompts(
    lens: Lens, prompts: Sequence[Prompt], top: int = 20, chat: bool = False, seed: int = 0
) -> tuple[dict[str, Any], list[FeatureId]]:
    """Return the content of results.json, and the id of each entry of its `features`."""
    tokenised = tokenise_prompts(lens.model.source, prompts, chat)
    if is_top_token := not prompts[0].answer:
        tokenised = _answer_with_top_tokens(lens, tokenised)
    layout = PromptLayout(tokenised[0]) if len(prompts) == 1 else TableLayout(tokenised, seed)
    attribution = _Attribution(lens, tokenised, layout)
    attribution.estimate()
    features, feature_ids = attribution.measure(top)
    answer, foil = (lens.model.source.tokenizer.decode(ids) or None for ids in tokenised[0][2:])
    return {
        "prompt": prompts[0].text,
        "answer": answer,
        "foil": foil,
        "is_top_token": is_top_token,
        "prompt_count": len(prompts),
        "features": features,
        **attribution.summarise(),
    }, feature_ids


class _Attribution:
    """Takes the prompts in parts, so that memory does not grow with their number."""

    def __init__(self, lens: Lens, prompts: Sequence[TokenisedPrompt], layout: Layout) -> None:
        self._lens, self._prompts, self._layout = lens, prompts, layout
        self._parts = _partition_prompts(prompts)
        self._get_sweep = functools.lru_cache(maxsize=1)(functools.partial(_make_sweep, lens, prompts))
        self._readouts = np.zeros(len(prompts))
        self._features = [scipy.sparse.csr_array((layout.group_count, sae.latent_count)) for sae in lens.saes]
        self._sizes = list(self._features)
        self._errors = np.zeros((len(lens.saes), layout.group_count))
        self._baselines: dict[str, Any] = collections.defaultdict(float)
        self._token_map = np.zeros((len(lens.saes), layout.column_count))
        self._column_tokens: list[dict[str, float]] = [
            collections.defaultdict(float) for _ in self._token_map.T
        ]
        self._magnitudes = np.zeros((2, len(lens.saes)))
        self._error_changes = np.zeros((len(lens.saes), len(prompts)))
        self._curve_changes = np.zeros((len(curves.KINDS), len(UNIT_COUNTS), len(prompts)))
        self._ablated_count = 0

    def estimate(self) -> None:
        for part, sweep, groups in self._iterate_sweeps():
            estimates = estimate_removals(sweep, groups, self._layout.group_count)
            by_group = _make_indicator(groups, self._layout.group_count)
            columns = self._layout.get_columns(sweep.table)
            by_column = _make_indicator(columns, self._layout.column_count)
            token_sums = np.array([scores.sum(1) for scores in estimates.features])
            for sae, (scores, sizes) in enumerate(
                zip(estimates.features, estimates.feature_sizes, strict=True)
            ):
                self._features[sae] = self._features[sae] + by_group @ scores
                self._sizes[sae] = self._sizes[sae] + by_group @ sizes
            for name, sums in estimates.baselines.items():
                self._baselines[name] += sums
            self._errors += estimates.errors @ by_group.T
            self._token_map += token_sums @ by_column.T
            for token in np.flatnonzero(columns >= 0).tolist():
                self._column_tokens[columns[token]][sweep.token_texts[token]] += abs(
                    token_sums[:, token]
                ).sum()
            self._magnitudes += np.abs([token_sums, estimates.errors]).sum(2)
            self._readouts[part] = sweep.predictions.readouts

    def measure(self, top: int) -> tuple[list[dict[str, Any]], list[FeatureId]]:
        """Ablate the candidates, the errors and the curves' units. Return the `top` features."""
        is_table, sae_indices = isinstance(self._layout, TableLayout), range(len(self._lens.saes))
        scores, sizes = (
            [scipy.sparse.csr_array(item.sum(0)[None]) if is_table else item for item in by_sae]
            for by_sae in (self._features, self._sizes)
        )
        strongest = _rank_units([-abs(item) for item in scores], ESTIMATE_FACTOR * top)
        candidates = list(
            dict.fromkeys(strongest + _rank_units([-item for item in sizes], SIZE_FACTOR * top))
        )
        changes = np.zeros((len(candidates), len(self._prompts)))
        activations: list[dict[str, float]] = [collections.defaultdict(float) for _ in candidates]
        firing_counts, curve_units = np.zeros(len(candidates), int), self._rank_curve_units()
        for part, sweep, groups in self._iterate_sweeps():
            builder, edits = TermBuilder(sweep), list[list[Term]]()
            for index, (sae, group, latent) in enumerate(candidates):
                term = builder.ablate_feature(FeatureId(sae, latent))
                edits.append([term := term if is_table else term.select_tokens(groups[term.tokens] == group)])
                firing_counts[index] += len(set(sweep.encoded.text_indices[term.tokens]))
                for token, amount in zip(term.tokens.tolist(), term.amounts.tolist(), strict=True):
                    activations[index][sweep.token_texts[token]] -= amount
            edits += [[builder.add_everywhere(sae, None, -1)] for sae in sae_indices]
            changes[:, part], self._error_changes[:, part] = np.split(
                sweep.measure_readouts(Additions(sweep, edits)), [len(candidates)]
            )
            self._curve_changes[..., part] = curves.measure_curves(sweep, curve_units, groups)
        self._ablated_count, entries, feature_ids = len(candidates), [], []
        for index in np.argsort(-np.abs(changes.mean(1)), kind="stable")[:top].tolist():
            sae, group, latent = candidates[index]
            details = {"position": group}
            if is_table:
                interval = stats.estimate_mean(
                    functools.partial(np.inner, changes[index]), len(self._prompts)
                )
                details = {"interval": interval["interval"], "firing_prompts": int(firing_counts[index])}
            feature_ids.append(FeatureId(sae, latent))
            entries.append(
                {
                    **self._lens.identify_feature(feature_ids[-1]),
                    **details,
                    "attribution_score": float(scores[sae][group, latent]) / len(self._prompts),
                    "ablation_effect": float(changes[index].mean()),
                    "tokens": list_main_tokens(activations[index]),
                }
            )
        return entries, feature_ids

    def summarise(self) -> dict[str, Any]:
        lens, layout, prompt_count = self._lens, self._layout, len(self._prompts)
        saes = [lens.identify_sae(index) for index in range(len(lens.saes))]
        totals = [
            {
                **sae,
                "features_score": float(self._features[index].sum()) / prompt_count,
                "attribution_score": float(self._errors[index].sum()) / prompt_count,
                "ablation_effect": float(self._error_changes[index].mean()),
                "unexplained_fraction": _compute_error_fraction(*self._magnitudes[:, index]),
            }
            for index, sae in enumerate(saes)
        ]
        by_position = [
            {**sae, "position": position, "attribution_score": score}
            for sae, scores in zip(saes, self._errors.tolist(), strict=True)
            for position, score in enumerate(scores)
        ]
        lost = -self._curve_changes[..., layout.is_measured].mean(-1)
        return {
            "readout": float(self._readouts.mean()),
            "error_attributions": totals if isinstance(layout, TableLayout) else by_position,
            "error_totals": totals,
            "unexplained_fraction": _compute_error_fraction(*self._magnitudes.sum(1)),
            "baseline_curves": {
                "counts": list(UNIT_COUNTS),
                **dict(zip(curves.KINDS, lost.tolist(), strict=True)),
            },
            "curve_prompt_count": int(layout.is_measured.sum()),
            "tokens": [list_main_tokens(weights)[0] for weights in self._column_tokens],
            "tokens_differ": [len(weights) > 1 for weights in self._column_tokens],
            "token_attributions": (self._token_map / prompt_count).tolist(),
            "ablated_count": self._ablated_count,
        }

    def _iterate_sweeps(self) -> Iterator[tuple[range, Sweep, np.ndarray]]:
        for part in self._parts:
            sweep = self._get_sweep(part)
            yield part, sweep, self._layout.get_groups(sweep.table, part)

    def _rank_curve_units(self) -> dict[str, list[Unit]]:
        """Rank each kind alike, by estimated support for the answer."""
        units, layers = {}, list_baseline_layers(self._lens)
        for name, scores in {curves.FEATURES: self._features, **self._baselines}.items():
            is_split = not self._layout.is_measured.all()
            ranked = _rank_units(
                [item[[RANKING_GROUP]] if is_split else item for item in scores], UNIT_COUNTS[-1]
            )
            units[name] = [
                Unit(
                    source if name == curves.FEATURES else layers[source],
                    MEASURING_GROUP if is_split else group,
                    index,
                )
                for source, group, index in ranked
            ]
        return units


def _partition_prompts(prompts: Sequence[TokenisedPrompt]) -> list[range]:
    token_counts = np.cumsum(
        [2 * len(prompt.ids) + len(prompt.answer) + len(prompt.foil) for prompt in prompts]
    )
    part_indices = token_counts // (2 * CHUNKS_PER_SWEEP * get_execution_config().chunk_token_count)
    bounds = [0, *(np.flatnonzero(np.diff(part_indices)) + 1).tolist(), len(prompts)]
    return list(itertools.starmap(range, itertools.pairwise(bounds)))


def _make_sweep(lens: Lens, prompts: Sequence[TokenisedPrompt], part: range) -> Sweep:
    table = PromptTable.from_prompts(prompts[part.start : part.stop])
    # Small chunks let one prompt's edits at late layers skip the early ones.
    chunk_token_count = get_execution_config().chunk_token_count // 4 if len(prompts) == 1 else None
    return Sweep(lens, table, [Site(min(lens.layers), Component.NEURONS)], chunk_token_count)


def _answer_with_top_tokens(lens: Lens, prompts: Sequence[TokenisedPrompt]) -> list[TokenisedPrompt]:
    top_ids, last_lens = [], lens.select_sae(int(np.argmax(lens.layers)))
    for part in _partition_prompts(prompts):
        last_tokens = np.cumsum([len(prompts[index].ids) for index in part]) - 1
        top_ids += _make_sweep(last_lens, prompts, part).predictions.predict_top_ids(last_tokens).tolist()
    return [prompt._replace(answer=[token]) for prompt, token in zip(prompts, top_ids, strict=True)]


def _make_indicator(groups: np.ndarray, group_count: int) -> scipy.sparse.csr_array:
    tokens = np.flatnonzero(groups >= 0)
    return scipy.sparse.csr_array(
        (np.ones(len(tokens)), (groups[tokens], tokens)), (group_count, len(groups))
    )


def _rank_units(scores: Sequence[Any], count: int) -> list[Unit]:
    """Return the `count` most negative entries of `scores`, each a [groups, units] matrix."""
    ranked = []
    for source, matrix in enumerate(scores):
        entries = scipy.sparse.coo_array(matrix)
        keys: Float[np.ndarray, " entries"] = entries.data
        best = np.argpartition(keys, count)[:count] if len(keys) > count else np.arange(len(keys))
        ranked += [
            (keys[index], Unit(source, int(entries.row[index]), int(entries.col[index]))) for index in best
        ]
    return [unit for key, unit in sorted(ranked)[:count] if key < 0]


def _compute_error_fraction(feature_magnitude: float, error_magnitude: float) -> float | None:
    total = feature_magnitude + error_magnitude
    return float(error_magnitude / total) if total else None


def collect_prompts(prompts: Iterator[Prompt]) -> list[Prompt]:
    """Read at most one row past `MAX_PROMPT_COUNT` before refusing."""
    collected = list(itertools.islice(prompts, MAX_PROMPT_COUNT + 1))
    if not 0 < len(collected) <= MAX_PROMPT_COUNT:
        raise UserError(f"prompts must have from 1 to {MAX_PROMPT_COUNT:,} rows")
    return collected
