"""The model, the data and the SAEs that an `evaluate` config names, checked before any expensive work."""

import dataclasses
import math
from typing import Any

import jax
from etils import epath
from jax.sharding import Mesh

from sae_jax.config.loading import with_defaults
from sae_jax.config.schema import EvaluateConfig
from sae_jax.data.prompts import read_labelled
from sae_jax.data.split import Split, count_tokens
from sae_jax.errors import UserError
from sae_jax.loading.held_out import get_run_split, split_unseen
from sae_jax.loading.inputs import Inputs
from sae_jax.loading.saved import SaeCollection, open_saes
from sae_jax.probing.activations import Reader
from sae_jax.probing.fit import check_fit, check_sites, get_sites
from sae_jax.runtime.fingerprints import fingerprint_file
from sae_jax.runtime.hardware import get_fastest_dtype
from sae_jax.runtime.sharding import choose_mesh_shape, make_mesh
from sae_jax.sae.sae import Sae


class EvaluationInputs:
    def __init__(self, config: EvaluateConfig, output_directory: epath.PathLike) -> None:
        if config.eval.tokens == 0:
            raise UserError("eval.tokens is 0, so there is nothing to evaluate")
        self._concept_path, self._saved = config.concept, open_saes(config.saes, config.layer)
        self._inputs, self.context = _resolve_inputs(config, self._saved, output_directory)
        self.source = self._inputs.source
        self.concept = read_labelled(config.concept, config.data, config.positive) if config.concept else None
        if self.concept and (self.source is None or jax.process_count() > 1):
            raise UserError("sparse probing needs the model, on one host")
        self.saes = _load_matching_saes(self._saved, self._inputs)
        latent_divisor = math.gcd(*(sae.latent_count for sae in self.saes.values()))
        shape = choose_mesh_shape(config.mesh, jax.device_count(), latent_divisor, lambda data, model: data)
        self.mesh: Mesh = make_mesh(*shape)

    def compute_fingerprints(self, version: int) -> dict[str, Any]:
        concept = {"concept": fingerprint_file(self._concept_path, version)} if self._concept_path else {}
        return {
            **self._inputs.compute_fingerprints(version),
            "saes": self._saved.compute_fingerprints(version),
            **concept,
        }

    def prepare_split(self, config: EvaluateConfig, output_directory: epath.Path) -> Split:
        """Return the run's own held-out rows, or store those of `data.held_out` in `output_directory`."""
        if config.data.held_out is None:
            return get_run_split(self._saved, config.eval.tokens, self.context)
        return split_unseen(self._saved, self._inputs, output_directory, config.eval.tokens, self.context)

    def load_reader(self, config: EvaluateConfig) -> Reader:
        """Load the model, and raise if an SAE does not fit it or the stored activations."""
        # Sparse probing shares this copy of the model, and its lens cannot read a sharded one.
        model_config = dataclasses.replace(config.model, shard=False) if self.concept else config.model
        sites = [site for sae in self.saes.values() for site in get_sites(sae).distinct]
        reader = self._inputs.load_reader(model_config, sites, self.mesh, all_layers=True)
        if self.source and reader.decoder:
            check_fit(
                self.source, reader.decoder, list(self.saes.values()), self.mesh, allow_unnamed_model=True
            )
        for path, sae in self.saes.items():
            self._inputs.provenance.check_sae(sae, path)
        return reader

    def apply_defaults(self, config: EvaluateConfig, split: Split) -> EvaluateConfig:
        defaults = {
            "model.name": self.source and self.source.name,
            "model.dtype": get_fastest_dtype(),
            "data.context": self.context,
            "eval.tokens": count_tokens(split.held_out),
        }
        return with_defaults(config, defaults)


def _resolve_inputs(
    config: EvaluateConfig, saved: SaeCollection, output_directory: epath.PathLike
) -> tuple[Inputs, int]:
    """The model and the context come from the SAE's own record unless they are given."""
    origin, held_out = saved.references[0].origin, config.data.held_out
    if held_out is None and not saved.held_out:
        raise UserError(f"set --config.data.held_out: {config.saes} has no held-out data of its own")
    if held_out is None:
        saved.check_held_out_files()
        if saved.held_out[0].holds_activations:
            held_out = ",".join(span.path for span in saved.held_out)
    data = dataclasses.replace(config.data, train=None, held_out=held_out)
    inputs = Inputs(config.model.name or origin.model, data, config.seed, output_directory)
    inputs.set_bos(saved.bos)
    context = config.data.context or origin.context or inputs.default_context
    if inputs.source is not None:
        inputs.source.architecture.check_context(context)
    return inputs, context


def _load_matching_saes(saved: SaeCollection, inputs: Inputs) -> dict[str, Sae]:
    """Return the SAEs to evaluate, by path. With stored activations, only those of the same site."""
    references, data_origin = saved.references, inputs.provenance.origin
    if inputs.source is None and len({reference.origin.site_name for reference in references}) > 1:
        references = [
            reference for reference in references if reference.origin.site_name == data_origin.site_name
        ]
        if not references:
            raise UserError("set --config.layer to the layer that the .npy data holds")
    saes = {reference.path: reference.load() for reference in references}
    for sae in saes.values():
        sae.check_width(inputs.width)
    if inputs.source is not None:
        check_sites(inputs.source, saes.values())
    return saes
