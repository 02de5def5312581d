"""Candidates: sites, each with a direction for every prompt."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float

from sae_jax.control.sparse.evaluator import Addition, Edit, PatchSite, SiteArrays
from sae_jax.models.hooks import ALL_INDICES, Component
from sae_jax.sae.sae import Sae

type Vector = Float[np.ndarray, "#prompts width"]


class Fit(NamedTuple):
    support: list[int]
    """Indices of candidates."""
    beta: Float[np.ndarray, " sites"]
    is_refined: bool = False
    """Whether `beta` was fitted on the nonlinear model instead of its linearisation."""

    def scale_strengths(self, dose: float) -> Fit:
        return self._replace(beta=dose * self.beta)


EMPTY_FIT = Fit([], np.zeros(0))


@dataclasses.dataclass(frozen=True)
class DifferenceDirections:
    """Target-minus-source activations of a component, per layer, named position and head."""

    component: Component
    values: Float[np.ndarray, "layers #prompts slots parts width"]

    @functools.cached_property
    def sites(self) -> list[PatchSite]:
        layer_count, _, slot_count, head_count, _ = self.values.shape
        heads = range(head_count) if self.component is Component.HEADS else [ALL_INDICES]
        return [
            PatchSite(layer, self.component, head, slot)
            for layer in range(layer_count)
            for head in heads
            for slot in range(slot_count)
        ]

    def get_label(self, index: int) -> str:
        head = self.sites[index].head
        return self.component.name.lower() if head == ALL_INDICES else f"H{head}"

    def get_vector(self, index: int) -> Vector:
        site = self.sites[index]
        slot_values, head_index = self.values[site.layer, :, site.slot], max(site.head, 0)
        return (slot_values * (np.arange(slot_values.shape[1]) == head_index)[:, None]).reshape(
            len(slot_values), -1
        )

    def compute_columns(self, gradients: SiteArrays) -> Float[np.ndarray, "prompts readouts candidates"]:
        site_gradients = gradients[self.component][..., : self.values.shape[2], :]
        projections = np.einsum(
            "rlnspw,lnspw->nrlps",
            site_gradients.reshape(*site_gradients.shape[:4], *self.values.shape[3:]),
            self.values,
        )
        return projections.reshape(*projections.shape[:2], -1)

    def compute_squared_norms(self) -> Float[np.ndarray, " candidates"]:
        return np.einsum("lnspw,lnspw->lps", self.values, self.values).ravel() / self.values.shape[1]

    def average_over_prompts(self) -> Self:
        return dataclasses.replace(self, values=self.values.mean(1, keepdims=True))


class SaeFeatures(NamedTuple):
    sae: Sae
    indices: list[int]
    sae_index: int | None = None
    """Set only if several SAEs read one layer."""


@dataclasses.dataclass(frozen=True)
class FixedDirections:
    """Fixed directions at one site, such as SAE decoder rows, scaled per prompt by `amounts`."""

    site: PatchSite
    rows: Float[np.ndarray, "candidates width"]
    amounts: Float[np.ndarray, "#prompts candidates"]
    features: SaeFeatures | None = None
    """Set if `rows` are decoder rows."""

    @property
    def sites(self) -> list[PatchSite]:
        return [self.site] * len(self.rows)

    def get_label(self, index: int) -> str:
        if self.features is None:
            return f"V{index}"
        sae_prefix = "" if self.features.sae_index is None else f"SAE{self.features.sae_index}:"
        return f"{sae_prefix}F{self.features.indices[index]}"

    def get_vector(self, index: int) -> Vector:
        return np.outer(self.amounts[:, index], self.rows[index])

    def compute_columns(self, gradients: SiteArrays) -> Float[np.ndarray, "prompts readouts candidates"]:
        site_gradients = gradients[self.site.component][:, self.site.layer, :, self.site.slot]
        return (site_gradients @ self.rows.T * self.amounts).swapaxes(0, 1)

    def compute_squared_norms(self) -> Float[np.ndarray, " candidates"]:
        return np.square(self.amounts).mean(0) * np.square(self.rows).sum(1)

    def average_over_prompts(self) -> Self:
        return dataclasses.replace(self, amounts=self.amounts.mean(0, keepdims=True))


class Candidates:
    """The candidates of several direction families, indexed consecutively."""

    def __init__(
        self, families: Sequence[DifferenceDirections | FixedDirections], position_names: Sequence[str]
    ) -> None:
        self._families, self._position_names = families, position_names
        self._family_indices = [(family, index) for family in families for index in range(len(family.sites))]
        self.sites = [site for family in families for site in family.sites]

    def get_position_name(self, candidate: int) -> str:
        return self._position_names[self.sites[candidate].slot]

    def get_name(self, candidate: int) -> str:
        family, index = self._family_indices[candidate]
        return f"L{self.sites[candidate].layer}.{family.get_label(index)}.{self.get_position_name(candidate)}"

    def get_feature(self, candidate: int) -> tuple[SaeFeatures, int] | None:
        """Return the candidate's SAE and feature index, or None if it is not a feature."""
        family, index = self._family_indices[candidate]
        features = family.features if isinstance(family, FixedDirections) else None
        return None if features is None else (features, features.indices[index])

    def build_addition(self, candidate: int, strength: float = 1.0) -> Addition:
        family, index = self._family_indices[candidate]
        return self.sites[candidate], strength * family.get_vector(index)

    def build_edit(self, fit: Fit) -> Edit:
        return [
            self.build_addition(*candidate_and_strength)
            for candidate_and_strength in zip(fit.support, fit.beta.tolist(), strict=True)
        ]

    def compute_columns(self, gradients: SiteArrays) -> Float[np.ndarray, "rows candidates"]:
        columns = np.concatenate(
            [family.compute_columns(gradients) for family in self._families], -1, dtype=np.float64
        )
        return columns.reshape(-1, len(self.sites))

    def compute_squared_norms(self) -> Float[np.ndarray, " candidates"]:
        return np.concatenate([family.compute_squared_norms() for family in self._families])

    def compute_overlaps(self, support: Sequence[int]) -> Float[np.ndarray, "sites sites"]:
        """Return the mean dot product over prompts of each two directions, or 0 if their sites differ."""
        additions = [self.build_addition(candidate) for candidate in support]
        products = [
            [(a * b).sum(1).mean() if site_a == site_b else 0 for site_b, b in additions]
            for site_a, a in additions
        ]
        return np.array(products, np.float64).reshape(len(additions), len(additions))

    def average_over_prompts(self) -> Candidates:
        return Candidates([family.average_over_prompts() for family in self._families], self._position_names)
