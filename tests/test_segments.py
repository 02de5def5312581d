"""Texts packed with shared prefixes give the same activations as unpacked texts."""

import numpy as np
import pytest
from tiny import documents

from sae_jax.probing.segments import pack_segments, sort_by_prefix


@pytest.mark.parametrize("seed", range(5))
def test_packed_tokens_have_correct_prefix(seed):
    rng = np.random.default_rng(seed)
    texts = [[9, *rng.integers(3, size=rng.integers(12))] for _ in range(600)]
    ids, positions = np.concatenate(texts), np.concatenate([range(len(text)) for text in texts])
    order, shared_lengths = sort_by_prefix(ids, positions)
    assert sorted(order) == list(range(len(ids)))
    ids, positions, covered = ids[order], positions[order], []
    for chunk in pack_segments(positions, shared_lengths, 32):
        for token, row, column in zip(range(len(ids))[chunk.covered], *chunk.cells, strict=True):
            prefix_indices = chunk.tokens[row, : column + 1]
            id_by_position = dict(zip(positions[prefix_indices], ids[prefix_indices], strict=True))
            assert positions[prefix_indices[-1]] == positions[token]
            assert [id_by_position[n] for n in range(positions[token] + 1)] == ids[
                token - positions[token] : token + 1
            ].tolist()
            covered.append((chunk.covered.start, row, column))
    assert len(covered) == len(ids) > 1.5 * len(set(covered))


def test_lens_activations_match_unpacked_model(lens):
    texts = [text[:12] for text in documents(30, "ab", seed=2)] + ["a", "ab", "ab"]
    _, token_mask = lens.model.tokens(texts)
    expected = np.asarray(lens.model.read(texts, 1))[token_mask]
    np.testing.assert_allclose(lens.encode(texts).activations[0], expected, atol=1e-4)
