"""Summarises the text pieces and Unicode scripts on which a feature fires."""

import collections
import unicodedata
from typing import Any

import numpy as np
import scipy.sparse

from sae_jax.probing.encoded import EncodedBatch

TOP_PIECE_COUNT = 5


class ActivationMass:
    """Each feature's activation mass by piece of text: a token, widened to whole characters."""

    def __init__(self, latent_count: int) -> None:
        self._piece_indices: dict[str, int] = {}
        self._mass = scipy.sparse.csr_array((latent_count, 0))

    def add(self, encoded: EncodedBatch, sae_index: int) -> None:
        pieces = [encoded.pieces[token].strip() for token in encoded.display_tokens]
        piece_indices = [self._piece_indices.setdefault(piece, len(self._piece_indices)) for piece in pieces]
        is_piece = scipy.sparse.csr_array(
            (np.ones(len(piece_indices)), (np.arange(len(piece_indices)), piece_indices)),
            (len(piece_indices), len(self._piece_indices)),
        )
        self._mass.resize(self._mass.shape[0], len(self._piece_indices))
        self._mass += encoded.codes[sae_index].T @ is_piece

    def describe(self, features: list[int]) -> list[dict[str, Any]]:
        pieces, mass = list(self._piece_indices), self._mass
        scripts, descriptions = [get_script(piece) for piece in pieces], []
        for feature in features:
            span = slice(*mass.indptr[feature : feature + 2])
            fractions = dict(
                zip(
                    mass.indices[span].tolist(),
                    (mass.data[span] / mass.data[span].sum()).tolist(),
                    strict=True,
                )
            )
            by_script: dict[str, float] = collections.defaultdict(float)
            for piece_index, fraction in fractions.items():
                by_script[scripts[piece_index]] += fraction
            top_indices = sorted(fractions, key=fractions.__getitem__, reverse=True)[:TOP_PIECE_COUNT]
            descriptions.append(
                {
                    "scripts": {
                        name: round(by_script[name], 3)
                        for name in sorted(by_script, key=by_script.__getitem__, reverse=True)
                    },
                    "top_pieces": [pieces[piece_index] for piece_index in top_indices],
                    "top_piece_share": round(fractions[top_indices[0]], 3),
                }
            )
        return descriptions


def get_script(piece: str) -> str:
    """Return the script of the first letter in `piece`: the first word of its Unicode name."""
    letter = next(
        (character for character in unicodedata.normalize("NFKC", piece) if character.isalpha()), None
    )
    if letter is None:
        return "digit" if any(character.isdigit() for character in piece) else "symbol"
    name = unicodedata.name(letter, "other").replace("-", " ").split()[0].lower()
    return "han" if name in ("cjk", "ideographic") else name
