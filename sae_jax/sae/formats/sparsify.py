"""sparsify's files. The SAE's site is given only by the directory name."""

import json
import re

from sae_jax.sae.autoencoder import Autoencoder
from sae_jax.sae.formats.directories import SaeDirectory
from sae_jax.sae.formats.tensors import Tensors, build_autoencoder
from sae_jax.sae.record import Origin, get_hub_name

CONFIG, WEIGHTS = "cfg.json", ("sae.safetensors",)
COMPONENTS = {None: "resid_post", "mlp": "mlp_out", "attn": "attn_out", "self_attn": "attn_out"}
GEMMA2_NORM_MESSAGE = (
    "sparsify reads Gemma-2's attention and MLP before their output norms, which is not supported"
)


def read_origin(directory: SaeDirectory) -> tuple[Origin, dict[str, str]]:
    config = directory.read_json(CONFIG)
    for key, supported_value in {
        "activation": "topk",
        "transcode": False,
        "skip_connection": False,
        "signed": False,
    }.items():
        if config.get(key, supported_value) != supported_value:
            raise directory.make_unsupported_error(f"{key} = {json.dumps(config[key])}")
    if directory.parts[-1].endswith(("embed_tokens", "wte")):
        raise directory.make_unsupported_error(f"the hook {directory.parts[-1]}")
    name = directory.parts[-2 if re.fullmatch(r"seed\d+", directory.parts[-1]) else -1]
    hook = re.fullmatch(r"(?:\w+\.)?(?:layers|h)\.(\d+)(?:\.(.+))?", name)
    if hook and hook[2] not in COMPONENTS:
        raise directory.make_unsupported_error(f"the hook {hook[0]}")
    origin = Origin(
        get_hub_name(directory.settings.get("model_name")),
        hook and int(hook[1]),
        component=COMPONENTS[hook and hook[2]],
    )
    return origin, {} if origin.component == "resid_post" else {"gemma2": GEMMA2_NORM_MESSAGE}


def build_weights(directory: SaeDirectory, tensors: Tensors) -> Autoencoder:
    parameters = (tensors["encoder.weight"], tensors["encoder.bias"], tensors["W_dec"], tensors["b_dec"])
    return build_autoencoder(*parameters, k=directory.read_json(CONFIG)["k"])
