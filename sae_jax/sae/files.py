"""Finds, loads and saves SAEs. They are saved in SAELens's format, plus sae_jax.json."""

import dataclasses
import json
from types import ModuleType
from typing import Any

import jax
import numpy as np
import safetensors.numpy
from etils import epath
from flax.core import FrozenDict
from safetensors import SafetensorError

from sae_jax.errors import UserError, get_first_line
from sae_jax.runtime import files
from sae_jax.runtime.fingerprints import FULL_HASH_VERSION, fingerprint_values
from sae_jax.sae.formats import FORMATS, saelens
from sae_jax.sae.formats.directories import SaeDirectory, list_directories
from sae_jax.sae.formats.tensors import read_tensors
from sae_jax.sae.record import REFERENCE_CODES_SCHEMA, Origin, ReferenceCodes
from sae_jax.sae.sae import Sae

RECORD = "sae_jax.json"
CONFIGS = (RECORD, saelens.CONFIG, "config.json")


@dataclasses.dataclass(frozen=True)
class LazySae:
    """An SAE whose weights have been neither fetched nor read."""

    directory: SaeDirectory
    format: ModuleType
    origin: Origin
    reference_codes: ReferenceCodes | None
    incompatibilities: dict[str, str]

    def compute_fingerprint(self, version: int) -> str:
        weights = self.directory.fingerprint(self.directory.find_first_name(self.format.WEIGHTS), version)
        if version < FULL_HASH_VERSION:
            return weights
        configs = [
            self.directory.fingerprint(name, version) for name in CONFIGS if name in self.directory.names
        ]
        # Some formats take their site from the directory's name, or their scale from the registry.
        return fingerprint_values(
            weights, configs, self.origin.layer, self.origin.component, dict(self.directory.settings)
        )

    def load(self) -> Sae:
        name = self.directory.find_first_name(self.format.WEIGHTS)
        try:
            weights = self.format.build_weights(self.directory, read_tensors(self.directory.fetch(name)))
        except UserError:
            raise
        except (SafetensorError, KeyError, ValueError) as error:
            raise UserError(
                f"{self.directory.address}/{name} does not hold a whole SAE: {get_first_line(error)}"
            ) from error
        if RECORD in self.directory.names and (weights.centres or weights.rescales):
            raise UserError(
                f"{self.directory.address}: its config centres or rescales tokens, but it was not trained so"
            )
        neuronpedia = self.directory.settings.get("neuronpedia")
        address = self.directory.address if RECORD in self.directory.names else None
        return Sae(
            weights,
            self.origin,
            self.reference_codes,
            FrozenDict(self.incompatibilities),
            neuronpedia,
            address,
        )


def find_saes(address: epath.PathLike, layer: int | None = None) -> list[LazySae]:
    """Return the SAEs at or below `address`, sorted by layer.

    `layer` filters them, or sets the layer of a single SAE whose files name none.
    """
    markers = {name for file_format in FORMATS for name in file_format.WEIGHTS}
    lazy_saes = [_make_lazy_sae(directory) for directory in list_directories(str(address), markers)]
    if not lazy_saes:
        raise UserError(
            f"no SAE at {address}: give a run's directory, an SAE's, hf://OWNER/NAME or RELEASE:SAE_ID"
        )
    if layer is not None and [lazy_sae.origin.layer for lazy_sae in lazy_saes] == [None]:
        return [
            dataclasses.replace(lazy_saes[0], origin=dataclasses.replace(lazy_saes[0].origin, layer=layer))
        ]
    if layer not in (None, *(layers := dict.fromkeys(lazy_sae.origin.layer for lazy_sae in lazy_saes))):
        raise UserError(f"{address} has no SAE for layer {layer}, only for {', '.join(map(str, layers))}")
    return sorted(
        (lazy_sae for lazy_sae in lazy_saes if layer in (None, lazy_sae.origin.layer)),
        key=lambda lazy_sae: lazy_sae.origin.layer or 0,
    )


