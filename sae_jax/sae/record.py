"""Metadata stored with an SAE: the origin of its inputs, and reference codes that identify them."""

import dataclasses
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from jaxtyping import Float

from sae_jax.errors import UserError
from sae_jax.runtime.schemas import Schema, StoredKey
from sae_jax.sae.autoencoder import Autoencoder
from sae_jax.sae.sites import DictionarySites

REFERENCE_TEXT = "The old river froze early in 1912, and nobody crossed it."
REFERENCE_TOKEN_COUNT, REFERENCE_LATENT_COUNT = 8, 8
REFERENCE_TOLERANCE = 0.08
"""Relative error. Above what bfloat16 changes, and below the change from one layer to the next."""
ORIGIN_SCHEMA = Schema(
    "the origin in sae_jax.json",
    {
        "model": StoredKey("model"),
        "layer": StoredKey("layer"),
        "context": StoredKey("context"),
        "max_norm": StoredKey("max_norm"),
        "model_fingerprint": StoredKey("model_fingerprint"),
        "tokenizer_fingerprint": StoredKey("tokenizer_fingerprint"),
        "probe_tokens": StoredKey("reference_tokens"),
        "component": StoredKey("component", since_version=2),
        "bos": StoredKey("bos", since_version=3),
        "sites": StoredKey("sites", since_version=3),
    },
)
REFERENCE_CODES_SCHEMA = Schema(
    "the probe in sae_jax.json", {"latents": StoredKey("latents"), "values": StoredKey("values")}
)


@dataclasses.dataclass(frozen=True)
class Origin:
    """The source of an SAE's input activations. Fields that a bare .npy file lacks are None."""

    model: str | None = None
    layer: int | None = None
    """The block, counted from 0."""
    context: int | None = None
    max_norm: float | None = None
    """The token mask drops activations above this norm."""
    model_fingerprint: str | None = None
    tokenizer_fingerprint: str | None = None
    reference_tokens: tuple[int, ...] | None = None
    component: str = "resid_post"
    """Or attn_out, mlp_out or resid_pre of that block."""
    bos: int | None = None
    """The token that started the training rows."""
    sites: DictionarySites[tuple[int, str]] | None = None
    """Each site's layer and component, of which `layer` and `component` are the first input's. None for an
    autoencoder, which reads and writes that site alone."""

    def to_json(self) -> dict[str, Any]:
        record = ORIGIN_SCHEMA.write(self)
        if sites := record.pop("sites"):
            record["sites"] = {"inputs": sites.inputs, "targets": sites.targets}
        return record

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Origin:
        """Formats 1 and 2 have the BOS only as the first of `reference_tokens`."""
        fields = ORIGIN_SCHEMA.read(record)
        tokens = tuple(fields["reference_tokens"] or ()) or None
        if sites := fields.get("sites"):
            fields["sites"] = DictionarySites(sites["inputs"], sites["targets"]).map_sites(tuple)
        return cls(**{"bos": tokens and tokens[0], **fields, "reference_tokens": tokens})

    @property
    def site_name(self) -> str:
        return f"layer {self.layer}" + f" ({self.component})" * (self.component != "resid_post")


@dataclasses.dataclass(frozen=True)
class ReferenceCodes:
    """The largest pre-activations on each of `Origin.reference_tokens` after BOS, stored as `probe`."""

    latents: tuple[tuple[int, ...], ...]
    values: tuple[tuple[float, ...], ...]

    @classmethod
    def from_lists(cls, latents: list[list[int]], values: list[list[float]]) -> ReferenceCodes:
        """Tuples make it hashable, as the static part of a pytree must be."""
        return cls(tuple(map(tuple, latents)), tuple(map(tuple, values)))

    @classmethod
    def from_activations(
        cls, sae: Autoencoder, activations: Float[np.ndarray, "tokens width"]
    ) -> ReferenceCodes:
        scores = _compute_pre_activations(sae, activations)
        latents = np.argsort(-scores, axis=1)[:, :REFERENCE_LATENT_COUNT]
        return cls.from_lists(latents.tolist(), np.take_along_axis(scores, latents, axis=1).tolist())

    def check_activations(
        self, sae: Autoencoder, activations: Float[np.ndarray, "tokens width"], mismatch: str
    ) -> None:
        actual_values = np.take_along_axis(
            _compute_pre_activations(sae, activations), np.array(self.latents), axis=1
        )
        error = np.linalg.norm(actual_values - self.values) / np.linalg.norm(self.values)
        if not error <= REFERENCE_TOLERANCE:
            raise UserError(f"{mismatch}: its reference codes differ by {error:.0%}")


def get_common_bos(origins: Iterable[Origin]) -> int | None:
    """Return the BOS of SAEs that read the same rows, or None if none of them recorded one."""
    tokens = sorted({origin.bos for origin in origins if origin.bos is not None})
    if len(tokens) > 1:
        raise UserError(
            f"the SAEs were trained with different BOS tokens, {tokens}: use them in separate runs"
        )
    return tokens[0] if tokens else None


def get_hub_name(model: str | None) -> str | None:
    """Map TransformerLens's short model names to Hub names."""
    if model and re.fullmatch(r"qwen3-[\d.]+b", model):
        return f"Qwen/Qwen3-{model[6:].upper()}"
    if model and re.fullmatch(r"gemma-2-\d+b(-it)?", model):
        return f"google/{model}"
    return "openai-community/gpt2" if model == "gpt2-small" else model


def _compute_pre_activations(
    sae: Autoencoder, activations: Float[np.ndarray, "tokens width"]
) -> Float[np.ndarray, "tokens latents"]:
    """Pre-activations, so that a near tie in top-k cannot fail the check. Assumes no rescaling."""
    centred = activations - np.asarray(sae.decoder_bias)
    return centred @ np.asarray(sae.encoder).T + np.asarray(sae.encoder_bias)
