"""From a config to a plan. The command and `Lens.run_causal_test` share these steps."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from sae_jax.config.studies import CausalTestConfig
from sae_jax.control.causal_test.planning import count_rank_controls
from sae_jax.control.causal_test.vector import make_uncentred_lens, make_vector_lens
from sae_jax.control.plan import Plan, Prompts, Readout, make_plan
from sae_jax.control.prompt_split import split_prompts
from sae_jax.data.answers import Prompt, read_answered_prompts
from sae_jax.data.hashes import DataHashes
from sae_jax.data.prompts import Pairs, read_pairs, read_prompts
from sae_jax.data.reservoir import sample_items
from sae_jax.errors import UserError
from sae_jax.features.pairs import compute_paired_sums
from sae_jax.models.language_model import LanguageModel
from sae_jax.probing.lens import FeatureId, Lens

MAX_VECTOR_TEST_COUNT = 4
"""Ablation and steering, in two languages."""


class PromptSplit(NamedTuple):
    selection: Prompts
    tested: Prompts
    readout: Readout


def load_prompt_split(
    config: CausalTestConfig, ranked_hashes: DataHashes, picks_features: bool, is_judged: bool = False
) -> PromptSplit:
    count, answers = config.sharing.pairs + config.test.prompts, {}
    if config.pairs:
        texts = read_pairs(config.pairs, config.data.encoding, count).sentences
    else:
        path = str(config.prompts)
        rows = (
            map(Prompt, read_prompts(path, config.data))
            if is_judged
            else read_answered_prompts(path, config.data, config.add_space and not config.chat)
        )
        prompts = sample_items(rows, count, lambda prompt: prompt.text)
        texts = {"prompts": [prompt.text for prompt in prompts]}
        answers = {text: (answer, foil) for text, answer, foil in prompts if answer}
    if config.chat and not (answers or is_judged):
        raise UserError("chat=true needs a judge, or an answer column in the prompts")
    selection, tested = split_prompts(
        texts,
        ranked_hashes,
        config.test,
        config.seed,
        config.data.drop_near_copies,
        picks_features=picks_features,
        has_answers=bool(answers),
    )
    if is_judged:
        return PromptSplit(selection, tested, Readout("judge", config.chat))
    used_answers = (
        {text: answers[text] for part in (selection, tested) for text in part["prompts"]} if answers else {}
    )
    readout = Readout("answer" if answers else "following_tokens", bool(config.chat), used_answers)
    return PromptSplit(selection, tested, readout)


def find_used_saes(candidates: Sequence[FeatureId]) -> tuple[list[int], list[FeatureId]]:
    """Return the SAEs that have a candidate, and the candidates in a lens of those SAEs alone."""
    saes = sorted({feature.sae for feature in candidates})
    return saes, [FeatureId(saes.index(sae), latent) for sae, latent in candidates]


def build_vector_lens(
    model: LanguageModel, vector: Float[np.ndarray, " width"], split: PromptSplit, config: CausalTestConfig
) -> Lens:
    lens = make_uncentred_lens(model, config.layer or 0, vector, config.data.context)
    tables = [split.readout.tokenise(lens, texts) for texts in split.selection.values()]
    control_count = count_rank_controls(MAX_VECTOR_TEST_COUNT, config.test.alpha)
    return make_vector_lens(lens, tables, control_count, np.random.default_rng(config.seed))


def plan_test(
    lens: Lens,
    candidates: Sequence[FeatureId] | None,
    split: PromptSplit,
    config: CausalTestConfig,
    judge: dict[str, Any] | None = None,
) -> Plan:
    """With no `candidates`, test the features that the two languages of `split.selection` share."""
    features = _rank_shared_features(lens, split.selection, config) if candidates is None else candidates
    return make_plan(
        lens,
        features,
        split.selection,
        split.tested,
        config.test,
        config.seed,
        readout=split.readout,
        judge=judge,
    )


def _rank_shared_features(lens: Lens, selection: Prompts, config: CausalTestConfig) -> list[int]:
    pairs = Pairs({language: list(texts) for language, texts in selection.items()})
    if not (
        features := compute_paired_sums(lens, pairs, config.sharing, config.seed)[0]
        .compute_sharing()
        .rank_shared()
    ):
        raise UserError(f"{len(pairs):,} pairs show no shared feature: give more, or name the features")
    return features
