"""The plan of a causal test: all that is decided before any effect is measured."""

import dataclasses
import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from sae_jax.config.studies import PlannedTestConfig
from sae_jax.control.causal_test import planning
from sae_jax.control.causal_test.planning import Design, MatchedRow, Planner, count_rank_controls
from sae_jax.control.causal_test.subjects import SteeringSubject, Subject
from sae_jax.control.causal_test.survey import FeatureSurvey
from sae_jax.control.causal_test.vector import Projections
from sae_jax.control.decision import SMALLEST_EFFECT_NATS, SMALLEST_EFFECT_POINTS
from sae_jax.control.matching import count_controls
from sae_jax.data.answers import Prompt
from sae_jax.errors import UserError
from sae_jax.probing.lens import FeatureId, Lens
from sae_jax.probing.prompt_table import PromptTable, tokenise_prompts

type Prompts = Mapping[str, Sequence[str]]
"""By language."""
type Answers = Mapping[str, tuple[str, str]]
"""Each prompt's answer, and its foil or an empty string."""

OPTIONAL_FIELDS = ("judge", "smallest_effect", "stored_hash")
"""In a plan only when set, so that a plan stored without them keeps its hash."""


@dataclasses.dataclass(frozen=True)
class Readout:
    kind: Literal["answer", "judge", "following_tokens", "firing_tokens"]
    """The last two read the prompts' own tokens: summed from the first firing on, or, in the plans of
    formats 1 to 3, averaged where the feature fires."""
    chat: bool | None = False
    """None uses the chat template if the model has one."""
    answers: Answers = dataclasses.field(default_factory=dict)

    @property
    def is_users(self) -> bool:
        return self.kind in ("answer", "judge")

    def tokenise(self, lens: Lens, texts: Sequence[str]) -> PromptTable:
        if not self.is_users:
            return PromptTable.from_texts(lens.model.source, texts, lens.context)
        prompts = [Prompt(text, *self.answers.get(text, ())) for text in texts]
        # A judge's table only locates firings and calibrates doses. Responses follow the whole prompt.
        source, is_judged = lens.model.source, self.kind == "judge"
        return PromptTable.from_prompts(
            tokenise_prompts(source, prompts, source.uses_chat(self.chat), is_judged)
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """Its fields are the keys of plan.json. `causal_test/stored_plan.py` migrates earlier formats."""

    layer: int
    """The first feature's."""
    settings: PlannedTestConfig
    seed: int
    design: Design
    readout: Readout
    tests: list[tuple[str, str]]
    """(kind, language) pairs."""
    prompts: Prompts
    neutral: Prompts
    """The prompts for dose calibration."""
    features: list[int]
    saes: list[int]
    """For each feature, the index of its SAE in the lens."""
    feature_tokens: list[list[str]]
    left_out: dict[str, str]
    """Requested features that cannot be tested, each with the reason."""
    ablation: list[Subject]
    reference: list[Subject]
    """The random features that a set is compared with."""
    steering: list[SteeringSubject]
    matched: list[Subject]
    unmatched: list[FeatureId]
    balance: dict[str, float]
    uniform: list[FeatureId]
    judge: dict[str, Any] | None = None
    """The judge's `identity` and the response `length`."""
    stored_hash: str | None = None
    """The hash that a migrated plan was stored under."""

    def to_json(self) -> dict[str, Any]:
        return json.loads(json.dumps(to_plan_dict(self)))

    @property
    def feature_ids(self) -> list[FeatureId]:
        return list(map(FeatureId, self.saes, self.features, strict=True))

    @property
    def smallest_effect(self) -> float:
        return self.settings.smallest_effect or (
            SMALLEST_EFFECT_POINTS if self.judge else SMALLEST_EFFECT_NATS
        )

    @property
    def hash(self) -> str:
        return self.stored_hash or compute_plan_hash(self.to_json())


def to_plan_dict(instance: Any) -> dict[str, Any]:
    """Convert a dataclass, omitting `OPTIONAL_FIELDS` that are None."""
    return dataclasses.asdict(
        instance,
        dict_factory=lambda fields: {
            key: value for key, value in fields if value is not None or key not in OPTIONAL_FIELDS
        },
    )


def compute_plan_hash(plan: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(plan, sort_keys=True).encode()).hexdigest()


def make_plan(
    lens: Lens,
    candidates: Sequence[int | FeatureId],
    selection: Prompts,
    prompts: Prompts,
    settings: PlannedTestConfig,
    seed: int = 0,
    *,
    readout: Readout | None = None,
    judge: dict[str, Any] | None = None,
) -> Plan:
    """Plan a test of the first testable `candidates`. A bare index is a feature of the lens's first SAE."""
    candidate_ids = [item if isinstance(item, FeatureId) else FeatureId(0, int(item)) for item in candidates]
    for sae, latent in candidate_ids:
        lens.saes[sae].check_features([latent])
    if any(set(selection[language]) & set(texts) for language, texts in prompts.items()):
        raise UserError("features must be picked and matched on other prompts than they are tested on")
    readout = readout or Readout("judge" if judge else "following_tokens")
    selection_tables, test_tables = (
        {language: readout.tokenise(lens, texts) for language, texts in part.items()}
        for part in (selection, prompts)
    )
    survey = FeatureSurvey(lens, selection_tables, test_tables)
    planner = Planner(survey, settings, seed)
    design, features, left_out = planner.select_features(list(dict.fromkeys(candidate_ids)))
    if isinstance(lens.saes[0].weights, Projections):
        design = "vector"
    groups = [features] if design == "group" else [[feature] for feature in features]
    tests = _list_tests(len(groups), list(prompts), settings, readout)
    # Each of a few features is a test of its own.
    test_count = len(tests) + (design == "each") * (len(features) - 1) * len(prompts)
    control_count = count_rank_controls(test_count, settings.alpha)

    reference = []
    if design == "set":
        other_features = planner.draw_other_features(features, planning.REFERENCE_FEATURE_COUNT)
        ablation = planner.draw_controls(groups, planning.SET_CONTROL_COUNT, [])
        reference = planner.draw_controls([[item] for item in other_features], planning.SET_CONTROL_COUNT, [])
        outcome_counts = [math.comb(len(features) + len(reference), len(features))]
    else:
        ablation = planner.draw_controls(groups, control_count, features)
        outcome_counts = [1 + len(subject.controls) for subject in ablation]
    steering = []
    if settings.steering_prompts:
        # Summed ranks need fewer controls for each feature.
        count = max(count_controls(len(groups)), math.ceil((control_count + 1) ** (1 / len(groups))) - 1)
        subjects = planner.draw_controls(groups, count, features, needs_marks=not readout.is_users)
        steering = [planner.add_doses(subject, needs_marks=not readout.is_users) for subject in subjects]
        outcome_counts.append(math.prod(1 + len(subject.controls) for subject in steering))
    if (min_p := test_count / min(outcome_counts)) > settings.alpha:
        raise UserError(
            f"this plan's smallest possible corrected p is {min_p:.2g}, which is above test.alpha, because "
            "too few other features fire to serve as controls: give more prompts, or test fewer features"
        )
    matched = MatchedRow([], [], {}) if design == "vector" else planner.match_features(features)
    has_uniform = design in ("each", "group")
    return Plan(
        layer=lens.layers[features[0].sae],
        settings=settings,
        seed=seed,
        design=design,
        readout=readout,
        tests=tests,
        prompts=prompts,
        neutral={language: texts[: settings.steering_prompts] for language, texts in selection.items()},
        features=[feature.latent for feature in features],
        saes=[feature.sae for feature in features],
        feature_tokens=[survey.describe_tokens(feature) for feature in features],
        left_out={planner.format_feature(feature): reason for feature, reason in left_out.items()},
        ablation=ablation,
        reference=reference,
        steering=steering,
        matched=matched.subjects,
        unmatched=matched.unmatched,
        balance=matched.balance,
        uniform=planner.draw_other_features(features, planning.UNIFORM_FEATURE_COUNT) if has_uniform else [],
        judge=judge,
    )


def _list_tests(
    subject_count: int, languages: list[str], settings: PlannedTestConfig, readout: Readout
) -> list[tuple[str, str]]:
    kinds = ["ablation", "steering"] if settings.steering_prompts else ["ablation"]
    # Movement is tested by permuting the features' marks, which takes several features.
    can_permute = 6 / min(math.factorial(subject_count), 10_000) <= settings.alpha and not readout.is_users
    if len(kinds) == len(languages) == 2 and can_permute:
        kinds.append("movement")
    return [(kind, language) for kind in kinds for language in languages]
