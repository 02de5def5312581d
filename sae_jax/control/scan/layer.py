"""One layer of a scan: find its groups, match their controls, steer with each, and judge the responses."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from sae_jax.config.scan import GroupsConfig, ScanConfig
from sae_jax.control.judges.verdicts import CachedJudge
from sae_jax.control.matching import match_controls
from sae_jax.control.responses import JudgedResponses, Tokens, Writer
from sae_jax.features.alignment import Subspace, compute_concept_subspace, select_aligned_tokens
from sae_jax.features.descriptions import find_top_tokens
from sae_jax.features.directions import normalise_rows
from sae_jax.features.grouping import find_feature_groups
from sae_jax.models.hooks import Site
from sae_jax.probing.encoded import EncodedBatch
from sae_jax.probing.lens import Lens

DIFFERENCE_OF_MEANS = "difference_of_means"
REPORTED_TOKEN_COUNT = 8


class Cell(NamedTuple):
    record: dict[str, Any]
    directions: Float[np.ndarray, "members width"]


@dataclasses.dataclass(frozen=True)
class Scanner:
    writer: Writer
    judge: CachedJudge
    groups: GroupsConfig = GroupsConfig()
    settings: ScanConfig = ScanConfig()
    seed: int = 0

    @functools.cached_property
    def unsteered(self) -> JudgedResponses:
        return self.writer.judge_responses(self.writer.unsteered, self.judge)

    def scan_sae(
        self,
        lens: Lens,
        sae_keys: dict[str, int],
        encoded: EncodedBatch,
        positive: Bool[np.ndarray, " texts"],
        subspace: Subspace | None = None,
    ) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        """Return the record and generations of the lens's SAE, which `sae_keys` identifies in both.

        In each cell, member 0 is the group and the others are its controls.
        """
        mean_subspace = compute_concept_subspace(encoded, positive, self.groups.rank)
        aligned = select_aligned_tokens(
            encoded, positive, mean_subspace if subspace is None else subspace, self.groups.tokens
        )
        cells, untested_reasons = self._build_cells(lens, encoded, aligned)
        cells.append(Cell({"grouping": DIFFERENCE_OF_MEANS}, mean_subspace[:1]))
        # As one nested expression, NumPy's overloads take mypy minutes to resolve.
        activations = encoded.entry[encoded.mask[0]]
        token_norms = np.linalg.norm(activations, axis=1)
        norm = float(np.median(token_norms))
        records, generations = self._steer_cells(lens.sites[0], sae_keys, cells, norm)
        pieces = list(
            dict.fromkeys(encoded.pieces[encoded.display_tokens[token]].strip() for token in aligned)
        )
        record = {**sae_keys, "norm": norm, "tokens": pieces[:REPORTED_TOKEN_COUNT]}
        return {**record, "cells": records, "untested": untested_reasons}, generations

    def _build_cells(
        self, lens: Lens, encoded: EncodedBatch, aligned: Int[np.ndarray, " aligned"]
    ) -> tuple[list[Cell], dict[str, str]]:
        """Return a cell for each testable grouping, and the reason for each untestable one."""
        decoder = np.asarray(lens.saes[0].weights.decoder)
        groups = find_feature_groups(encoded, aligned, decoder, self.groups)
        steered = {name: groups[name][: self.groups.top] for name in self.settings.groupings}
        firing_rates = (encoded.codes[0] > 0).sum(0) / encoded.mask[0].sum()
        steered_features = [feature for group in steered.values() for feature in group]
        pool, cells = np.setdiff1d(np.flatnonzero(firing_rates), steered_features).tolist(), []
        untested_reasons: dict[str, str] = {}
        for name, features in steered.items():
            if not features:
                untested_reasons[name] = "no feature fires"
            elif len(pool) < len(features) * self.settings.controls:
                untested_reasons[name] = f"only {len(pool)} other features fire, too few for controls"
            else:
                members = [
                    features,
                    *self._match_control_groups(lens.layers[0], features, firing_rates, pool),
                ]
                record: dict[str, Any] = {"grouping": name, "group": groups[name], "members": members}
                record["feature_tokens"] = find_top_tokens([encoded], 0, features)
                cells.append(Cell(record, normalise_rows(normalise_rows(decoder[np.array(members)]).sum(1))))
        return cells, untested_reasons

    def _steer_cells(
        self, site: Site, sae_keys: dict[str, int], cells: Sequence[Cell], norm: float
    ) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
        """Return the record of each cell at each dose, and the generations."""
        dose_cell_pairs = [(dose, cell) for dose in self.settings.doses for cell in cells]
        vectors = [self.settings.sign * dose * norm * cell.directions for dose, cell in dose_cell_pairs]
        tokens = self.writer.steered(site, np.concatenate(vectors))
        judged, (mean_nll, fluent) = (
            self.writer.judge_responses(tokens, self.judge),
            self._measure_fluency(tokens),
        )
        records, generations = [], []
        for (dose, cell), end in zip(
            dose_cell_pairs, np.cumsum([len(cell_vectors) for cell_vectors in vectors]), strict=True
        ):
            rows = slice(end - len(cell.directions), end)
            cell_keys = {**sae_keys, "grouping": cell.record["grouping"], "dose": dose}
            measurements = {
                "changes": replace_nan_with_none(judged.scores[rows] - self.unsteered.scores),
                "fluent": fluent[rows].tolist(),
                "surprise": mean_nll[rows].mean(1).tolist(),
            }
            records.append({**cell_keys, **cell.record, **measurements})
            generations += format_generations(
                cell_keys, self.writer.prompts, JudgedResponses(judged.texts[rows], judged.scores[rows])
            )
        return records, generations

    def _match_control_groups(
        self, layer: int, features: list[int], firing_rates: Float[np.ndarray, " latents"], pool: list[int]
    ) -> list[list[int]]:
        """Return control groups. Equal feature sets get equal controls, so their responses are reused."""
        features = sorted(features)
        matched, _ = match_controls(
            np.log(np.maximum(firing_rates, 1e-12))[:, None], features, pool, self.settings.controls
        )
        # Permute each member's matches, or the first control group would get all the nearest ones.
        return np.random.default_rng([self.seed, layer, *features]).permuted(matched, axis=1).T.tolist()

    def _measure_fluency(
        self, tokens: Tokens
    ) -> tuple[Float[np.ndarray, "edits prompts"], Bool[np.ndarray, "edits prompts"]]:
        """Return each response's mean NLL, and whether it is fluent.

        A fluent response's NLL is at most `settings.disfluent` above the unsteered mean, and its
        distinct-token ratio is at least half that of the unsteered response to the same prompt.
        """
        all_tokens = np.concatenate([self.writer.unsteered, tokens])
        mean_nll, distinct_ratio = (
            self.writer.compute_mean_nll(all_tokens),
            self.writer.compute_distinct_ratio(all_tokens),
        )
        is_nll_within_limit = mean_nll[1:] <= mean_nll[0].mean() + self.settings.disfluent
        return mean_nll[1:], is_nll_within_limit & (distinct_ratio[1:] >= distinct_ratio[0] / 2)


def select_sae_keys(record: dict[str, Any]) -> dict[str, int]:
    """Return the keys of `record` that identify its SAE, as in `Lens.identify_sae`."""
    return {key: record[key] for key in ("layer", "sae") if key in record}


def format_sae_key(record: dict[str, Any]) -> str:
    """Return the SAE's part of file and test names: "3", or "3_sae1" if several SAEs read one layer."""
    return "_sae".join(map(str, select_sae_keys(record).values()))


def format_generations(
    cell_keys: dict[str, Any], prompts: Sequence[str], judged: JudgedResponses
) -> list[dict[str, Any]]:
    """Return one record per response. `control` 0 is the tested group."""
    return [
        {**cell_keys, "control": control, "prompt": prompt, "response": text, "score": score}
        for control, (texts, scores) in enumerate(
            zip(judged.texts, replace_nan_with_none(judged.scores), strict=True)
        )
        for prompt, text, score in zip(prompts, texts, scores, strict=True)
    ]


def replace_nan_with_none(values: Float[np.ndarray, "edits prompts"]) -> list[list[float | None]]:
    return np.where(np.isnan(values), None, values).tolist()  # type: ignore[call-overload]
