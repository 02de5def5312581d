"""Are `causal_test`'s verdicts right on a real model? Tests features with no effect, and then planted ones.

python experiments/benchmarks/calibration.py --saes=runs/a --layer=3
    --prompts=mixed.jsonl --planted_prompts=one_kind.jsonl

Both files have an answer and a foil of one token each. Every plan tests ablation alone.
- A swapped feature keeps its encoder, and writes another live feature's decoder row.
- A set is 30 random features as they are, against 30 others.
- A planted feature is a swapped one whose row is rotated towards the readout's gradient on the selection
  prompts, until its ablation should lower the readout by `planted_effect`.
"""

import collections
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags

import sae_jax
from sae_jax.config.loading import build_config
from sae_jax.config.studies import CausalTestConfig
from sae_jax.control.causal_test import planning
from sae_jax.control.causal_test.ablation import measure_same_position
from sae_jax.control.causal_test.evaluators import Evaluator
from sae_jax.control.causal_test.inference import Measurements, compute_set_p_values, decide_tests
from sae_jax.control.causal_test.preparation import load_prompt_split, plan_test
from sae_jax.control.causal_test.survey import FeatureSurvey
from sae_jax.data.hashes import DataHashes
from sae_jax.models.hooks import Offsets
from sae_jax.probing.lens import FeatureId, Lens

SAES = flags.DEFINE_string("saes", None, "A run.", required=True)
LAYER = flags.DEFINE_integer("layer", None, "Picks one of its SAEs.")
PROMPTS = flags.DEFINE_string("prompts", None, "A table of several kinds of prompt.", required=True)
PLANTED_PROMPTS = flags.DEFINE_string("planted_prompts", None, "66 or more of one kind.", required=True)
DRAW_COUNT = flags.DEFINE_integer("draws", 200, "Swapped features, and random sets.")
PLANTED_EFFECT = flags.DEFINE_float("planted_effect", 0.3, "In nats.")


class Trials:
    """One plan's prompts and survey, shared by many tests."""

    def __init__(self, lens: Lens, path: str) -> None:
        self.lens, self.random = lens, np.random.default_rng(0)
        config = build_config(
            CausalTestConfig, {"prompts": path, "test.steering_prompts": 0, "test.features": 1}
        )
        self.split = load_prompt_split(config, DataHashes(), picks_features=False)
        tables = ({"prompts": self.split.readout.tokenise(lens, part["prompts"])} for part in self.split[:2])
        self.survey = FeatureSurvey(lens, *tables)
        self.planner = planning.Planner(self.survey, config.test, config.seed)
        self.plan = plan_test(lens, self.draw_features(config.test.fires_on), self.split, config)

    def draw_features(self, min_prompt_count: int) -> list[FeatureId]:
        latents = np.flatnonzero(self.survey.firing_counts[0] >= min_prompt_count)
        return [FeatureId(0, latent) for latent in self.random.permutation(latents).tolist()]

    def swap_rows(self) -> np.ndarray:
        rows, live = self.lens.get_decoder_rows(0).copy(), np.flatnonzero(self.survey.get_live_mask(0))
        rows[live] = rows[self.random.permutation(live)]
        return rows

    def measure(
        self, features: list[FeatureId], rows: np.ndarray, control_count: int, excluded: list[FeatureId]
    ) -> list[Measurements]:
        (sae,) = self.lens.saes
        sae = dataclasses.replace(sae, weights=sae.weights.replace(decoder=rows))
        lens = Lens.create_unchecked(self.lens.model, [sae], self.lens.max_norms, None)
        subjects = self.planner.draw_controls([[feature] for feature in features], control_count, excluded)
        plan = dataclasses.replace(self.plan, ablation=subjects)
        return measure_same_position(Evaluator(lens, plan, plan.prompts["prompts"])).measurements

    def test_each(
        self, features: list[FeatureId], rows: np.ndarray, excluded: list[FeatureId]
    ) -> list[dict[str, Any]]:
        alpha = self.plan.settings.alpha
        measured = self.measure(features, rows, planning.count_rank_controls(1, alpha), excluded)
        return [decide_tests([item], alpha, self.random)[0] for item in measured]

    def compute_weighted_gradients(self) -> np.ndarray:
        """Return, for each feature, the readout's gradient times its activation, per selection prompt."""
        lens, texts, total = self.lens, self.split.selection["prompts"], 0

        @jax.jit
        @jax.grad
        def compute_gradient(offsets: jax.Array, model: Any, ids: jax.Array, options: jax.Array) -> jax.Array:
            logits = model.logits(ids, Offsets.of(lens.sites, offsets))[0, -1, options]
            return logits[0] - logits[1]

        for text in texts:
            encoded, options = (
                lens.encode([text]),
                lens.model.source.tokenise(self.split.readout.answers[text]),
            )
            offsets = jnp.zeros((1, 1, *encoded.activations.shape[1:]))
            gradient = compute_gradient(offsets, lens.model, encoded.ids[None], np.ravel(options))
            total += encoded.codes[0].T @ np.asarray(gradient[0, 0])
        return total / len(texts)


def count_verdicts(tests: list[dict[str, Any]]) -> str:
    return f"{len(tests)}: {dict(collections.Counter(test['verdict'] for test in tests))}"


def main(_: list[str]) -> None:
    sae = sae_jax.load_sae(SAES.value, layer=LAYER.value)
    lens = Lens(sae_jax.load_model(sae.origin.model), sae)
    trials = Trials(lens, PROMPTS.value)
    features, alpha = trials.draw_features(trials.plan.settings.fires_on), trials.plan.settings.alpha
    print(
        "swapped,",
        count_verdicts(trials.test_each(features[: DRAW_COUNT.value], trials.swap_rows(), [])),
        flush=True,
    )

    measured = trials.measure(
        features[: DRAW_COUNT.value], lens.get_decoder_rows(0), planning.SET_CONTROL_COUNT, []
    )
    scores, size = np.concatenate([item.scores for item in measured]), planning.REFERENCE_FEATURE_COUNT
    draws = (trials.random.choice(scores, (2, size), replace=False) for _ in range(DRAW_COUNT.value))
    pass_count = sum(compute_set_p_values(*samples, seed=0)[0] <= alpha for samples in draws)
    print(
        f"sets drawn from {len(scores)} features of mean score {scores.mean():.2f}: "
        f"{pass_count} of {DRAW_COUNT.value} pass",
        flush=True,
    )

    trials = Trials(lens, PLANTED_PROMPTS.value)
    gradients, rows = trials.compute_weighted_gradients(), trials.swap_rows()
    norms = np.linalg.norm(gradients, axis=1)
    planted = [
        item
        for item in trials.draw_features(trials.plan.settings.firing_prompts)
        if norms[item.latent] > PLANTED_EFFECT.value
    ]
    for _, latent in planted:
        direction, cosine = gradients[latent] / norms[latent], PLANTED_EFFECT.value / norms[latent]
        remainder = rows[latent] - (rows[latent] @ direction) * direction
        rows[latent] = cosine * direction + (1 - cosine**2) ** 0.5 * remainder / np.linalg.norm(remainder)
    tests = trials.test_each(planted, rows, planted)
    print(
        f"planted, with a mean change of {np.mean([test['tested_mean'] for test in tests]):.2f},",
        count_verdicts(tests),
    )


if __name__ == "__main__":
    app.run(main)
