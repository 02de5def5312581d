"""The lens that users hold: a model with its SAEs, and every study as a method."""

import functools
import operator
from collections.abc import Iterable, Mapping
from typing import Any

from sae_jax.api.evaluation import evaluate_saes
from sae_jax.api.feature import Feature
from sae_jax.api.results import Attribution, CausalTestResult, EncodedText, Evaluation
from sae_jax.api.sae_view import PromptRows, SaeView, Texts, write_prompts, write_texts
from sae_jax.circuits.attribution import attribute_prompts, collect_prompts
from sae_jax.config.loading import build_config
from sae_jax.config.schema import DataConfig
from sae_jax.config.studies import CausalTestConfig
from sae_jax.control.causal import compute_results
from sae_jax.control.causal_test import preparation
from sae_jax.data.answers import hash_prompts, make_prompt, read_answered_prompts
from sae_jax.data.hashes import DataHashes
from sae_jax.errors import UserError
from sae_jax.features.specificity import rank_by_excess
from sae_jax.loading.held_out import get_run_split, split_unseen
from sae_jax.loading.inputs import Inputs
from sae_jax.models.language_model import LanguageModel
from sae_jax.probing import lens as probing
from sae_jax.probing.activations import Reader, add_entry_sites
from sae_jax.probing.lens import FeatureId
from sae_jax.runtime import files
from sae_jax.sae.sae import Sae

CAUSAL_TEST_SECTIONS = ("seed", "chat", "add_space", "test", "data")


