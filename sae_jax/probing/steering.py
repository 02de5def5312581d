"""Generation with a steering vector added, such as a feature's decoder row."""

import functools
from collections.abc import Iterable, Sequence
from typing import Self

import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Int

from sae_jax.errors import UserError
from sae_jax.models.decoder import Decoder
from sae_jax.models.generation import generate_edit_sweep
from sae_jax.models.hooks import Activation, Component, Layer, Site
from sae_jax.probing.edits import mask_first_token
from sae_jax.probing.encoded import EncodedBatch
from sae_jax.probing.lens import Lens


class Steer(struct.PyTreeNode):
    """Adds each batch row's vector at `layer` and `component`, at every token but the first."""

    layer: Layer
    vectors: Float[Array, "batch width"]
    component: Component = struct.field(pytree_node=False, default=Component.RESID_POST)

    def visit(
        self, component: Component, layer: Layer, positions: Int[Array, "batch tokens"], value: Activation
    ) -> tuple[Self, Activation]:
        if component is not self.component:
            return self, value
        change = jnp.where(self.layer == layer, self.vectors[:, None], 0)
        return self, value + mask_first_token(change, positions)


def generate_steered(
    decoder: Decoder,
    prompts: Sequence[Sequence[int]],
    site: Site,
    vectors: Float[np.ndarray, "edits width"],
    length: int,
    temperature: float = 0.0,
    seed: int = 0,
) -> Int[np.ndarray, "edits prompts length"]:
    """Generate every prompt with each of `vectors` added at `site`."""
    make_hook = functools.partial(Steer, site.layer, component=site.component)
    return generate_edit_sweep(
        decoder, prompts, vectors.astype(np.float32), make_hook, length, temperature, seed
    )


def steered_texts(
    lens: Lens,
    feature: int,
    amounts: Sequence[float],
    prompts: Sequence[Sequence[int]],
    length: int,
    temperature: float = 0.0,
    seed: int = 0,
) -> list[list[str]]:
    """Return each prompt's continuation under each of `amounts` of `feature`, in the lens's first SAE."""
    model, vectors = lens.model, np.outer(amounts, np.asarray(lens.saes[0].weights.decoder)[feature])
    generated = generate_steered(model.decoder, prompts, lens.sites[0], vectors, length, temperature, seed)
    return [
        [model.source.decode_generation(row) for row in prompt_outputs]
        for prompt_outputs in generated.swapaxes(0, 1).tolist()
    ]


def compute_dose_scale(batches: Iterable[EncodedBatch], feature: int) -> float:
    """Return the maximum scaled activation of a feature of the first SAE over `batches`."""
    if not (maximum := max(float(batch.get_scaled_codes(0)[:, [feature]].max()) for batch in batches)):
        raise UserError(
            f"feature {feature} never fires on the held-out text, so its doses have no scale: "
            "raise eval.tokens, or set data.held_out to text on which it fires"
        )
    return maximum
