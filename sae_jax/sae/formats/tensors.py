"""Reads tensors from SAE files, and converts them to an `Autoencoder`."""

import importlib
import pickle
import zipfile
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors.numpy
from etils import epath
from jaxtyping import Float

from sae_jax.errors import UserError, get_first_line
from sae_jax.runtime import files
from sae_jax.sae.autoencoder import INITIAL_CAPACITY, Autoencoder

type Tensors = Mapping[str, Float[np.ndarray, "..."]]


def read_tensors(path: epath.Path) -> Tensors:
    local_path = files.get_local_copy(str(path))
    if path.suffix == ".safetensors":
        tensors = safetensors.numpy.load_file(local_path)
    elif path.suffix == ".npz":
        try:
            with np.load(local_path) as archive:
                tensors = dict(archive)
        except (zipfile.BadZipFile, EOFError) as error:
            raise ValueError(get_first_line(error)) from error
    else:
        tensors = _load_torch_tensors(local_path)
    return {name: np.asarray(tensor, np.float32) for name, tensor in tensors.items()}


def build_autoencoder(
    encoder: Float[np.ndarray, "latents width"],
    encoder_bias: Float[np.ndarray, " latents"],
    decoder: Float[np.ndarray, "latents width"],
    decoder_bias: Float[np.ndarray, " width"],
    k: int | None = None,
    threshold: Float[np.ndarray, " #latents"] | float = 0.0,
    subtracts_bias: bool = True,
    **normalisation: Any,
) -> Autoencoder:
    """TopK if `k` is given, and else JumpReLU."""
    if not encoder.shape == decoder.shape == encoder_bias.shape + decoder_bias.shape:
        raise ValueError(
            f"the shapes do not agree: encoder {encoder.shape}, decoder {decoder.shape}, "
            f"biases {encoder_bias.shape} and {decoder_bias.shape}"
        )
    if k is not None and not 0 < k <= len(decoder):
        raise ValueError(f"k is {k}, with {len(decoder)} latents")
    if not subtracts_bias:
        encoder_bias = encoder_bias + np.einsum("md,d->m", encoder, decoder_bias, dtype=np.float64)
    arrays: list[Any] = [
        np.ascontiguousarray(array, np.float32) for array in (encoder, encoder_bias, decoder, decoder_bias)
    ]
    thresholds: Any = None if k else np.full(len(decoder), threshold, np.float32)
    return Autoencoder(
        arrays[0], arrays[1], arrays[2], arrays[3], int(k or INITIAL_CAPACITY), thresholds, **normalisation
    )


def _load_torch_tensors(path: str) -> dict[str, Any]:
    try:
        torch = importlib.import_module("torch")
    except ImportError as error:
        raise UserError(
            f"{path} needs the pickles extra: run pip install '.[pickles]' in the clone"
        ) from error
    try:
        state_dict = torch.load(path, map_location="cpu", weights_only=True)
        return {name: tensor.detach().float().numpy() for name, tensor in state_dict.items()}
    except (pickle.UnpicklingError, RuntimeError, EOFError, AttributeError) as error:
        raise UserError(
            f"{path} is damaged or holds more than weights, and no pickled code is run"
        ) from error
