"""The files of dictionary_learning, which SAEBench's SAEs are in."""

import re

from sae_jax.sae.autoencoder import Autoencoder
from sae_jax.sae.formats.directories import SaeDirectory
from sae_jax.sae.formats.tensors import Tensors, build_autoencoder
from sae_jax.sae.record import Origin, get_hub_name

CONFIG, WEIGHTS = "config.json", ("ae.pt",)
CLASSES = ("AutoEncoderTopK", "AutoEncoder", "BatchTopKSAE", "MatryoshkaBatchTopKSAE", "JumpReluAutoEncoder")


def read_origin(directory: SaeDirectory) -> tuple[Origin, dict[str, str]]:
    config = directory.read_json(CONFIG)
    trainer, buffer = config["trainer"], config.get("buffer") or {}
    if trainer["dict_class"] not in CLASSES:
        raise directory.make_unsupported_error(f"dict_class = {trainer['dict_class']}")
    if not re.match("resid_post|$", trainer.get("submodule_name") or "") or buffer.get("io", "out") != "out":
        raise directory.make_unsupported_error(
            f"reading {buffer.get('io', 'out')}put of {trainer.get('submodule_name')}"
        )
    return Origin(get_hub_name(trainer.get("lm_name")), trainer.get("layer"), buffer.get("ctx_len")), {}


def build_weights(directory: SaeDirectory, tensors: Tensors) -> Autoencoder:
    trainer = directory.read_json(CONFIG)["trainer"]
    if "W_enc" in tensors:
        encoder, encoder_bias, decoder = tensors["W_enc"].T, tensors["b_enc"], tensors["W_dec"]
    else:
        encoder = tensors["encoder.weight"]
        encoder_bias = tensors["encoder.bias"]
        decoder = tensors["decoder.weight"].T
    parameters = (encoder, encoder_bias, decoder, tensors["bias" if "bias" in tensors else "b_dec"])
    # Its TopK SAEs store a threshold too, and do not encode with it.
    if trainer["dict_class"] == "AutoEncoderTopK":
        return build_autoencoder(*parameters, k=trainer["k"])
    threshold = 0.0 if trainer["dict_class"] == "AutoEncoder" else tensors["threshold"]
    return build_autoencoder(
        *parameters, threshold=threshold, subtracts_bias=trainer["dict_class"] != "JumpReluAutoEncoder"
    )
