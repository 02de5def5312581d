"""The keys, their defaults and their meanings. A default of None is worked out when a run starts."""

import re
from typing import Annotated, Any, Literal, dataclass_transform

import pydantic
from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt

from sae_jax.config.targets import parse_target


@dataclass_transform(frozen_default=True, kw_only_default=True)
def section[T](cls: type[T]) -> type[T]:
    settings = pydantic.ConfigDict(extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)
    return pydantic.dataclasses.dataclass(frozen=True, kw_only=True, config=settings)(cls)  # type: ignore[return-value]


def to_sequence(value: Any) -> Any:
    if isinstance(value, str):
        return re.findall(r"""[^\s,()\[\]'"]+""", value)
    return (value,) if isinstance(value, int | float) else value


def to_tuple[T](value: T | tuple[T, ...]) -> tuple[T, ...]:
    return value if isinstance(value, tuple) else (value,)


def _parse_one_or_more(value: Any) -> Any:
    values = tuple(dict.fromkeys(to_sequence(value)))
    return values if len(values) > 1 else next(iter(values), "")


OneOrMore = BeforeValidator(_parse_one_or_more)
ComponentName = Literal["resid_post", "attn_out", "mlp_out"]
TypeName = Literal["topk", "batch_topk", "matryoshka", "jumprelu"]
KernelsName = Literal["paired", "loops", "gathers", "dense", "fused_gpu", "pallas_tpu"]
REMOVED_KERNELS = ("pallas_gpu",)
"""Names that a stored run's config.json may hold. It resumes with the default."""
Seed = Annotated[int, Field(ge=0, lt=2**31)]
Layers = Annotated[tuple[NonNegativeInt, ...], BeforeValidator(to_sequence), Field(min_length=1)]


@section
class ModelConfig:
    name: str | None = None
    """A Hugging Face model, by Hub name or directory."""
    dtype: Literal["float32", "bfloat16"] | None = None
    """Of the model's weights and of training's dense products. Default: the faster on this hardware."""
    shard: bool | None = None
    """Split the model over all devices. Default: when it takes over a third of one device's memory."""


@section
class DataConfig:
    train: str | None = None
    """Text (.txt, .jsonl, .csv, .tsv, .parquet, hf://owner/name), activations (.npy), or `sampled` for the
    model's own text. Several are mixed by weight: ja.jsonl:0.7,en.jsonl:0.3."""
    held_out: str | None = None
    """Data for evaluation, in the same form. Default: documents held out of data.train."""
    context: Annotated[int, Field(ge=4)] | None = None
    """Tokens per row, BOS included. Default: 128, or what the SAE was trained with."""
    column: str = "text"
    """The field or column that holds the text."""
    encoding: str = "utf-8-sig"
    """Of text files."""
    drop_near_copies: bool = True
    """Keep text off one side of a split if half of it is on the other. Exact copies are always dropped."""


@section
class SaeConfig:
    layers: Layers | None = None
    """Blocks, counted from 0. Default: the middle one. This key and the next five each take several values,
    and an SAE is trained for every combination."""
    component: Annotated[ComponentName | tuple[ComponentName, ...], OneOrMore] = "resid_post"
    """What is read of each block: resid_post, attn_out or mlp_out."""
    type: Annotated[TypeName | tuple[TypeName, ...], OneOrMore] = "topk"
    """topk, batch_topk, matryoshka or jumprelu."""
    width: Annotated[PositiveInt | tuple[PositiveInt, ...], OneOrMore] | None = None
    """Latents per SAE. Default: 16 times the model's width."""
    k: Annotated[PositiveInt | tuple[PositiveInt, ...], OneOrMore] = 32
    """Active latents per token: on average, for the types other than topk."""
    seed: Annotated[Seed | tuple[Seed, ...], OneOrMore] | None = None
    """Of the starting weights. Default: the run's."""

    def __post_init__(self) -> None:
        if self.width is not None and max(to_tuple(self.k)) > min(to_tuple(self.width)):
            raise ValueError(f"sae.k is {self.k}, which is above sae.width, {self.width}")
        if self.layers and len(set(self.layers)) < len(self.layers):
            raise ValueError(f"sae.layers names a layer twice: {self.layers}")


@section
class TrainingConfig:
    tokens: PositiveInt | None = None
    """Distinct tokens run through the model. Default: all the data, up to 1,000,000."""
    passes: PositiveInt | None = None
    """How often each token is trained on. Default: enough for 2,000,000 in all, and at most 4."""
    batch: PositiveInt | None = None
    """Tokens per step, over all devices. Default: 256 to 4,096, growing with the run."""
    microbatches: PositiveInt = 1
    """Take each batch's gradient in this many parts, to save memory."""
    learning_rate: Annotated[float, Field(gt=0)] | None = None
    """The optimiser's peak rate. Default: follows from the model's width and the number of steps."""
    shuffle: PositiveInt = 65_536
    """Tokens whose activations are held on the devices and shuffled together."""
    resample: bool = True
    """Restart dead latents towards what the SAE reconstructs badly."""
    auxk: Annotated[float, Field(ge=0)] = 0.0
    """Weight of the AuxK loss, in which dead latents reconstruct the error. Gao et al. use 0.03125."""
    dead_after: PositiveInt | None = None
    """Tokens without a positive activation after which a latent is dead. Default: follows from the run."""
    kernels: KernelsName | None = None
    """How top-k and the sparse products are computed: paired, loops, gathers, dense, fused_gpu or
    pallas_tpu. Default: follows from the hardware and the SAE's size."""
    checkpoint_every: PositiveInt | None = None
    """Steps between checkpoints. Default: every five minutes."""


@section
class EvalConfig:
    tokens: NonNegativeInt | None = None
    """Held-out tokens to run; 0 skips evaluation. Default: all that are held out, up to 131,072."""


@section
class MeshConfig:
    data: PositiveInt | None = None
    """Devices that a batch is split over. Default: the split with the least traffic."""
    model: PositiveInt | None = None
    """Devices that an SAE's latents are split over."""


@section
class Config:
    """The keys that all commands share."""

    model: ModelConfig = ModelConfig()
    seed: Seed = 0
    """Decides the order of the data and every random choice."""


@section
class ShardedConfig(Config):
    mesh: MeshConfig = MeshConfig()


@section
class TrainConfig(ShardedConfig):
    data: DataConfig = DataConfig()
    sae: SaeConfig = SaeConfig()
    train: TrainingConfig = TrainingConfig()
    eval: EvalConfig = EvalConfig()

    def __post_init__(self) -> None:
        if self.train.microbatches > 1 and self.sae.type != "topk":
            raise ValueError(
                "train.microbatches is for sae.type=topk: the others choose codes over a whole batch"
            )


@section
class EvaluateConfig(ShardedConfig):
    saes: str
    """The directory of a run, a checkpoint or an SAE, hf://OWNER/NAME/DIRECTORY, or RELEASE:SAE_ID."""
    layer: NonNegativeInt | None = None
    """Picks one of a run's SAEs. Default: all."""
    concept: str | None = None
    """A file with text and label columns, for k-sparse probing."""
    positive: str | None = None
    """The label that marks the concept. Default: 1, true, yes, positive or unsafe."""
    data: DataConfig = DataConfig()
    eval: EvalConfig = EvalConfig()


@section
class PlanConfig(TrainConfig):
    target: str
    """A TPU slice (v4-32, v5e-16, v5p-128, v6e-8), GPUs (a100, a100-40gb, h100-8), or cpu."""

    def __post_init__(self) -> None:
        TrainConfig.__post_init__(self)
        parse_target(self.target)
