"""llm-jp-sae's files. Each token is scaled to unit norm outside them, and their layers count from 1."""

from sae_jax.errors import UserError
from sae_jax.sae.autoencoder import Autoencoder
from sae_jax.sae.formats.directories import SaeDirectory
from sae_jax.sae.formats.tensors import Tensors, build_autoencoder
from sae_jax.sae.record import Origin

CONFIG, WEIGHTS = "config.json", ("sae.pth", "model.safetensors")


def read_origin(directory: SaeDirectory) -> tuple[Origin, dict[str, str]]:
    _read_k(directory)
    layer = directory.search_path(r"(?:^|[-_])(?:layer|l)_?(\d+)(?:$|[-_])")
    if layer and not int(layer[1]):
        raise directory.make_unsupported_error("layer 0, which llm-jp-sae counts as the embedding,")
    return Origin(None, layer and int(layer[1]) - 1), {}


def build_weights(directory: SaeDirectory, tensors: Tensors) -> Autoencoder:
    decoder = tensors["W_dec"] if "W_dec" in tensors else tensors["decoder.weight"].T
    parameters = (tensors["encoder.weight"], tensors["encoder.bias"], decoder, tensors["b_dec"])
    return build_autoencoder(*parameters, k=_read_k(directory), rescales="unit_norm")


def _read_k(directory: SaeDirectory) -> int:
    if CONFIG in directory.names:
        if "k" not in (config := directory.read_json(CONFIG)):
            raise UserError(f"{directory.address} is not an SAE: its {CONFIG} has no k")
        return config["k"]
    if k_match := directory.search_path(r"(?:^|[-_])k_?(\d+)(?:$|[-_])"):
        return int(k_match[1])
    raise UserError(f'{directory.address} does not say its k: put a {CONFIG} like {{"k": 32}} in it')
