"""The keys of the commands that study a trained SAE's features."""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt

from sae_jax.config.judge import JudgeConfig
from sae_jax.config.schema import Config, DataConfig, TrainConfig, section, to_sequence

SHARED = "shared"
Doses = Annotated[tuple[PositiveFloat, ...], BeforeValidator(to_sequence), Field(min_length=1)]
OpenFraction = Annotated[float, Field(gt=0, lt=1)]


def _parse_indices_or_name(value: Any) -> Any:
    if isinstance(value, str) and re.fullmatch(r"[-\d\s,()\[\]]+", value):
        value = tuple(int(index) for index in to_sequence(value))
    return to_sequence(value) if isinstance(value, int) else value


Features = Annotated[
    Annotated[tuple[int, ...], Field(min_length=1)] | str, BeforeValidator(_parse_indices_or_name)
]


@section
class StudyConfig(Config):
    saes: str
    """A run's directory, an SAE's, hf://OWNER/NAME/DIRECTORY, or SAELens's RELEASE:SAE_ID."""
    layer: NonNegativeInt | None = None
    """Picks one of a run's SAEs."""
    data: DataConfig = DataConfig()


@section
class SampleConfig:
    tokens: PositiveInt = 32_768
    """The most held-out tokens to read."""


@section
class ExampleSampleConfig:
    tokens: NonNegativeInt = 8192
    """The most held-out tokens to search for each feature's examples. 0 takes them from the prompts."""


@section
class SharingConfig:
    pairs: PositiveInt = 20_000
    """The most pairs to use, sampled from the whole file."""
    pooling: Literal["max", "mean"] = "max"
    """Of a feature over a sentence's tokens."""
    threshold: OpenFraction = 0.5
    """The correlation above which a feature is shared."""
    sentences: PositiveInt = 10
    """In how many sentences of a language a feature must fire to count there."""
    specific: OpenFraction = 0.9
    """The share of its sentences that one language must exceed to own a feature."""
    length_bins: PositiveInt = 16
    """Correlations are taken within bins of pair length, since length alone correlates translations."""


@section
class CrossLingualConfig(StudyConfig):
    pairs: str
    """Translations: TSV, CSV, JSONL, or an export of Tatoeba or Anki."""
    sharing: SharingConfig = SharingConfig()


@section
class FindConfig(StudyConfig):
    text: str | None = None
    """Rank features by how far this text raises them above their mean on neutral prompts."""
    concept: str | None = None
    """Or by how well they tell apart the rows of this file, which has text and label columns."""
    positive: str | None = None
    """The label that marks the concept. Default: 1, true, yes, positive or unsafe."""
    top: PositiveInt = 30
    """Features listed for each layer."""

    def __post_init__(self) -> None:
        if (self.concept is None) == (not self.text):
            raise ValueError("set one of --config.text and --config.concept")


@section
class BrowseConfig(StudyConfig):
    features: Features | None = None
    """Indices, `shared`, or the directory of an `attribute`, `find` or `cross_lingual` run.
    Default: the most active."""
    top: PositiveInt = 100
    """The most features shown for each layer, unless they are given by index."""
    pairs: str | None = None
    """Translations to show side by side."""
    eval: SampleConfig = SampleConfig()
    sharing: SharingConfig = SharingConfig()


@section
class SteerConfig(StudyConfig):
    feature: Features
    """An index, or the directory of an `attribute` or `find` run, whose best feature is taken."""
    prompts: str
    """A file with one prompt per line or row."""
    doses: Annotated[tuple[float, ...], BeforeValidator(to_sequence)] = (0.5, 1.0, 2.0, 4.0)
    """Multiples of the feature's largest held-out activation. Dose 0 is always shown."""
    length: PositiveInt = 32
    """New tokens."""
    temperature: Annotated[float, Field(ge=0)] = 0.0
    """0 is greedy. Above 0, every dose of a prompt gets the same random numbers."""
    chat: bool | None = None
    """Put each prompt in the model's chat template. Default: if it has one."""
    eval: SampleConfig = SampleConfig()


@section
class AttributeConfig(StudyConfig):
    prompt: str | None = None
    """The text whose continuation is explained."""
    answer: str | None = None
    """The continuation, of one or more tokens. Default: the model's own top token."""
    foil: str | None = None
    """Another continuation, whose log-probability is subtracted from the answer's."""
    prompts: str | None = None
    """Or a file with one prompt per row, and optionally the columns answer and foil."""
    add_space: bool = True
    """Put a space before an answer or foil that starts a word. Turn it off for part of a word."""
    chat: bool = False
    """Put each prompt in the model's chat template, so that the answer starts the reply."""
    top: Annotated[int, Field(ge=1, le=1000)] = 20
    """Features listed. Up to six times as many are really ablated."""
    eval: ExampleSampleConfig = ExampleSampleConfig()

    def __post_init__(self) -> None:
        if (self.prompts is None) == (not self.prompt):
            raise ValueError("set one of --config.prompt and --config.prompts")
        if self.prompts and (self.answer or self.foil):
            raise ValueError("with --config.prompts, give answer and foil as columns of that file")


