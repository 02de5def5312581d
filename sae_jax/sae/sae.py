"""The public SAE class: weights together with their origin."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from types import EllipsisType

import chex
import jax
import jax.numpy as jnp
from flax.core import FrozenDict
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from sae_jax.errors import UserError
from sae_jax.runtime.hardware import compute_einsum
from sae_jax.sae.autoencoder import Autoencoder
from sae_jax.sae.kernels import Codes, get_default_kernels
from sae_jax.sae.record import Origin, ReferenceCodes


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Sae:
    """A pytree whose leaves are its weights. It computes in float32, on Hugging Face's activations."""

    weights: Autoencoder
    origin: Origin = jax.tree.static()
    reference_codes: ReferenceCodes | None = jax.tree.static()
    incompatibilities: Mapping[str, str] = jax.tree.static(default_factory=FrozenDict)
    """Per incompatible model family, the error message that `check_model` raises."""
    neuronpedia: str | None = jax.tree.static(default=None)
    address: str | None = jax.tree.static(default=None)
    """The directory of an SAE that sae-jax trained, which locates its run and held-out text."""

    def __repr__(self) -> str:
        activation = f"k={self.weights.k}" if self.weights.threshold is None else "thresholds"
        site = f"{self.origin.site_name} of {self.origin.model}"
        return f"Sae({self.latent_count:,} latents, {activation}, {site})"

    @property
    def layer(self) -> int | None:
        return self.origin.layer

    @property
    def latent_count(self) -> int:
        return self.weights.decoder.shape[0]

    def check_width(self, width: int) -> None:
        if width != (expected_width := self.weights.decoder.shape[1]):
            raise UserError(
                f"the SAE reads activations of width {expected_width}, but these have width {width}"
            )

    def check_model(self, width: int, family: str) -> None:
        self.check_width(width)
        if self.layer is None:
            raise UserError("the SAE does not say which layer it reads: give `layer`, counted from 0")
        if family in self.incompatibilities:
            raise UserError(self.incompatibilities[family])

    def check_features(self, features: Iterable[int]) -> None:
        for feature in features:
            if not 0 <= feature < self.latent_count:
                raise UserError(
                    f"feature {feature} is out of range: this SAE has 0 to {self.latent_count - 1}"
                )

    def encode(
        self, activations: Float[ArrayLike, "*tokens width"], where: Bool[ArrayLike, "*tokens"] | bool = True
    ) -> Codes:
        """Return each token's active latents, and zeros for tokens where `where` is false.

        With no fixed k, the codes get the capacity that the busiest token needs. Under `jit` or `vmap` no
        shape can depend on the data, so there they get an entry for every latent.
        """
        x, weights = jnp.asarray(activations, jnp.float32), self.device_weights
        self.check_width(x.shape[-1])
        chex.assert_is_broadcastable(
            jnp.shape(where), x.shape[:-1], custom_message="where", exception_type=UserError
        )
        if weights.threshold is None:
            return _encode(weights, x, where)[0]
        codes, active_count = _encode(weights, x, where)
        if isinstance(active_count, jax.core.Tracer):
            values = jnp.where(jnp.broadcast_to(where, x.shape[:-1])[..., None], self.encode_dense(x), 0)
            return Codes(values, jnp.broadcast_to(jnp.arange(self.latent_count), values.shape))
        if (capacity := int(active_count)) <= weights.k:
            return codes
        # Powers of two, so that few capacities are compiled.
        return _encode(weights.replace(k=1 << (capacity - 1).bit_length()), x, where)[0]

    def encode_dense(self, activations: Float[ArrayLike, "*tokens width"]) -> Float[Array, "*tokens latents"]:
        x = jnp.asarray(activations, jnp.float32)
        self.check_width(x.shape[-1])
        return _encode_dense(self.device_weights, x)

    def decode(
        self,
        codes: Codes | Float[ArrayLike, "*tokens latents"],
        activations: Float[ArrayLike, "*tokens width"] | None = None,
    ) -> Float[Array, "*tokens width"]:
        """An SAE that centres or rescales each token needs the activations that were encoded."""
        if activations is None and (self.weights.centres or self.weights.rescales):
            raise UserError("this SAE centres or rescales each token, so decode needs the activations too")
        if isinstance(codes, Codes):
            _check_shape("codes.indices", codes.indices, jnp.shape(codes.values))
        else:
            _check_shape("dense codes", codes, (..., self.latent_count))
        if activations is not None:
            token_shape = jnp.shape(codes.values if isinstance(codes, Codes) else codes)[:-1]
            _check_shape("activations", activations, (*token_shape, self.weights.decoder.shape[1]))
        return _decode(self.device_weights, codes, activations)

    def compute_scales(self, activations: Float[ArrayLike, "*tokens width"]) -> Float[Array, "*tokens"]:
        """A feature adds its activation times this times its decoder row.

        It is 1 unless tokens are rescaled.
        """
        x = jnp.asarray(activations, jnp.float32)
        self.check_width(x.shape[-1])
        return _compute_scales(self.device_weights, x)

    @functools.cached_property
    def device_weights(self) -> Autoencoder:
        # Inside a trace, the copy would be a tracer, which must not outlive the trace in this cache.
        with jax.ensure_compile_time_eval():
            return jax.tree.map(jnp.asarray, self.weights)


