"""Gemma Scope's files (Lieberum et al. 2024): JumpReLU, with the layer and the model in the path."""

from sae_jax.sae.autoencoder import Autoencoder
from sae_jax.sae.formats.directories import SaeDirectory
from sae_jax.sae.formats.tensors import Tensors, build_autoencoder
from sae_jax.sae.record import Origin

WEIGHTS = ("params.npz",)
COMPONENTS = {"res": "resid_post", "mlp": "mlp_out"}


def read_origin(directory: SaeDirectory) -> tuple[Origin, dict[str, str]]:
    release = directory.search_path(r"gemma-scope-(\d+b)-(pt|it)-([a-z]+)", levels=7)
    layer = directory.search_path(r"^layer_(\d+)$|^embedding$")
    site = release[3] if release else "res"
    if site not in COMPONENTS or (layer and not layer[1]):
        raise directory.make_unsupported_error(
            f"Gemma Scope's site {site if site not in COMPONENTS else 'embedding'}"
        )
    model = release and f"google/gemma-2-{release[1]}{'-it' * (release[2] == 'it')}"
    return Origin(model, layer and int(layer[1]), component=COMPONENTS[site]), {}


def build_weights(directory: SaeDirectory, tensors: Tensors) -> Autoencoder:
    parameters = (tensors["W_enc"].T, tensors["b_enc"], tensors["W_dec"], tensors["b_dec"])
    return build_autoencoder(*parameters, threshold=tensors["threshold"], subtracts_bias=False)
