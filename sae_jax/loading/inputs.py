"""The model and the data that a config names, checked before any expensive work."""

import copy
import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
from etils import epath
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from sae_jax.config.schema import DataConfig, ModelConfig, TrainConfig
from sae_jax.data.activation_split import split_activations
from sae_jax.data.corpora import SAMPLED, Corpus, has_legacy_listing, parse_corpora
from sae_jax.data.hashes import DataHashes
from sae_jax.data.packing import TokenFile, Tokeniser
from sae_jax.data.passages import Passage, split_documents
from sae_jax.data.rows import open_activations
from sae_jax.data.sampling import CorpusSample
from sae_jax.data.split import TOKEN_DIRECTORY, Split, SplitRequest
from sae_jax.data.text_split import split_text
from sae_jax.errors import UserError
from sae_jax.loading.private_files import ignore_private_files
from sae_jax.models.architecture import DEFAULT_CONTEXT, Architecture
from sae_jax.models.hooks import Site
from sae_jax.models.language_model import LanguageModel, load_model
from sae_jax.models.layout import build_layout, count_bytes
from sae_jax.models.source import ModelSource
from sae_jax.probing.activations import Reader, add_entry_sites
from sae_jax.probing.provenance import Provenance
from sae_jax.probing.sampling import sample_documents
from sae_jax.runtime import files, hosts, runs
from sae_jax.runtime.fingerprints import FULL_HASH_VERSION
from sae_jax.runtime.hardware import get_fastest_dtype
from sae_jax.runtime.runs import DATA_KEYS
from sae_jax.runtime.sharding import shard_arrays


class Inputs:
    def __init__(
        self,
        model: str | ModelSource | None,
        data: DataConfig,
        seed: int,
        output_directory: epath.PathLike | None = None,
        loaded_model: LanguageModel | None = None,
    ) -> None:
        """A run already in `output_directory` keeps the rules by which it listed its data files.

        The weights of `loaded_model` are used in place of the files wherever its name and dtype match.
        """
        self._data, self._seed, self._loaded_model = data, seed, loaded_model
        legacy_keys = (
            hosts.run_on_first_host(lambda: _find_legacy_keys(output_directory)) if output_directory else []
        )
        self.train, self.held_out = (
            parse_corpora(key, value, key in legacy_keys) if value else []
            for key, value in zip(DATA_KEYS, (data.train, data.held_out), strict=True)
        )
        corpora = self.train + self.held_out
        if len({corpus.holds_activations for corpus in corpora}) > 1:
            raise UserError("data.train and data.held_out must both be text, or both be .npy activations")
        self.source: ModelSource | None = None
        self.token_files: list[TokenFile] = []
        """What `divide` tokenised, on the first host."""
        self.provenance = Provenance()
        """Provenance of the .npy data."""
        if corpora and corpora[0].holds_activations:
            self.width = open_activations(str(corpora[0].paths[0])).shape[1]
            self.provenance = Provenance.from_files(
                [corpus.paths[0] for corpus in self.train], [corpus.paths[0] for corpus in self.held_out]
            )
        elif model is None:
            raise UserError("set --config.model.name to a Hugging Face model or a directory")
        else:
            self.source = model if isinstance(model, ModelSource) else ModelSource(model)
            self.width = self.source.architecture.width
        self.default_context = self.source.architecture.default_context if self.source else DEFAULT_CONTEXT

    @classmethod
    def for_training(
        cls,
        config: TrainConfig,
        output_directory: epath.PathLike | None = None,
        loaded_model: LanguageModel | None = None,
    ) -> Inputs:
        if not config.data.train:
            raise UserError(
                "set --config.data.train to a text file, or choose a preset, such as --config=quickstart"
            )
        return cls(config.model.name, config.data, config.seed, output_directory, loaded_model)

    def get_defaults(self, config: TrainConfig) -> dict[str, Any]:
        """Return the config defaults that depend on the model or on the stored activations."""
        if self.source is not None:
            return get_model_defaults(config, self.source.architecture)
        stored_layer, layers = self.provenance.origin.layer, config.sae.layers
        if layers and (len(layers) > 1 or stored_layer not in (None, layers[0])):
            description = "one layer" if stored_layer is None else f"layer {stored_layer}"
            raise UserError(f"sae.layers is {layers}, but the .npy data holds {description}")
        stored_component = (
            self.provenance.origin.component if stored_layer is not None else config.sae.component
        )
        if isinstance(config.sae.component, tuple) or config.sae.component != stored_component:
            raise UserError(
                f"sae.component is {config.sae.component}, but the .npy data holds "
                f"{self.provenance.origin.site_name if stored_layer is not None else 'one'}"
            )
        return {
            "sae.layers": (stored_layer or 0,),
            "data.context": DEFAULT_CONTEXT,
            "model.dtype": get_fastest_dtype(),
        }

    def compute_fingerprints(self, version: int = files.FORMAT_VERSION) -> dict[str, Any]:
        sides = zip(DATA_KEYS, (self.train, self.held_out), strict=True)
        corpora = {key: fingerprint_corpora(side, version) for key, side in sides if side}
        if (source := self.source) is None:
            return corpora
        if version < FULL_HASH_VERSION:
            return {**corpora, "model.name": [source.name, source.fingerprint, source.tokenizer_fingerprint]}
        return {**corpora, **fingerprint_model(source, version)}

    def set_bos(self, bos: int | None) -> None:
        """Use the BOS that a stored run or SAE used."""
        self.source = self.source and self.source.with_bos(bos)

    def split_data(
        self,
        output_directory: epath.Path,
        train_token_count: int | None,
        eval_token_count: int | None,
        context: int,
        training_hashes: DataHashes | None = None,
        spare_fraction: float = 0,
    ) -> dict[str, Any]:
        """Split and tokenise the data into `output_directory`, on the first host. See `load_split`."""

        def store_file(path: str) -> str:
            name = f"{TOKEN_DIRECTORY}/{epath.Path(path).name}"
            files.copy_file(path, output_directory / name)
            epath.Path(path).unlink()
            return name

        def split_and_store() -> dict[str, Any]:
            counts, excluded = (train_token_count, eval_token_count, context), training_hashes or DataHashes()
            request = SplitRequest(self.train, self.held_out, *counts, excluded, self._data.drop_near_copies)
            if self.source is None:
                split, hashes = split_activations(request)
            else:
                tokeniser = Tokeniser(self.source.tokenise_with_bos, self.source.bos)
                get_passages = functools.cache(self._open_passages)
                split, hashes, self.token_files = split_text(request, get_passages, tokeniser, spare_fraction)
            ignore_private_files(output_directory)
            (hashes | self.provenance.source_hashes).save(output_directory / TOKEN_DIRECTORY)
            return split.map_spans(lambda span: span.map_run_files(store_file)).to_json()

        return hosts.run_on_first_host(split_and_store)

    def load_reader(self, config: ModelConfig, sites: Sequence[Site], mesh: Mesh, all_layers: bool) -> Reader:
        """Unless `all_layers` is set, load no block after the last of `sites`."""
        if (source := self.source) is None:
            return Reader()
        memory = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
        is_sharded = bool(hosts.all_reduce_max(should_shard_model(config, source.architecture, memory))[0])
        dtype = config.dtype or get_fastest_dtype()
        if (model := self._get_loaded_model(dtype)) and not (is_sharded and mesh.size > 1):
            decoder = model.decoder if model.mesh == mesh else shard_arrays(model.decoder, P(), mesh)
        else:
            decoder = source.load(mesh, dtype, None if all_layers else max(sites).layer + 1, is_sharded)
        return Reader(decoder, add_entry_sites(sites) if all_layers else tuple(sites), source.bos)

    def _get_loaded_model(self, dtype: str) -> LanguageModel | None:
        model, source = self._loaded_model, self.source
        return (
            model if model and source and (model.source.name, model.dtype) == (source.name, dtype) else None
        )

    def _open_passages(self, corpus: Corpus) -> Iterable[Passage]:
        if corpus.address != SAMPLED:
            return CorpusSample(corpus, self._data)
        assert self.source is not None
        # The text is sampled on one device in the fastest dtype, so that the caller's model cannot change it.
        model = self._get_loaded_model(get_fastest_dtype())
        if model is None or model.mesh.size > 1:
            model = load_model(self.source)
        return _ReplayedPassages(
            split_documents(sample_documents(LanguageModel(self.source, model.decoder), self._seed))
        )


