"""The sites that a dictionary reads, and the sites that it writes."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float


class DictionarySites[Site](NamedTuple):
    """A dictionary's input, and likewise its target, is its sites' activations concatenated in order."""

    inputs: tuple[Site, ...]
    targets: tuple[Site, ...]

    @classmethod
    def from_site(cls, site: Site) -> DictionarySites[Site]:
        """An autoencoder's, which writes the site that it reads."""
        return cls((site,), (site,))

    @property
    def distinct(self) -> tuple[Site, ...]:
        """Each site once. Activations are held in this order, so a site with two roles is one array."""
        return tuple(dict.fromkeys(self.inputs + self.targets))

    @property
    def indices(self) -> DictionarySites[int]:
        """Each site's index in `distinct`. Programs are compiled for these, and so serve every layer."""
        return self.map_sites(self.distinct.index)

    def map_sites[Result](self, function: Callable[[Site], Result]) -> DictionarySites[Result]:
        return DictionarySites(tuple(map(function, self.inputs)), tuple(map(function, self.targets)))

    def join_activations(
        self, activations: Sequence[Float[Array, "*tokens width"]]
    ) -> tuple[Float[Array, "*tokens input_width"], Float[Array, "*tokens target_width"]]:
        """Return the input and the target, from one array per site in `distinct`."""
        inputs, targets = self.indices.map_sites(activations.__getitem__)
        return jnp.concatenate(inputs, axis=-1), jnp.concatenate(targets, axis=-1)