@section
class PlannedTestConfig:
    features: PositiveInt | None = None
    """The most features to test, unless they are given by index. Default: 30, and of an `attribute` run 3,
    or 10 if they are ablated jointly."""
    ablate_jointly: bool = False
    """Test the features as one group. Else up to five get a verdict each, and more are tested as a set."""
    prompts: PositiveInt = 200
    """The most prompts or pairs to test on. Some of those given are kept apart for matching and doses."""
    firing_prompts: PositiveInt = 50
    """Of those, the most on which each ablation is measured: the first ones on which the feature fires."""
    selection_prompts: PositiveInt = 1000
    """The most other prompts or pairs on which features are picked and matched."""
    steering_prompts: NonNegativeInt = 16
    """Of each of those two sets, how many serve for steering. 0 tests ablation alone."""
    fires_on: PositiveInt = 10
    """Test prompts on which a feature must fire, in each language."""
    correlation: OpenFraction = 0.5
    """Features whose activations correlate above this are one family, of which a set keeps one."""
    ablation_sign: Annotated[Literal[-1, 1], BeforeValidator(int)] = -1
    """The planned direction of ablation's effect on the readout. Steering expects the other."""
    reconstruct: bool = False
    """Ablate in the SAE's output, dropping its error, which shows the damage that any splice does."""
    doses: Doses = (0.0625, 0.125, 0.25, 0.5, 1.0, 2.0)
    """Multiples of a feature's largest activation. The largest within the budget is tested."""
    kl_budget: PositiveFloat = 0.1
    """Nats by which steering may move the model's predictions on neutral text."""
    alpha: OpenFraction = 0.05
    """Over all tests of the plan together."""
    balance: PositiveFloat = 0.25
    """The standardised difference that matched controls may have from the features."""
    smallest_effect: PositiveFloat | None = None
    """The effect that a null verdict rules out in both directions. Default: 0.1 nats, or 0.5 of a judge's
    point."""


@section
class UserVectorConfig:
    vector: str | None = None
    """A .npy file with a vector for the residual stream after `layer`, to test in place of features."""


@section
class CausalTestConfig(StudyConfig):
    saes: str | None = None  # type: ignore[assignment]
    """A run's directory, an SAE's, hf://OWNER/NAME/DIRECTORY, or SAELens's RELEASE:SAE_ID."""
    features: Features = SHARED
    """Indices, LAYER:INDEX pairs, `shared`, or the directory of an `attribute`, `find` or `cross_lingual`
    run."""
    own: UserVectorConfig = UserVectorConfig()
    pairs: str | None = None
    """Translations, to test in both languages."""
    prompts: str | None = None
    """Or one prompt per line or row, optionally with the columns answer and foil."""
    add_space: bool = True
    """Put a space before an answer or foil that starts a word. Turn it off for part of a word."""
    chat: bool | None = None
    """Put each prompt in the model's chat template. It needs answers or a judge. Default: with a judge, if
    the model has one."""
    judge: JudgeConfig = JudgeConfig()
    length: PositiveInt = 32
    """With a judge, which then scores the responses in the log-probabilities' place: new tokens in each."""
    test: PlannedTestConfig = PlannedTestConfig()
    sharing: SharingConfig = SharingConfig()

    def __post_init__(self) -> None:
        if (self.pairs is None) == (self.prompts is None):
            raise ValueError("set one of --config.pairs and --config.prompts")
        if self.own.vector and (self.layer is None or self.features != SHARED):
            raise ValueError("own.vector needs --config.layer, and cannot go with --config.features")


@section
class LanguageStudyConfig(TrainConfig):
    pairs: str
    """Translations: TSV, CSV, JSONL, or an export of Tatoeba or Anki."""
    layer: NonNegativeInt | None = None
    """Where features are ablated and steered. Default: the layer with the largest shared share."""
    sharing: SharingConfig = SharingConfig()
    test: PlannedTestConfig = PlannedTestConfig()

    def __post_init__(self) -> None:
        TrainConfig.__post_init__(self)
        if any(
            isinstance(getattr(self.sae, key), tuple) for key in ("component", "type", "width", "k", "seed")
        ):
            raise ValueError("this study takes one SAE per layer, so only sae.layers may have several values")
        if self.layer is not None and self.layer not in (self.sae.layers or ()):
            raise ValueError(f"layer is {self.layer}, which is not one of sae.layers")
