"""TopK (Gao et al. 2024): each token keeps its k largest activations. The other types change parts of it."""

import dataclasses
from typing import ClassVar, NamedTuple

from jaxtyping import Array, Bool, Float

from sae_jax.sae.kernels import EntryMask, Values


class Candidates(NamedTuple):
    """Each token's candidate latents, with the largest score first."""

    scores: Values
    """Pre-activations less the latents' thresholds. Those below 0, and those of masked tokens, are 0."""
    thresholds: Values | None
    mask: Bool[Array, " tokens"]
    axis: str | None
    """Over which the latents are split, when on a mesh."""


class Selection(NamedTuple):
    values: Values
    support: EntryMask
    """The candidates that have a value or a gradient. The sparse products skip the others."""
    batch_threshold: Float[Array, ""] | None = None
    """The threshold that this batch's activations had to exceed."""
    penalty: Float[Array, ""] | float = 0.0


@dataclasses.dataclass(frozen=True)
class TopK:
    k: int
    capacity_factor: ClassVar[int] = 1
    has_batch_threshold: ClassVar[bool] = False
    learns_thresholds: ClassVar[bool] = False

    @property
    def capacity(self) -> int:
        """The number of a token's candidates in training, which keeps the products sparse."""
        return self.capacity_factor * self.k

    def select_active(self, candidates: Candidates) -> Selection:
        """Differentiated with respect to `batch.scores` and `batch.thresholds`."""
        return Selection(candidates.scores, candidates.scores > 0)

    def get_prefix_sizes(self, latent_count: int) -> tuple[int, ...]:
        """Return the ascending sizes of the proper prefixes of latents that must reconstruct the target."""
        return ()
