"""Texts as one flat table of tokens, with each SAE's codes on them."""

import dataclasses
import functools

import numpy as np
import scipy.sparse
from jaxtyping import Bool, Float, Int


@dataclasses.dataclass(frozen=True)
class EncodedBatch:
    """Each text is one segment that starts with BOS, or several if it is longer than the context."""

    texts: list[str]
    text_indices: Int[np.ndarray, " tokens"]
    """Each token's index in `texts`."""
    ids: Int[np.ndarray, " tokens"]
    positions: Int[np.ndarray, " tokens"]
    ends: Int[np.ndarray, " tokens"]
    """The character of its text at which each token ends."""
    activations: Float[np.ndarray, "sites tokens width"]
    mask: Bool[np.ndarray, "sites tokens"]
    codes: list[scipy.sparse.csr_array]
    """For each site, [tokens, latents], and empty on masked tokens."""
    scales: Float[np.ndarray, "sites tokens"]
    """1, unless the SAE rescales each token."""
    entry: Float[np.ndarray, "tokens width"]
    """The residual stream from which the first site can be edited."""
    blocks_run: int
    """The number of blocks before `entry`."""

    def drop_activations(self) -> EncodedBatch:
        """Keep the tokens and codes, which take a small part of the memory."""
        return dataclasses.replace(
            self, activations=self.activations[..., :0].copy(), entry=self.entry[:, :0].copy()
        )

    def get_scaled_codes(self, site_index: int) -> scipy.sparse.csr_array:
        """Return the codes times the token scales: each decoder row's coefficient in the model's units."""
        return scipy.sparse.diags_array(self.scales[site_index]).tocsr() @ self.codes[site_index]

    def find_firing_texts(
        self, site_index: int, token_mask: Bool[np.ndarray, " tokens"]
    ) -> scipy.sparse.csr_array:
        """Return whether each feature fires on any token of `token_mask`, with shape [texts, latents]."""
        return self._make_mean_matrix(token_mask) @ abs(self.codes[site_index]) > 0

    def pool_codes(self, site_index: int, pooling: str = "max") -> scipy.sparse.csr_array:
        """Return the codes max- or mean-pooled over each text, with shape [texts, latents]."""
        if pooling == "mean":
            return self._make_mean_matrix(self.mask[site_index]) @ self.codes[site_index]
        entries, latent_count = self.codes[site_index].tocoo(), self.codes[site_index].shape[1]
        cells, cell_indices = np.unique(
            self.text_indices[entries.row].astype(np.int64) * latent_count + entries.col, return_inverse=True
        )
        maxima = np.zeros(len(cells), np.float32)
        np.maximum.at(maxima, cell_indices, entries.data)
        return scipy.sparse.csr_array(
            (maxima, np.divmod(cells, latent_count)), (len(self.texts), latent_count)
        )

    def compute_mean_activations(self, site_index: int) -> Float[np.ndarray, "texts width"]:
        return self._make_mean_matrix(self.mask[site_index]) @ self.activations[site_index]

    @functools.cached_property
    def pieces(self) -> list[str]:
        """Each token's substring of its text. A multi-token character belongs to its first token."""
        starts = np.where(np.diff(self.text_indices, prepend=-1) == 0, np.roll(self.ends, 1), 0)
        spans = zip(self.text_indices.tolist(), starts.tolist(), self.ends.tolist(), strict=True)
        return [self.texts[text_index][start:end] for text_index, start, end in spans]

    @functools.cached_property
    def display_tokens(self) -> Int[np.ndarray, " tokens"]:
        """For each token, the index of the token whose piece contains its characters."""
        has_text = np.array([bool(piece) for piece in self.pieces]) | (
            np.diff(self.text_indices, prepend=-1) != 0
        )
        return np.maximum.accumulate(np.where(has_text, np.arange(len(has_text)), 0))

    def _make_mean_matrix(self, token_mask: Bool[np.ndarray, " tokens"]) -> scipy.sparse.csr_array:
        tokens = np.flatnonzero(token_mask)
        owners = self.text_indices[tokens]
        weights = 1 / np.bincount(owners)[owners].astype(np.float32)
        return scipy.sparse.csr_array((weights, (owners, tokens)), (len(self.texts), len(self.text_indices)))
