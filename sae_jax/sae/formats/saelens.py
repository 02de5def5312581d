"""SAELens's files, in the layout of version 6 and in the flat one before it."""

import json
import re
from typing import Any

import numpy as np

from sae_jax.errors import UserError
from sae_jax.sae.autoencoder import Autoencoder
from sae_jax.sae.formats.directories import SaeDirectory
from sae_jax.sae.formats.tensors import Tensors, build_autoencoder
from sae_jax.sae.record import Origin, get_hub_name

CONFIG, WEIGHTS = "cfg.json", ("sae_weights.safetensors",)
NORMALISATIONS: dict[str, dict[str, Any]] = {
    "none": {},
    "expected_average_only_in": {},
    "constant_norm_rescale": {"rescales": "unit_rms"},
    "layer_norm": {"rescales": "unit_deviation", "centres": True},
}
_HOOK = re.compile(r"blocks\.(\d+)\.hook_(resid_post|resid_pre|attn_out|mlp_out)")
_MODULE = re.compile(r"(?:model\.layers|transformer\.h)\.(\d+)()")
UNKNOWN_CENTRING = (
    "the SAE's file does not say whether it read centred activations: name it as RELEASE:SAE_ID, "
    'or add "model_from_pretrained_kwargs": {"center_writing_weights": true or false} to its cfg.json'
)


def read_origin(directory: SaeDirectory) -> tuple[Origin, dict[str, str]]:
    config, layer, component = _read_config(directory), None, "resid_post"
    if hook := config.get("hook_name"):
        if not (hook_match := _HOOK.fullmatch(hook) or _MODULE.fullmatch(hook)):
            raise directory.make_unsupported_error(f"the hook {hook}")
        layer, component = int(hook_match[1]), hook_match[2] or component
        if component == "resid_pre" and layer:
            layer, component = layer - 1, "resid_post"
    # TransformerLens centres GPT-2 unless told not to, and early files do not record which.
    is_centring_unknown = (
        config.get("model_name") == "gpt2-small" and "model_from_pretrained_kwargs" not in config
    )
    origin = Origin(
        get_hub_name(config.get("model_name")), layer, config.get("context_size"), component=component
    )
    return origin, {"gpt2": UNKNOWN_CENTRING} if is_centring_unknown else {}


def build_weights(directory: SaeDirectory, tensors: Tensors) -> Autoencoder:
    config = _read_config(directory)
    if np.any(tensors.get("scaling_factor", 1) != 1) or "finetuning_scaling_factor" in tensors:
        raise directory.make_unsupported_error("finetuning_scaling_factor")
    encoder = tensors["W_enc"].T
    encoder_bias = tensors["b_enc"]
    decoder = tensors["W_dec"]
    decoder_bias = tensors["b_dec"]
    if config["normalize_activations"] == "expected_average_only_in":
        scale = config["norm_scaling_factor"]
        encoder, decoder, decoder_bias = encoder * scale, decoder / scale, decoder_bias / scale
    if config["architecture"] == "topk" and config.get("rescale_acts_by_decoder_norm"):
        norms = np.linalg.norm(tensors["W_dec"], axis=1, keepdims=True) / config.get("norm_scaling_factor", 1)
        encoder = encoder * norms
        encoder_bias = encoder_bias * norms[:, 0]
        decoder = decoder / np.maximum(norms, 1e-30)
    centres = bool((config.get("model_from_pretrained_kwargs") or {}).get("center_writing_weights"))
    return build_autoencoder(
        encoder,
        encoder_bias,
        decoder,
        decoder_bias,
        config["k"] if config["architecture"] == "topk" else None,
        tensors["threshold"] if config["architecture"] == "jumprelu" else 0.0,
        config.get("apply_b_dec_to_input", True),
        **{"centres": centres, **NORMALISATIONS[config["normalize_activations"]]},
    )


def _read_config(directory: SaeDirectory) -> dict[str, Any]:
    """Return the config as a flat dict with the keys of SAELens 6."""
    stored_config = directory.read_json(CONFIG)
    config = {**stored_config, **(stored_config.get("metadata") or {}), **directory.settings}
    config.setdefault("hook_name", config.get("hook_point"))
    activation = config.get("activation_fn_str") or config.get("activation_fn")
    options = config.get("activation_fn_kwargs") or {}
    if activation == "topk":
        config |= {"architecture": "abstopk" if options.get("signed") else "topk", "k": options["k"]}
    elif activation not in (None, "relu"):
        raise directory.make_unsupported_error(f"the activation {activation}")
    scaling = config.get("normalize_activations")
    config["normalize_activations"] = "expected_average_only_in" if scaling is True else scaling or "none"
    supported_values = {
        "architecture": ("standard", "topk", "jumprelu"),
        "reshape_activations": ("none",),
        "normalize_activations": tuple(NORMALISATIONS),
    }
    for key, values in supported_values.items():
        if config.setdefault(key, values[0]) not in values:
            raise directory.make_unsupported_error(f"{key} = {json.dumps(config[key])}")
    if config["normalize_activations"] != "expected_average_only_in":
        config.pop("norm_scaling_factor", None)
    elif not config.get("norm_scaling_factor"):
        raise UserError(
            f'{directory.address}: normalize_activations = "expected_average_only_in" needs a scale that it '
            f'lacks: name the SAE as RELEASE:SAE_ID, or add "norm_scaling_factor" to its {CONFIG}'
        )
    return config
