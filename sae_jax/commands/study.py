"""Shared setup of the feature commands: the lens, held-out text, and feature selection."""

import contextlib
import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from etils import epath

from sae_jax.config.loading import with_defaults
from sae_jax.config.schema import DataConfig
from sae_jax.config.studies import SHARED, StudyConfig
from sae_jax.control.judges.fingerprint import fingerprint_function
from sae_jax.control.judges.function import JudgeFunction
from sae_jax.data.corpora import parse_corpora
from sae_jax.data.hashes import DataHashes
from sae_jax.data.prompts import read_labelled
from sae_jax.errors import UserError
from sae_jax.loading.held_out import has_held_out_text, load_held_out_texts
from sae_jax.loading.inputs import fingerprint_corpora, fingerprint_model
from sae_jax.loading.saved import SaeCollection, open_saes
from sae_jax.models.language_model import LanguageModel, load_model
from sae_jax.models.source import ModelSource, TokenisedText
from sae_jax.probing.encoded import EncodedBatch
from sae_jax.probing.lens import FeatureId, Lens
from sae_jax.runtime import files, runs
from sae_jax.runtime.fingerprints import FULL_HASH_VERSION, fingerprint_values
from sae_jax.runtime.hardware import get_fastest_dtype
from sae_jax.sae.sae import Sae

RANKED_TEXTS_DIRECTORY = "picked_on"
"""Subdirectory of a ranking run that holds the hashes of the texts used for the ranking."""


class FeatureSelection(NamedTuple):
    features: list[FeatureId]
    hashes: DataHashes
    """Of the texts that the features were ranked on."""
    command: str | None = None
    """The command that ranked them, or None if the user named them."""


def check_one_host() -> None:
    if jax.process_count() > 1:
        raise UserError("this command runs on one device: start it on one host")


