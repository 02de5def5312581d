"""Per-family architecture parameters, read from a Hugging Face config."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, Literal

import numpy as np

from sae_jax.errors import UserError

DEFAULT_CONTEXT = 128
ACTIVATIONS = {"gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh", "gelu": "gelu", "silu": "silu"}


@dataclasses.dataclass(frozen=True)
class Architecture:
    family: str
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_width: int
    mlp_width: int
    vocabulary: int
    max_context: int
    activation: str
    norm: Literal["layer", "rms", "rms_plus_one"]
    norm_epsilon: float
    tied_embeddings: bool
    attention_scale: float
    windows: tuple[int, ...]
    """Each layer's attention window, in tokens."""
    rope_frequencies: tuple[float, ...] | None
    """None for a model that learns an embedding per position."""
    gated_mlp: bool = True
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    head_norms: bool = False
    output_norms: bool = False
    embedding_scale: float = 1.0
    attention_cap: float | None = None
    logit_cap: float | None = None
    is_frozen: bool = False
    """Derivatives treat the attention patterns and the norms' scales as constants."""

    @property
    def default_context(self) -> int:
        return min(DEFAULT_CONTEXT, self.max_context)

    def check_layers(self, layers: Iterable[int]) -> None:
        """Raise for an out-of-range layer, which a compiled program would silently ignore."""
        for layer in layers:
            if not 0 <= layer < self.layers:
                raise UserError(
                    f"layer {layer} is out of range: this model has layers 0 to {self.layers - 1}"
                )

    def check_context(self, token_count: int) -> None:
        if token_count > self.max_context:
            raise UserError(
                f"a context of {token_count:,} tokens is longer than this model's {self.max_context:,}"
            )


def read_architecture(config: Any) -> Architecture:
    check_family(config.model_type)
    if getattr(config, "quantization_config", None):
        raise UserError("quantised models are not supported: use the model's full-precision weights")
    return FAMILIES[config.model_type](config)


def check_family(family: str | None) -> None:
    if family not in FAMILIES:
        raise UserError(f"model family {family!r} is not supported; the families are {', '.join(FAMILIES)}")


def _read_gpt2_config(config: Any) -> Architecture:
    if config.scale_attn_by_inverse_layer_idx:
        raise UserError("GPT-2 models with scale_attn_by_inverse_layer_idx are not supported")
    head_width = config.n_embd // config.n_head
    return Architecture(
        family="gpt2",
        layers=config.n_layer,
        width=config.n_embd,
        heads=config.n_head,
        kv_heads=config.n_head,
        head_width=head_width,
        mlp_width=config.n_inner or 4 * config.n_embd,
        vocabulary=config.vocab_size,
        max_context=config.n_positions,
        activation=_resolve_activation(config.activation_function),
        norm="layer",
        norm_epsilon=config.layer_norm_epsilon,
        tied_embeddings=config.tie_word_embeddings,
        attention_scale=head_width**-0.5 if config.scale_attn_weights else 1.0,
        windows=(config.n_positions,) * config.n_layer,
        rope_frequencies=None,
        gated_mlp=False,
        qkv_bias=True,
        output_bias=True,
        mlp_bias=True,
    )


def _read_llama_config(config: Any) -> Architecture:
    head_width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    layer_types = getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
    max_context = config.max_position_embeddings
    return Architecture(
        family=config.model_type,
        layers=config.num_hidden_layers,
        width=config.hidden_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_width=head_width,
        mlp_width=config.intermediate_size,
        vocabulary=config.vocab_size,
        max_context=max_context,
        activation=_resolve_activation(getattr(config, "hidden_activation", None) or config.hidden_act),
        norm="rms",
        norm_epsilon=config.rms_norm_eps,
        tied_embeddings=config.tie_word_embeddings,
        attention_scale=head_width**-0.5,
        windows=tuple(
            config.sliding_window if layer_type == "sliding_attention" else max_context
            for layer_type in layer_types
        ),
        rope_frequencies=_compute_rope_frequencies(config.rope_parameters, head_width),
        qkv_bias=getattr(config, "attention_bias", False),
        output_bias=getattr(config, "attention_bias", False),
        mlp_bias=getattr(config, "mlp_bias", False),
    )


def _read_gemma2_config(config: Any) -> Architecture:
    return dataclasses.replace(
        _read_llama_config(config),
        norm="rms_plus_one",
        output_norms=True,
        embedding_scale=config.hidden_size**0.5,
        attention_scale=config.query_pre_attn_scalar**-0.5,
        attention_cap=config.attn_logit_softcapping,
        logit_cap=config.final_logit_softcapping,
    )


FAMILIES: dict[str, Callable[[Any], Architecture]] = {
    "gpt2": _read_gpt2_config,
    "llama": _read_llama_config,
    "gemma2": _read_gemma2_config,
    "qwen2": lambda config: dataclasses.replace(_read_llama_config(config), qkv_bias=True, output_bias=False),
    "qwen3": lambda config: dataclasses.replace(_read_llama_config(config), head_norms=True),
}


def _resolve_activation(name: str) -> str:
    if name not in ACTIVATIONS:
        raise UserError(f"the model's activation {name!r} is not one of {', '.join(ACTIVATIONS)}")
    return ACTIVATIONS[name]


def _compute_rope_frequencies(rope: dict[str, Any], head_width: int) -> tuple[float, ...]:
    rope_type = rope["rope_type"]
    if rope_type not in ("default", "linear", "llama3"):
        raise UserError(f"the model's RoPE type {rope_type!r} is not one of default, linear, llama3")
    frequencies = float(rope["rope_theta"]) ** (-np.arange(0, head_width, 2) / head_width)
    if rope_type == "linear":
        frequencies /= rope["factor"]
    if rope_type == "llama3":
        # Frequencies with many cycles in the original context are unchanged; low ones are scaled down.
        cycle_counts = frequencies * rope["original_max_position_embeddings"] / (2 * np.pi)
        unscaled_fraction = np.interp(
            cycle_counts, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1]
        )
        frequencies *= unscaled_fraction + (1 - unscaled_fraction) / rope["factor"]
    return tuple(frequencies.tolist())
