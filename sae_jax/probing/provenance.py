"""The origin of activations, propagated from a model through harvested files to an SAE."""

import dataclasses
from collections.abc import Sequence
from typing import Self

import numpy as np
from etils import epath
from jax.sharding import Mesh
from jaxtyping import Float

from sae_jax.data.hashes import DataHashes
from sae_jax.data.split import TOKEN_DIRECTORY
from sae_jax.errors import UserError
from sae_jax.models.source import ModelSource
from sae_jax.probing.activations import Reader, read_token_activations
from sae_jax.runtime import files
from sae_jax.runtime.fingerprints import FULL_HASH_VERSION, fingerprint_file
from sae_jax.sae.autoencoder import Autoencoder
from sae_jax.sae.record import REFERENCE_TEXT, REFERENCE_TOKEN_COUNT, Origin, ReferenceCodes
from sae_jax.sae.sae import Sae

HELD_OUT_SUFFIX = "_held_out"


@dataclasses.dataclass(frozen=True)
class Provenance:
    origin: Origin = dataclasses.field(default_factory=Origin)
    reference_activations: Float[np.ndarray, "tokens width"] | None = None
    source_hashes: DataHashes = dataclasses.field(default_factory=DataHashes)
    """A harvest of format 1 or 2 knows which documents it read, but not which rows are theirs."""

    @classmethod
    def from_model(cls, source: ModelSource, reader: Reader, context: int, mesh: Mesh) -> list[Self]:
        """Return one provenance per site of `reader`."""
        tokens = _get_reference_tokens(source)
        fingerprints = (source.fingerprint, source.tokenizer_fingerprint)
        return [
            cls(
                Origin(
                    source.name,
                    site.layer,
                    context,
                    None,
                    *fingerprints,
                    tuple(tokens),
                    site.component.name.lower(),
                    source.bos,
                ),
                activations,
            )
            for site, activations in zip(
                reader.sites, read_token_activations(reader, tokens, mesh), strict=True
            )
        ]

    @classmethod
    def from_files(cls, train: Sequence[epath.Path], held_out: Sequence[epath.Path]) -> Self:
        """Read the sidecar files that `harvest` wrote for these .npy files, if there are any."""
        provenances = {
            path: provenance for path in (*train, *held_out) if (provenance := cls._read_sidecar(path))
        }
        if (
            len(
                {
                    (
                        provenance.origin.model_fingerprint,
                        provenance.origin.layer,
                        provenance.origin.component,
                    )
                    for provenance in provenances.values()
                }
            )
            > 1
        ):
            sources = (
                f"{path} holds {provenance.origin.site_name} of {provenance.origin.model}"
                for path, provenance in provenances.items()
            )
            raise UserError(f"the .npy files are of different sites: {'; '.join(sources)}")
        source_hashes = DataHashes()
        for path in provenances.keys() & set(train):
            source_hashes |= provenances[path].source_hashes
        return dataclasses.replace(next(iter(provenances.values()), cls()), source_hashes=source_hashes)

    def save_sidecar(self, path: epath.Path) -> None:
        assert self.reference_activations is not None
        record = {
            "format_version": files.FORMAT_VERSION,
            "fingerprint": fingerprint_file(path),
            "origin": self.origin.to_json(),
            "probe_activations": self.reference_activations.tolist(),
        }
        files.write_json(path.with_suffix(".json"), record)

    def build_sae(self, weights: Autoencoder, **origin: object) -> Sae:
        reference_codes = (
            None
            if self.reference_activations is None
            else ReferenceCodes.from_activations(weights, self.reference_activations)
        )
        return Sae(weights, dataclasses.replace(self.origin, **origin), reference_codes)  # type: ignore[arg-type]

    def check_sae(self, sae: Sae, name: str) -> None:
        """Raise if `sae` was trained on another site, model or tokenizer than these activations."""
        data_origin, sae_origin = self.origin, sae.origin
        mismatch = (
            f"the SAE {name} was trained on {sae_origin.site_name} of {sae_origin.model}, "
            f"and does not fit {data_origin.site_name} of {data_origin.model}"
        )
        if None not in (data_origin.layer, sae_origin.layer) and (
            data_origin.layer,
            data_origin.component,
        ) != (
            sae_origin.layer,
            sae_origin.component,
        ):
            raise UserError(mismatch)
        if sae.reference_codes is None or self.reference_activations is None:
            return
        if data_origin.bos != sae_origin.bos:
            raise UserError(
                f"{mismatch}: its rows start with token {sae_origin.bos}, and these with {data_origin.bos}"
            )
        if data_origin.reference_tokens != sae_origin.reference_tokens:
            raise UserError(f"{mismatch}: the tokenizers differ")
        sae.reference_codes.check_activations(sae.weights, self.reference_activations, mismatch)

    @classmethod
    def _read_sidecar(cls, path: epath.Path) -> Self | None:
        sidecar = path.with_suffix(".json")
        # A user's own file may have this name, and need not be JSON at all.
        if not sidecar.exists() or sidecar.is_dir() or b'"probe_activations"' not in sidecar.read_bytes():
            return None
        record = files.read_json(sidecar)
        if not isinstance(record, dict) or record.get("fingerprint") != fingerprint_file(
            path, version := record.get("format_version", 1)
        ):
            return None
        has_sources = version < FULL_HASH_VERSION and not path.stem.endswith(HELD_OUT_SUFFIX)
        return cls(
            Origin.from_json(record["origin"]),
            np.array(record["probe_activations"], np.float32),
            DataHashes.load(path.parent.parent / TOKEN_DIRECTORY) if has_sources else DataHashes(),
        )


def check_unseen_harvest(path: epath.Path, training_hashes: DataHashes) -> None:
    """Refuse a harvest of format 1 or 2 that holds training text, since its rows cannot be told apart."""
    if len(training_hashes.rows) or training_hashes.leading_rows:
        return
    documents = Provenance.from_files([path], []).source_hashes.documents
    if seen_count := int(training_hashes.has_documents(documents.tolist()).sum()):
        raise UserError(
            f"{path} holds {seen_count:,} documents that the SAE was trained on, and an earlier release "
            "did not record their rows: run harvest again, or give the text as data.held_out"
        )


def _get_reference_tokens(source: ModelSource) -> list[int]:
    return [
        source.bos,
        *source.tokenise([REFERENCE_TEXT])[0][
            : min(REFERENCE_TOKEN_COUNT, source.architecture.max_context - 1)
        ],
    ]
