"""A loaded model: its activations, logits and generations, under edits."""

import dataclasses
import functools
import itertools
import operator
import os
from collections.abc import Sequence
from typing import cast, overload

import chex
import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from sae_jax.errors import UserError, get_first_line
from sae_jax.models.batching import pad_left, round_up_length
from sae_jax.models.decoder import Decoder
from sae_jax.models.generation import generate_rows
from sae_jax.models.hooks import AdditiveHook, Component, Hook, Patch, Record, Rewrite
from sae_jax.models.source import ModelSource
from sae_jax.runtime.hardware import get_fastest_dtype
from sae_jax.runtime.sharding import make_single_device_mesh

MODEL_FILES = ["*.json", "*.safetensors", "*.jinja", "merges.txt", "tokenizer.model"]
MAX_HOST_SLICE_SIZE = 2**26
"""In bytes. A slice on the device is compiled for each length, which takes longer than copying this much."""

type ModelInput = str | Sequence[str] | Sequence[int] | Int[ArrayLike, "*batch tokens"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class LanguageModel:
    """A loaded model with its tokenizer: a pytree whose leaves are its weights."""

    source: ModelSource = dataclasses.field(metadata={"static": True})
    decoder: Decoder

    @property
    def mesh(self) -> Mesh:
        return cast(Mesh, cast(NamedSharding, self.decoder.embedding.weight.sharding).mesh)

    @property
    def dtype(self) -> str:
        return self.decoder.embedding.weight.dtype.name

    def with_bos(self, bos: int | None) -> LanguageModel:
        return dataclasses.replace(self, source=self.source.with_bos(bos))

    def tokens(
        self, texts: str | Sequence[str]
    ) -> tuple[Int[Array, "batch tokens"], Bool[Array, "batch tokens"]]:
        """Return left-padded ids that start with BOS, and the mask of non-padding tokens."""
        rows = self.source.tokenise_with_bos(_list_texts(texts))
        self.decoder.architecture.check_context(max_length := max(map(len, rows)))
        tokens, valid_mask = pad_left(rows, max_length, self.source.document_separator or 0)
        return jnp.asarray(tokens), jnp.asarray(valid_mask)

    def read(
        self, texts: ModelInput, layer: int, component: Component = Component.RESID_POST
    ) -> Float[Array, "batch tokens width"]:
        """The activations at a site, laid out like `tokens(texts)`. No later layer is run."""
        tokens, valid_mask, token_count = self._prepare_input(texts, can_pad=True)
        record = Record.at(self.decoder.architecture, [layer], np.shape(tokens), component)
        return _remove_padding(_read_activations(self.decoder, tokens, valid_mask, record), token_count)

    def logits(self, texts: ModelInput, *edits: Hook) -> Float[Array, "batch tokens vocabulary"]:
        """Return the logits under `edits`, laid out like `tokens(texts)`. Token ids get no BOS."""
        # Another hook may hold arrays that are laid out like the tokens.
        can_pad = all(isinstance(edit, AdditiveHook | Patch) for edit in edits)
        tokens, valid_mask, token_count = self._prepare_input(texts, can_pad)
        return _remove_padding(
            _compute_logits(self.decoder, tokens, valid_mask, self._merge_edits(edits)), token_count
        )

    @overload
    def generate(  # type: ignore[overload-overlap]
        self,
        prompts: str,
        *edits: Hook,
        length: int = ...,
        temperature: float = ...,
        seed: int = ...,
        chat: bool | None = ...,
    ) -> str: ...

    @overload
    def generate(
        self,
        prompts: Sequence[str],
        *edits: Hook,
        length: int = ...,
        temperature: float = ...,
        seed: int = ...,
        chat: bool | None = ...,
    ) -> list[str]: ...

    def generate(
        self,
        prompts: str | Sequence[str],
        *edits: Hook,
        length: int = 32,
        temperature: float = 0.0,
        seed: int = 0,
        chat: bool | None = None,
    ) -> str | list[str]:
        """Continue each prompt by up to `length` tokens under `edits`. Temperature 0 is greedy.

        A prompt goes in the chat template if the model has one, unless `chat` is false.
        """
        if length < 1 or temperature < 0:
            raise UserError(
                f"generate needs length >= 1 and temperature >= 0, and got {length} and {temperature}"
            )
        rows = self.source.prompt_rows(_list_texts(prompts), chat)
        generated = generate_rows(self.decoder, rows, self._merge_edits(edits), length, temperature, seed)
        texts = [self.source.decode_generation(row) for row in generated.tolist()]
        return texts[0] if isinstance(prompts, str) else texts

    def __repr__(self) -> str:
        architecture = self.source.architecture
        return (
            f"LanguageModel({self.source.name}, {architecture.layers} layers of width {architecture.width})"
        )

    def _merge_edits(self, edits: Sequence[Hook]) -> tuple[Hook, ...]:
        layers = (edit.layer for edit in edits if isinstance(edit, Rewrite))
        self.decoder.architecture.check_layers(
            int(layer) for layer in layers if not isinstance(layer, jax.core.Tracer)
        )
        merged: list[Hook] = []
        for is_additive, group in itertools.groupby(edits, lambda edit: isinstance(edit, AdditiveHook)):
            hooks = list(group)
            merged += [functools.reduce(operator.add, hooks)] if is_additive else hooks
        return tuple(merged)

    def _prepare_input(
        self, texts: ModelInput, can_pad: bool
    ) -> tuple[Int[ArrayLike, "batch padded"], Bool[ArrayLike, "batch padded"], int]:
        """Return the ids, the mask of valid ones, and their length before padding to a compiled shape."""
        architecture = self.decoder.architecture
        if isinstance(texts, str) or (
            isinstance(texts, Sequence) and all(isinstance(text, str) for text in texts)
        ):
            rows = self.source.tokenise_with_bos(_list_texts(cast(Sequence[str], texts)))
            architecture.check_context(token_count := max(map(len, rows)))
            length = (
                min(round_up_length(token_count, 2), architecture.max_context) if can_pad else token_count
            )
            return *pad_left(rows, length, self.source.document_separator or 0), token_count
        ids = jnp.atleast_2d(jnp.asarray(texts))
        chex.assert_rank(ids, 2)
        chex.assert_type(ids, int)
        architecture.check_context(ids.shape[1])
        is_valid = ((ids >= 0) & (ids < architecture.vocabulary)).all()
        if not isinstance(is_valid, jax.core.Tracer) and not is_valid:
            raise UserError(f"a token id is out of range: this model has 0 to {architecture.vocabulary - 1}")
        return ids, np.ones(ids.shape, bool), ids.shape[1]


def load_model(
    name: str | os.PathLike[str] | ModelSource,
    dtype: str | None = None,
    *,
    mesh: Mesh | None = None,
    revision: str | None = None,
) -> LanguageModel:
    """Load a model from the Hub or a directory, by default onto one device in its fastest dtype.

    Each device of `mesh` gets a copy. `revision` is a branch or commit of a Hub model.
    """
    if revision is not None:
        name = _download_revision(str(name), revision)
    source = name if isinstance(name, ModelSource) else ModelSource(name)
    return LanguageModel(source, source.load(mesh or make_single_device_mesh(), dtype or get_fastest_dtype()))


def _download_revision(name: str, revision: str) -> str:
    """The snapshot's directory becomes the model's name, so that a run on it records the commit."""
    try:
        return huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=MODEL_FILES)
    except (OSError, ValueError) as error:
        raise UserError(f"cannot download revision {revision} of {name}: {get_first_line(error)}") from error