class Study[C: StudyConfig]:
    """The model is loaded when the lens is first used, so that a bad file is reported before that."""

    def __init__(self, config: C, default_dtype: str | None = None) -> None:
        check_one_host()
        self._requested_config = config
        no_saes = SaeCollection([], DataHashes(), None, lambda _: [])
        self.saved = open_saes(config.saes, config.layer) if config.saes else no_saes
        self.sae_paths = [reference.path for reference in self.saved.references]
        self.references = self.saved.references
        self._ranking: list[list[int]] | None = None
        model = config.model.name or next((reference.origin.model for reference in self.references), None)
        if model is None:
            raise UserError("set --config.model.name: no SAE says which model it reads")
        self.config = with_defaults(
            config, {"model.name": model, "model.dtype": default_dtype or get_fastest_dtype()}
        )

    @functools.cached_property
    def saes(self) -> list[Sae]:
        return [reference.load() for reference in self.references]

    @functools.cached_property
    def source(self) -> ModelSource:
        return ModelSource(str(self.config.model.name))

    @functools.cached_property
    def model(self) -> LanguageModel:
        return load_model(self.source, self.config.model.dtype).with_bos(self.saved.bos)

    @functools.cached_property
    def lens(self) -> Lens:
        return self.build_lens(range(len(self.references)))

    def build_lens(self, sae_indices: Iterable[int]) -> Lens:
        return Lens(
            self.model, *(self.saes[index] for index in sae_indices), context=self.config.data.context
        )

    def load_other_model(self, name: str) -> LanguageModel:
        """Load the model `name`, such as a judge, reusing `self.model` if it is the same."""
        return self.model if name == self.config.model.name else load_model(name, self.config.model.dtype)

    def open_run(
        self,
        command: str,
        out: epath.PathLike,
        tables: Mapping[str, str | None],
        judge_function: JudgeFunction | None = None,
    ) -> contextlib.AbstractContextManager[runs.ResolvedRun]:
        """`tables` maps config keys to the paths of input files."""

        def compute_fingerprints(version: int) -> dict[str, Any]:
            fingerprints: dict[str, Any] = {"saes": self.saved.compute_fingerprints(version)}
            if version < FULL_HASH_VERSION:
                return fingerprints
            fingerprints |= fingerprint_model(self.source, version)
            if held_out := self.config.data.held_out:
                fingerprints["data.held_out"] = fingerprint_corpora(
                    parse_corpora("data.held_out", held_out), version
                )
            if self._ranking is not None:
                fingerprints["the ranking of features"] = fingerprint_values(self._ranking)
            if judge_function is not None:
                fingerprints[runs.JUDGE_KEY] = judge_fingerprint
            elif (judge := getattr(self.config, "judge", None)) and judge.model and not judge.url:
                fingerprints |= fingerprint_model(ModelSource(judge.model), version, "judge.model")
            return fingerprints

        # Taken before the first call, which may fill the function's caches.
        judge_fingerprint = judge_function and fingerprint_function(judge_function)
        return runs.open_resolved_run(
            out, command, self._requested_config, self.config, tables, compute_fingerprints
        )

    @property
    def has_held_out_text(self) -> bool:
        return bool(self.config.data.held_out) or has_held_out_text(self.saved)

    def load_held_out_texts(self, token_count: int) -> list[TokenisedText]:
        """Return up to `token_count` held-out tokens, interleaving the corpora."""
        if not self.has_held_out_text:
            raise UserError(f"set --config.data.held_out: {self.config.saes} has no held-out text of its own")
        return load_held_out_texts(self.saved, self.model.source, self.config.data, token_count)

    def stream_held_out(self, token_count: int) -> Iterator[EncodedBatch]:
        texts = self.load_held_out_texts(token_count)
        return self.lens.stream(texts)

    def identifies_saes(self, selection: tuple[int, ...] | str) -> bool:
        """Return whether `selection` gives one order to features that may belong to several SAEs."""
        return is_attribution_run(selection) or bool(_parse_named_features(selection))

    def resolve_features(
        self, selection: tuple[int, ...] | str, max_count: int
    ) -> tuple[list[list[int]], DataHashes]:
        """Return each SAE's features, and the hashes of the texts that they were ranked on."""
        selected = self.select_features(selection, max_count)
        return self._group_by_sae(selected.features), selected.hashes

    def select_features(
        self, selection: tuple[int, ...] | str, max_count: int | None = None, ablation_sign: int | None = None
    ) -> FeatureSelection:
        """Bare indices apply to every SAE. A ranking gives up to `max_count` features for each SAE.

        With `ablation_sign`, an attribution gives only the features whose ablation had that sign.
        """
        if selection == SHARED:
            raise UserError("features=shared needs --config.pairs; or name the features")
        if isinstance(selection, tuple):
            features = [FeatureId(sae, latent) for sae in range(len(self.references)) for latent in selection]
        else:
            features = [
                FeatureId(self._find_sae(name), latent) for name, latent in _parse_named_features(selection)
            ]
        if features:
            selected = FeatureSelection(list(dict.fromkeys(features)), DataHashes())
        else:
            selected = self._load_ranking(str(selection), max_count, ablation_sign)
            self._ranking = self._group_by_sae(selected.features)
        for sae, latent in selected.features:
            self.saes[sae].check_features([latent])
        return selected

    def _group_by_sae(self, features: Sequence[FeatureId]) -> list[list[int]]:
        return [[latent for sae, latent in features if sae == index] for index in range(len(self.references))]

    def _find_sae(self, name: str) -> int:
        """`name` is a layer, or the name of an SAE's directory."""
        names = [path.rpartition("/")[2] for path in self.sae_paths]
        matches = [
            index
            for index, item in enumerate(self.references)
            if name in (str(item.origin.layer), names[index])
        ]
        if len(matches) != 1:
            raise UserError(f"{name} in features must name one SAE: use one of {', '.join(names)}")
        return matches[0]

    def _load_ranking(self, path: str, max_count: int | None, ablation_sign: int | None) -> FeatureSelection:
        directory = files.resolve_path(path)
        ranking = files.read_json(directory / runs.RESULTS) if (directory / runs.RESULTS).exists() else {}
        if "features" not in ranking or not (directory / RANKED_TEXTS_DIRECTORY).exists():
            raise UserError(
                f"{path} is neither indices, nor `shared`, nor an `attribute`, `find` or `cross_lingual` run"
            )
        record = files.read_json(directory / runs.CONFIG)
        ranked_saes = record["inputs"]["saes"]
        fingerprints = self.saved.compute_fingerprints(record.get("format_version", 1))
        if not set(fingerprints) & set(ranked_saes):
            raise UserError(f"{path} ranked the features of other SAEs than {self.config.saes}")
        # An entry has its SAE's index in that run only if its layer has several.
        indices = {
            (self.references[index].origin.layer, ranked_index): index
            for index, fingerprint in enumerate(fingerprints)
            if fingerprint in ranked_saes
            for ranked_index in (ranked_saes.index(fingerprint), None)
        }
        ranked = dict.fromkeys(
            FeatureId(indices[key], entry["feature"])
            for entry in ranking["features"]
            if (key := (entry["layer"], entry.get("sae"))) in indices
            and entry.get("ablation_effect", 0) * (ablation_sign or 0) >= 0
        )
        counters = [itertools.count() for _ in self.references]
        features = [item for item in ranked if next(counters[item.sae]) < (max_count or len(ranked))]
        if not features:
            raise UserError(
                f"{path} lists no feature of this layer{' with the planned sign' * bool(ablation_sign)}"
            )
        return FeatureSelection(features, _load_ranked_texts(directory, record), record["command"])


def is_attribution_run(selection: tuple[int, ...] | str) -> bool:
    if isinstance(selection, tuple) or _parse_named_features(selection):
        return False
    path = files.resolve_path(selection) / runs.CONFIG
    return path.exists() and files.read_json(path).get("command") == "attribute"


def _parse_named_features(selection: tuple[int, ...] | str) -> list[tuple[str, int]]:
    """Return the pairs of a list such as `2:1412,3:77`, or nothing if `selection` is no such list."""
    matches = [re.fullmatch(r"\s*([\w.-]+):(\d+)\s*", item) for item in str(selection).split(",")]
    return [(match[1], int(match[2])) for match in matches if match] if all(matches) else []


def _load_ranked_texts(run_directory: epath.Path, record: Mapping[str, Any]) -> DataHashes:
    """In formats 1 and 2, `find` hashed a prompt only together with its response, so the table is reread."""
    hashes, concept = DataHashes.load(run_directory / RANKED_TEXTS_DIRECTORY), record.get("concept")
    if record.get("format_version", 1) >= FULL_HASH_VERSION or not (
        concept and files.resolve_path(concept).exists()
    ):
        return hashes
    data = DataConfig(column=record["data"]["column"], encoding=record["data"]["encoding"])
    table = read_labelled(concept, data, record["positive"])
    ranked_rows = hashes.find_copies(table.texts, near_copies=False).nonzero()[0]
    return hashes | DataHashes.from_texts(table.select_rows(ranked_rows.tolist()).list_parts())