def _check_shape(name: str, array: ArrayLike, shape: tuple[int | EllipsisType, ...]) -> None:
    chex.assert_shape(array, shape, custom_message=name, exception_type=UserError)


@jax.jit
def _encode(
    sae: Autoencoder, x: Float[Array, "*tokens width"], where: Bool[Array, "*tokens"]
) -> tuple[Codes, Int[Array, ""]]:
    """Return the codes and, if they overflow, the maximum active count per token (else 0)."""
    rows, mask = x.reshape(-1, x.shape[-1]), jnp.broadcast_to(where, x.shape[:-1]).reshape(-1, 1)
    values, indices = sae.encode(rows, get_default_kernels())
    codes, active_count = Codes(jnp.where(mask, values, 0), indices), jnp.int32(0)
    if sae.threshold is not None:
        active_count = jax.lax.cond(
            sae.find_overflows(codes).any(),
            lambda: ((sae.encode_dense(rows) > 0) & mask).sum(1, dtype=jnp.int32).max(),
            lambda: active_count,
        )
    return Codes(*(part.reshape(*x.shape[:-1], -1) for part in codes)), active_count


@jax.jit
def _encode_dense(sae: Autoencoder, x: Float[Array, "*tokens width"]) -> Float[Array, "*tokens latents"]:
    return sae.encode_dense(x.reshape(-1, x.shape[-1])).reshape(*x.shape[:-1], -1)


@jax.jit
def _decode(
    sae: Autoencoder, codes: Codes | Float[Array, "*tokens latents"], x: Float[Array, "*tokens width"] | None
) -> Float[Array, "*tokens width"]:
    latent_count, token_shape = len(sae.decoder), jax.tree.leaves(codes)[0].shape[:-1]
    codes = jax.tree.map(lambda part: part.reshape(-1, part.shape[-1]), codes)
    if isinstance(codes, Codes) and codes.values.shape[1] < latent_count:
        output = get_default_kernels().decode_sparse(codes, sae.decoder)
    else:
        dense = codes.dense(latent_count) if isinstance(codes, Codes) else codes
        output = compute_einsum("tm,md->td", dense, sae.decoder, jnp.float32)
    output += sae.decoder_bias[None]
    if x is not None:
        shift, scale = sae.compute_shift_and_scale(x.astype(jnp.float32).reshape(-1, x.shape[-1]))
        output = output * scale + shift
    return output.reshape(*token_shape, -1)


@jax.jit
def _compute_scales(sae: Autoencoder, x: Float[Array, "*tokens width"]) -> Float[Array, "*tokens"]:
    return sae.compute_shift_and_scale(x.reshape(-1, x.shape[-1]))[1].reshape(x.shape[:-1])
