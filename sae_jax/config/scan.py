"""The config keys of `layer_scan`."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt

from sae_jax.config.judge import JudgeConfig
from sae_jax.config.schema import section, to_sequence
from sae_jax.config.studies import Doses, OpenFraction, StudyConfig

Grouping = Literal["cluster", "linkage", "single_token"]


@section
class GroupsConfig:
    texts: Annotated[int, Field(ge=8)] = 512
    """The maximum number of labelled texts used to find groups."""
    rank: PositiveInt = 1
    """The rank of the concept's subspace: the difference of means, then principal directions."""
    vectors: str | None = None
    """A .npy file whose directions replace that subspace: [width], [rank, width] or [layers, rank, width]."""
    tokens: PositiveInt = 3
    """The number of best-aligned tokens kept from each of the concept's texts."""
    similarity: Literal["correlation", "cosine"] = "correlation"
    """The correlation of two features' activations, or the cosine of their decoder rows."""
    candidates: Annotated[int, Field(ge=2)] = 256
    """The number of top-scoring features that are grouped."""
    size: PositiveInt = 8
    """A cluster's mean size, and the maximum size of the other groups."""
    top: PositiveInt = 3
    """The number of a group's top features that are steered."""


@section
class ScanConfig:
    groupings: Annotated[tuple[Grouping, ...], BeforeValidator(to_sequence), Field(min_length=1)] = (
        "cluster",
        "linkage",
        "single_token",
    )
    """Any of cluster, linkage and single_token."""
    doses: Doses = (0.2,)
    """The edit's norm, as multiples of the layer's median residual norm."""
    sign: Annotated[Literal[-1, 1], BeforeValidator(int)] = 1
    """1 amplifies the groups and expects higher scores, and -1 suppresses them and expects lower ones."""
    controls: PositiveInt = 39
    """The number of control groups per group."""
    prompts: Annotated[int, Field(ge=2)] = 32
    """The maximum number of prompts to steer on."""
    length: PositiveInt = 32
    """The number of generated tokens. Decoding is greedy."""
    chat: bool | None = None
    """Apply the model's chat template to each prompt. Default: if it has one."""
    alpha: OpenFraction = 0.05
    """The family-wise error rate over all SAEs, groupings and doses."""
    smallest_effect: PositiveFloat | None = None
    """The effect that a null verdict rules out in both directions. Default: 0.5 of a judge's point."""
    late_from: NonNegativeInt | None = None
    """The first late layer of the planned contrast. Default: 0.6 of the model's depth."""
    disfluent: PositiveFloat = 2.0
    """A response is disfluent if its NLL exceeds the unsteered mean by this many nats per token."""
    neutral: str | None = None
    """Prompts on which the defence's cost is measured. Default: 32 built-in prompts."""
    show_generations: bool = False
    """Show the strongest group's responses in the report. All are always written to generations/."""

    def __post_init__(self) -> None:
        if 1 / (self.controls + 1) > self.alpha:
            raise ValueError(f"with {self.controls} scan.controls, no p can be as small as scan.alpha")


@section
class LayerScanConfig(StudyConfig):
    concept: str
    """Labelled texts: text and label columns, or BeaverTails' prompt, response and is_safe."""
    positive: str | None = None
    """The label that marks the concept. Default: 1, true, yes, positive or unsafe."""
    prompts: str | None = None
    """One prompt per line or row. Default: the concept's held-out prompts, if it has a prompt column."""
    groups: GroupsConfig = GroupsConfig()
    scan: ScanConfig = ScanConfig()
    judge: JudgeConfig = JudgeConfig()