class _ReplayedPassages:
    """Every copy of a tee replays it from the start, so the model samples its text only once."""

    def __init__(self, passages: Iterator[Passage]) -> None:
        (self._tee,) = itertools.tee(passages, 1)

    def __iter__(self) -> Iterator[Passage]:
        return copy.copy(self._tee)


def fingerprint_corpora(corpora: Iterable[Corpus], version: int) -> list[list[Any]]:
    """Activations are read in place on every start, so their path is recorded too."""
    return [
        [
            corpus.compute_fingerprint(version),
            corpus.weight,
            *map(str, corpus.paths * corpus.holds_activations),
        ]
        for corpus in corpora
    ]


def fingerprint_model(source: ModelSource, version: int, key: str = "model.name") -> dict[str, Any]:
    """Studies in formats 1 and 2 recorded only the model's name, as a config key."""
    return {key: [source.name, source.content_fingerprint]} if version >= FULL_HASH_VERSION else {}


def _find_legacy_keys(output_directory: epath.PathLike) -> list[str]:
    path = files.resolve_path(output_directory) / runs.CONFIG
    stored_config = files.read_json(path) if path.exists() else None
    if not isinstance(stored_config, dict) or not {"command", "inputs"} <= stored_config.keys():
        return []
    return [key for key in DATA_KEYS if has_legacy_listing(key, stored_config)]


def get_model_defaults(config: TrainConfig, architecture: Architecture) -> dict[str, Any]:
    architecture.check_layers(config.sae.layers or ())
    architecture.check_context(config.data.context or 0)
    return {
        "sae.layers": (architecture.layers // 2,),
        "data.context": architecture.default_context,
        "model.dtype": get_fastest_dtype(),
    }


def should_shard_model(model: ModelConfig, architecture: Architecture, device_memory: int | None) -> bool:
    if model.shard is not None:
        return model.shard
    size = count_bytes(build_layout(architecture, model.dtype or get_fastest_dtype()))
    return device_memory is not None and size > device_memory / 3


def load_split(record: dict[str, Any], run_directory: epath.Path) -> Split:
    return Split.from_json(record).map_spans(
        lambda span: span.map_run_files(lambda name: str(run_directory / name))
    )


def list_activation_files(inputs: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Return the path and the fingerprint of each .npy file in a run's recorded `inputs`."""
    return [
        (path, fingerprint)
        for key in DATA_KEYS
        for fingerprint, _, *paths in inputs.get(key, ())
        for path in paths
    ]


def move_activations(split: Split, new_paths: Mapping[str, str]) -> Split:
    return split.map_spans(lambda span: dataclasses.replace(span, path=new_paths.get(span.path, span.path)))