class Lens(probing.Lens):
    """A model read and edited through one or more SAEs. It refuses an SAE that does not fit the model.

    Where a method takes `sae`, that is one of the lens's SAEs or its index, and is needed only with several.
    """

    def __init__(
        self,
        model: LanguageModel,
        *saes: Sae | Iterable[Sae],
        context: int | None = None,
        held_out_texts: Texts | None = None,
    ) -> None:
        """`held_out_texts` replaces the held-out rows of each SAE's own run."""
        super().__init__(model, *_flatten(saes), context=context)
        path = None if held_out_texts is None else write_texts(held_out_texts)
        self._views = [SaeView(self.select_sae(index), path) for index in range(len(self.saes))]

    def encode_text(self, text: str, sae: Sae | int | None = None) -> EncodedText:
        encoded = self._get_view(sae).lens.encode([text])
        return EncodedText(encoded.pieces, encoded.ids, encoded.codes[0])

    def get_feature(self, index: int, sae: Sae | int | None = None) -> Feature:
        view = self._get_view(sae)
        view.sae.check_features([index])
        return Feature(view, operator.index(index))

    def find_features(self, text: str, count: int = 10) -> list[Feature]:
        """Return up to `count` features of each SAE, ranked by how far `text` raises them above their mean.

        By activation alone, the first would be a dense feature that fires on everything.
        """
        hashes = DataHashes.from_texts([text])
        ranked = [
            (excess, Feature(view, index, hashes, activation))
            for view in self._views
            for index, activation, excess in rank_by_excess(view.lens.encode([text]), view.baselines, count)
        ]
        return [feature for _, feature in sorted(ranked, key=operator.itemgetter(0), reverse=True)]

    def evaluate_sae(
        self, texts: Texts | None = None, sae: Sae | int | None = None, token_count: int | None = None
    ) -> Evaluation:
        """Measure an SAE on `texts` less what it was trained on, or else on its held-out text."""
        view = self._get_view(sae)
        model, context = view.lens.model, view.lens.context
        if path := view.held_out_path if texts is None else write_texts(texts):
            inputs = Inputs(model.source, DataConfig(held_out=path), seed=0)
            if inputs.source is None:
                raise UserError("evaluate_sae takes text: for .npy activations, use sae-jax evaluate")
            split = split_unseen(view.saved, inputs, files.create_scratch_directory(), token_count, context)
        else:
            view.check_held_out_text()
            split = get_run_split(view.saved, token_count, context)
        reader = Reader(model.decoder, add_entry_sites(view.lens.sites), model.source.bos)
        saes = {view.sae.address or view.sae.origin.site_name: view.sae}
        return Evaluation.from_results(evaluate_saes(reader, saes, split, model.mesh))

    def attribute_prediction(
        self,
        prompt: PromptRows,
        answer: str | None = None,
        foil: str | None = None,
        *,
        top: int = 20,
        chat: bool = False,
        add_space: bool = True,
    ) -> Attribution:
        """Find the features that make the model continue `prompt` with `answer`, and not with `foil`.

        With no `answer`, explain the model's own top token. `prompt` may be a list of prompts or rows, or
        the `Path` of a table.
        """
        if top < 1:
            raise UserError(f"top is {top}, and must be at least 1")
        add_space &= not chat
        if isinstance(prompt, str):
            prompts = [make_prompt(prompt, answer or "", foil or "", add_space)]
        else:
            path = write_prompts(prompt, answer, foil)
            prompts = collect_prompts(read_answered_prompts(path, DataConfig(), add_space))
        results, feature_ids = attribute_prompts(self, prompts, top, chat)
        hashes = hash_prompts(prompts)
        features = [Feature(self._views[sae], latent, hashes) for sae, latent in dict.fromkeys(feature_ids)]
        supporting = (
            Feature(self._views[sae], latent, hashes)
            for (sae, latent), entry in zip(feature_ids, results["features"], strict=True)
            if entry["ablation_effect"] < 0
        )
        results["saes"] = self._name_saes(range(len(self.saes)))
        return Attribution(features, list(dict.fromkeys(supporting)), results)

    def run_causal_test(
        self,
        features: Feature | int | Iterable[Feature | int],
        texts: PromptRows,
        overrides: Mapping[str, Any] | None = None,
        *,
        answer: str | None = None,
        foil: str | None = None,
    ) -> CausalTestResult:
        """Ablate and steer `features` against their controls, on `texts` less those that picked them.

        `overrides` takes `seed`, `chat`, `add_space`, and the `test` and `data` keys of the command.
        """
        items = features if isinstance(features, Iterable) else [features]
        tested = [item if isinstance(item, Feature) else self.get_feature(item) for item in items]
        if not tested or not all(feature._view in self._views for feature in tested):
            raise UserError("features must be one or more features of this lens's SAEs")
        if unknown := [key for key in overrides or {} if key.partition(".")[0] not in CAUSAL_TEST_SECTIONS]:
            raise UserError(f"overrides has {unknown[0]}, and takes only {', '.join(CAUSAL_TEST_SECTIONS)}")
        feature_ids = dict.fromkeys(FeatureId(self._views.index(item._view), item.index) for item in tested)
        keys = {"prompts": write_prompts(texts, answer, foil), "test.features": len(feature_ids)}
        config = build_config(CausalTestConfig, {**(overrides or {}), **keys})
        hashes = functools.reduce(operator.or_, (feature.source_hashes for feature in tested))
        split = preparation.load_prompt_split(config, hashes, picks_features=False)
        sae_indices, candidates = preparation.find_used_saes(list(feature_ids))
        plan = preparation.plan_test(lens := self.select_sae(*sae_indices), candidates, split, config)
        results, _ = compute_results(lens, plan)
        if len(sae_indices) > 1:
            results["saes"] = self._name_saes(sae_indices)
        return CausalTestResult.from_results(plan, results)

    def _name_saes(self, indices: Iterable[int]) -> list[str]:
        return [self.saes[index].address or f"SAE {index}" for index in indices]

    def _get_view(self, sae: Sae | int | None) -> SaeView:
        if sae is None and len(self._views) == 1:
            return self._views[0]
        for index, view in enumerate(self._views):
            if view.sae is sae or index == sae:
                return view
        raise UserError(f"give sae= one of this lens's SAEs, or its index from 0 to {len(self._views) - 1}")

    def __repr__(self) -> str:
        return "\n".join(
            [
                f"Lens on {self.model.source.name}",
                *(f"  {index}: {sae}" for index, sae in enumerate(self.saes)),
            ]
        )


def _flatten(saes: Iterable[Sae | Iterable[Sae]]) -> list[Sae]:
    return [sae for item in saes for sae in (item if isinstance(item, Iterable) else [item])]
