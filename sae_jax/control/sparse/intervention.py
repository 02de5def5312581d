"""Stores and applies a fitted intervention. Its mean directions need no target prompt."""

from collections.abc import Sequence
from typing import Literal, Self

import jax.numpy as jnp
import numpy as np
import pydantic
from etils import epath
from pydantic import Field

from sae_jax.control.sparse.candidates import Fit
from sae_jax.control.sparse.experiment import Experiment
from sae_jax.control.tasks.batch import ALL_POSITIONS, END, tokenise_prompts
from sae_jax.errors import UserError
from sae_jax.models.generation import generate_edit_sweep
from sae_jax.models.hooks import Component, Patch, Sites
from sae_jax.models.language_model import LanguageModel
from sae_jax.runtime import files

type ComponentName = Literal[
    "heads", "attn_out", "mlp_out", "resid_post", "resid_pre", "mlp_in", "mlp_in_normed", "neurons"
]


class _Record(pydantic.BaseModel, frozen=True, validate_by_name=True, serialize_by_alias=True):
    """The file's schema. Each alias is a stored key, which is the same in format versions 2 and 3."""


class InterventionSite(_Record, frozen=True):
    name: str = Field(alias="name")
    layer: int = Field(alias="layer")
    component: ComponentName = Field(alias="component")
    head: int = Field(alias="head")
    """ALL_INDICES unless `component` is heads."""
    position_name: str = Field(alias="place")
    strength: float = Field(alias="beta")
    direction: list[float] = Field(alias="direction")
    """The mean over the fitting pairs."""


class Intervention(_Record, frozen=True):
    model_name: str = Field(alias="model")
    model_fingerprint: str = Field(alias="model_fingerprint")
    uses_chat_template: bool = Field(alias="chat")
    sites: list[InterventionSite] = Field(alias="sites", repr=False)

    @classmethod
    def from_fit(cls, experiment: Experiment, fit: Fit) -> Self:
        means, source, sites = experiment.means, experiment.model.source, []
        for candidate, beta in zip(fit.support, fit.beta.tolist(), strict=True):
            site, direction = means.build_addition(candidate)
            location = {"layer": site.layer, "component": site.component.name.lower(), "head": site.head}
            names = {"name": means.get_name(candidate), "position_name": means.get_position_name(candidate)}
            sites.append({**names, **location, "strength": beta, "direction": direction[0].tolist()})
        model = {"model_name": source.name, "model_fingerprint": source.fingerprint}
        return cls.model_validate({**model, "uses_chat_template": experiment.task.chat, "sites": sites})

    def save(self, path: epath.PathLike) -> None:
        files.write_json(
            files.resolve_path(path), {"format_version": files.FORMAT_VERSION, **self.model_dump()}
        )

    def generate(
        self,
        model: LanguageModel,
        prompts: str | Sequence[str],
        dose: float = 1.0,
        length: int = 32,
        temperature: float = 0.0,
        seed: int = 0,
    ) -> list[str]:
        """Generate with the patch. Sites at END apply to the last prompt token and each generated token.

        Sites at other named positions, except ALL, are ignored.
        """
        source, prompts = model.source, [prompts] if isinstance(prompts, str) else prompts
        if source.fingerprint != self.model_fingerprint:
            raise UserError(
                f"the intervention was fitted in {self.model_name}, "
                f"whose fingerprint differs from that of {source.name}"
            )
        sites = [site for site in self.sites if site.position_name in (END, ALL_POSITIONS)]
        if not sites:
            raise UserError("the intervention has no site at END, so it cannot be applied to a new prompt")
        layers, heads = [site.layer for site in sites], [site.head for site in sites]
        components = [Component[site.component.upper()] for site in sites]
        vectors = np.zeros((len(sites), 1, max(len(site.direction) for site in sites)), np.float32)
        for row, site in zip(vectors, sites, strict=True):
            row[0, : len(site.direction)] = dose * site.strength * np.array(site.direction)
        patch = Patch(Sites.at(source.architecture, layers, components, heads), jnp.asarray(vectors))
        rows = tokenise_prompts(source, prompts, self.uses_chat_template)
        edit_prompt = sites[0].position_name == ALL_POSITIONS
        (generated,) = generate_edit_sweep(
            model.decoder, rows, np.zeros((1, 1)), lambda _: patch, length, temperature, seed, edit_prompt
        )
        return [source.decode_generation(row) for row in generated.tolist()]


def load_intervention(path: epath.PathLike) -> Intervention:
    """Load a file from the `interventions` directory of a `control` run."""
    try:
        return Intervention.model_validate(files.read_json(files.resolve_path(path)))
    except pydantic.ValidationError as error:
        raise UserError(
            f"{path} is not an intervention: name a file in a `control` run's interventions/"
        ) from error
