"""The config keys of `control`."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from sae_jax.config.schema import Config, DataConfig, section, to_sequence

Selector = Literal["relinearised", "driver_omp", "coverage_driver", "top_k", "random"]
CandidateKind = Literal["heads", "attn_out", "mlp_out", "resid_post", "features"]
FloatTuple = Annotated[tuple[float, ...], BeforeValidator(to_sequence), Field(min_length=1)]
DOSES = (-1.0, -0.5, 0.0, 0.25, 0.5, 0.75, 1.0, 1.25, 1.5, 2.0)


@section
class TaskConfig:
    name: Literal["ioi", "multiple_choice", "sentiment", "refusal", "own"] = "own"
    """A built-in task, or `own`, which needs task.pairs."""
    pairs: str | None = None
    """A file with source, target, answer and foil, and optionally split and positions. It replaces the
    built-in prompts."""
    data: str | None = None
    """Your copy of MMLU, SST-2 or XSTest, to sample the task's prompts from."""
    off_target: str | None = None
    """Unrelated prompts, one per line or row. Default: 32 built-in prompts."""
    count: Annotated[int, Field(ge=2)] | None = None
    """The number of fitting pairs, and of held-out pairs, unless task.pairs is given.
    Default: as published."""
    chat: bool | None = None
    """Apply the model's chat template to each prompt. Default: only for refusal."""
    all_options: bool = False
    """Use each option's logit as a readout, instead of the correct option's margin."""
    subject_first: bool = False
    """For ioi: always name the subject first, as the paper does. Otherwise both orders are mixed."""

    def __post_init__(self) -> None:
        if self.name == "own" and not self.pairs:
            raise ValueError("set --config.task.name to a task, or --config.task.pairs to a file of your own")
        if self.data and (self.pairs or self.name == "ioi"):
            raise ValueError("task.data is for multiple_choice, sentiment and refusal, without task.pairs")


@section
class FitConfig:
    budget: PositiveInt = 8
    """The maximum number of sites that a selector may choose."""
    ridge: NonNegativeFloat = 1.0
    """λ, the weight on the squared strengths or, if constrained, on the energy."""
    constrained: bool = False
    """The paper's constrained form: it penalises energy and off-target change, and bounds the energy."""
    off_target_weight: NonNegativeFloat | None = None
    """μ, the weight on off-target change. Default: 1 if constrained, else 0."""
    energy: PositiveFloat = 2.0
    """κ, the maximum energy of a constrained fit and of a certificate."""


@section
class AxesConfig:
    doses: Annotated[FloatTuple, Field(min_length=2)] = DOSES
    """Multiples of the fitted strengths, for the dose response."""
    gain: float | None = None
    """η of the feedback loop. Default: the paper's for ioi, else 1 over the measured slope."""
    tolerance: PositiveFloat | None = None
    """τ. Default: the paper's for ioi, else 5% of the gap between the source's and target's mean readouts."""
    targets: FloatTuple | None = None
    """Target mean readouts of the feedback loop. Default: the paper's for ioi, else five across that gap."""
    updates: PositiveInt = 12
    """The maximum number of updates of the feedback loop."""
    random_supports: NonNegativeInt | None = None
    """The number of random supports in the baseline. Default: 30 on an accelerator, and 5 on a CPU."""
    reachability: PositiveFloat = 0.4
    """The maximum reachability that passes."""
    reversal: PositiveFloat = 2.0
    """The minimum reversal ratio that passes."""
    spearman: Annotated[float, Field(gt=0, le=1)] = 0.95
    """The minimum dose-response correlation that passes."""
    off_target_kl: PositiveFloat = 0.001
    """The maximum off-target KL that passes, in nats."""


@section
class UserDirectionsConfig:
    vector: str | None = None
    """A .npy file with a steering vector, or several as rows, for the residual stream after `layer`."""
    features: Annotated[tuple[NonNegativeInt, ...], BeforeValidator(to_sequence)] = ()
    """Instead of own.vector: feature indices of one SAE, whose decoder rows are added."""
    strengths: FloatTuple | None = None
    """One strength for each vector or feature. Default: fitted."""
    every_token: bool = False
    """Add the directions at every token, instead of only at the last."""


@section
class ControlConfig(Config):
    task: TaskConfig
    selectors: Annotated[tuple[Selector, ...], BeforeValidator(to_sequence)] | None = None
    """Any of relinearised, driver_omp, coverage_driver, top_k and random. Default: the first, or none with
    own.vector or own.features."""
    candidates: (
        Annotated[tuple[CandidateKind, ...], BeforeValidator(to_sequence), Field(min_length=1)] | None
    ) = None
    """Any of heads, attn_out, mlp_out, resid_post and features. Default: the features of `saes`, or else
    heads."""
    saes: str | None = None
    """A run's directory, an SAE's, hf://OWNER/NAME/DIRECTORY, or SAELens's RELEASE:SAE_ID."""
    layer: NonNegativeInt | None = None
    """Selects the SAEs of one layer, or sets the layer of own.vector."""
    data: DataConfig = DataConfig()
    fit: FitConfig = FitConfig()
    axes: AxesConfig = AxesConfig()
    own: UserDirectionsConfig = UserDirectionsConfig()

    def __post_init__(self) -> None:
        if ("features" in (self.candidates or ()) or self.own.features) and not self.saes:
            raise ValueError("candidates=features and own.features need --config.saes")
        if self.own.vector and (self.own.features or self.layer is None):
            raise ValueError("own.vector needs --config.layer, and cannot be combined with own.features")
        if not (self.model.name or self.saes):
            raise ValueError("set --config.model.name to a Hugging Face model or a directory")
        if self.selectors == () and not (self.own.vector or self.own.features):
            raise ValueError("selectors is empty, and there is no own.vector or own.features to score")
