"""The arrays that training updates, and the interface through which a dictionary type interprets them."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import ClassVar

import numpy as np
from flax import struct
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, PRNGKeyArray

from sae_jax.runtime.sharding import MODEL
from sae_jax.sae.autoencoder import Autoencoder
from sae_jax.sae.kernels import TokenVectors
from sae_jax.sae.update import EncoderForm

type InputMap = Float[Array, "input_width input_width"]


class SiteStatistics(struct.PyTreeNode):
    """Measured on one site's activations when training starts."""

    mean: Float[Array, " width"]
    deviation: Float[Array, ""]
    max_norm: Float[Array, ""]
    """The token mask's threshold."""

    @classmethod
    def from_sample(cls, sample: Float[np.ndarray, "tokens width"], max_norm: float) -> SiteStatistics:
        mean = sample.mean(0, dtype=np.float64).astype(np.float32)
        deviation = np.sqrt(np.square(sample - mean, dtype=np.float64).mean()).astype(np.float32)
        return cls(mean, deviation, np.float32(max_norm))  # type: ignore[arg-type]

    def scale_activations(self, x: TokenVectors) -> TokenVectors:
        """Centre `x`, and scale it to a variance of 1 per coordinate, on average."""
        return (x - self.mean[None]) / self.deviation


class Parameters(struct.PyTreeNode):
    """They act on scaled activations."""

    decoder: Float[Array, "latents target_width"]
    encoder_weights: Float[Array, "latents input_width"]
    """The encoder's own weights. `EncoderForm` composes the encoder from them."""
    encoder_bias: Float[Array, " latents"]
    decoder_bias: Float[Array, " target_width"]
    input_map: InputMap | None = None
    """A linear map of the input that all latents share, for a dictionary type that has one."""
    thresholds: Float[Array, " latents"] | None = None
    """Each latent's offset from the batch threshold, for an SAE type that learns them."""


PARAMETER_SPECS = Parameters(P(MODEL), P(MODEL), P(MODEL), P(), P(), P(MODEL))  # type: ignore[arg-type]


@dataclasses.dataclass(frozen=True)
class DictionaryType(abc.ABC):
    """A parameterisation. The loss, the kernels and the optimiser assume nothing beyond this interface."""

    encoder_form: ClassVar[EncoderForm]
    has_input_map: ClassVar[bool] = False

    def calibrate_input_map(
        self, scaled_inputs: Float[np.ndarray, "tokens input_width"]
    ) -> Float[np.ndarray, "input_width input_width"] | None:
        """Return the initial shared map if `has_input_map`. It runs on the host."""
        return None

    @abc.abstractmethod
    def initialise_parameters(
        self, key: PRNGKeyArray, shape: tuple[int, int, int], input_map: InputMap | None
    ) -> Parameters:
        """`shape` is the latent count, the input width and the target width. Decoder rows have unit norm."""

    @abc.abstractmethod
    def fold_parameters(
        self,
        parameters: Parameters,
        statistics: Sequence[SiteStatistics],
        batch_threshold: Float[Array, ""] | None,
        k: int,
    ) -> Autoencoder:
        """Return the weights that compute the same function on unscaled activations."""