def _list_texts(texts: str | Sequence[str]) -> Sequence[str]:
    if not isinstance(texts, str) and not len(texts):
        raise UserError("give at least one text")
    return [texts] if isinstance(texts, str) else texts


def _remove_padding(
    values: Float[Array, "batch padded size"], token_count: int
) -> Float[Array, "batch tokens size"]:
    if token_count == values.shape[1]:
        return values
    if isinstance(values, jax.core.Tracer) or values.nbytes > MAX_HOST_SLICE_SIZE:
        return values[:, -token_count:]
    return jax.device_put(np.ascontiguousarray(np.asarray(values)[:, -token_count:]))


@jax.jit
def _read_activations(
    decoder: Decoder,
    tokens: Int[Array, "batch tokens"],
    valid_mask: Bool[Array, "batch tokens"],
    record: Record,
) -> Float[Array, "batch tokens width"]:
    return decoder.run(decoder.embed(tokens, valid_mask), (record,), stop=record.layers.max() + 1)[1][
        0
    ].values[0]


@jax.jit
def _compute_logits(
    decoder: Decoder,
    tokens: Int[Array, "batch tokens"],
    valid_mask: Bool[Array, "batch tokens"],
    edits: tuple[Hook, ...],
) -> Float[Array, "batch tokens vocabulary"]:
    return decoder.compute_logits(decoder.run(decoder.embed(tokens, valid_mask), edits)[0].hidden)