def load_sae(path: epath.PathLike, layer: int | None = None) -> Sae:
    """Load an SAE by directory, Hub address or SAELens name. `layer` selects one of several."""
    lazy_saes = find_saes(path, layer)
    if len(lazy_saes) > 1:
        names = ", ".join(lazy_sae.directory.parts[-1] for lazy_sae in lazy_saes[:30])
        raise UserError(f"{path} holds several SAEs ({names}): give a layer, or one SAE's directory")
    return lazy_saes[0].load()


def save_sae(sae: Sae, directory: epath.Path) -> None:
    weights, origin = jax.tree.map(np.asarray, sae.weights), sae.origin
    tensors = {
        "W_enc": weights.encoder.T,
        "b_enc": weights.encoder_bias,
        "W_dec": weights.decoder,
        "b_dec": weights.decoder_bias,
    }
    # With unit rows this changes no code, and SAEDashboard refuses a TopK SAE without it.
    is_unit = bool(np.allclose(np.linalg.norm(weights.decoder, axis=1), 1, rtol=0, atol=1e-5))
    architecture_settings: dict[str, Any] = {
        "architecture": "topk",
        "k": weights.k,
        "rescale_acts_by_decoder_norm": is_unit,
    }
    if weights.threshold is not None:
        architecture_settings, tensors["threshold"] = {"architecture": "jumprelu"}, weights.threshold
    # safetensors writes an array's buffer, and ignores its strides.
    contiguous_tensors = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    metadata = {
        # Below version 6, SAELens would read the old flat layout.
        "sae_lens_version": "6.0.0",
        "model_name": origin.model,
        "hook_name": None if origin.layer is None else f"blocks.{origin.layer}.hook_{origin.component}",
        "context_size": origin.context,
        "prepend_bos": True,
        "model_from_pretrained_kwargs": {"center_writing_weights": False},
    }
    fixed_settings = {
        "apply_b_dec_to_input": True,
        "normalize_activations": "none",
        "reshape_activations": "none",
    }
    sizes = {"d_in": weights.decoder.shape[1], "d_sae": sae.latent_count, "dtype": "float32", "device": "cpu"}
    record = {
        "origin": origin.to_json(),
        "probe": sae.reference_codes and REFERENCE_CODES_SCHEMA.write(sae.reference_codes),
    }
    files.write_json(directory / RECORD, {"format_version": files.FORMAT_VERSION, **record})
    files.write_json(
        directory / saelens.CONFIG, {**sizes, **architecture_settings, **fixed_settings, "metadata": metadata}
    )
    # Written last, because the weights file marks the directory as an SAE's.
    files.write_bytes(directory / saelens.WEIGHTS[0], safetensors.numpy.save(contiguous_tensors))


def _make_lazy_sae(directory: SaeDirectory) -> LazySae:
    sae_format = next(file_format for file_format in FORMATS if directory.names & set(file_format.WEIGHTS))
    try:
        origin, incompatibilities = sae_format.read_origin(directory)
    except KeyError as error:
        raise UserError(f"{directory.address}: its config has no {json.dumps(error.args[0])}") from error
    if RECORD not in directory.names:
        return LazySae(directory, sae_format, origin, None, incompatibilities)
    record = directory.read_json(RECORD)
    recorded_origin = Origin.from_json(record["origin"])
    if (recorded_origin.layer, recorded_origin.component) != (origin.layer, origin.component):
        raise UserError(
            f"{directory.address}: {saelens.CONFIG} says layer {origin.layer} ({origin.component}), "
            f"but the SAE was trained on layer {recorded_origin.layer} ({recorded_origin.component})"
        )
    return LazySae(
        directory,
        sae_format,
        recorded_origin,
        record["probe"] and ReferenceCodes.from_lists(**REFERENCE_CODES_SCHEMA.read(record["probe"])),
        incompatibilities,
    )
