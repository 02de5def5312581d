"""A Hugging Face model's config, tokenizer and weight files, by name or directory."""

import copy
import dataclasses
import functools
import hashlib
import itertools
import json
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from etils import epath
from jax.sharding import Mesh
from tokenizers.decoders import DecodeStream
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig
from transformers.utils import GENERATION_CONFIG_NAME, cached_file, find_adapter_config_file

from sae_jax.errors import UserError, get_first_line
from sae_jax.models.architecture import Architecture, check_family, read_architecture
from sae_jax.models.decoder import Decoder
from sae_jax.models.layout import build_layout
from sae_jax.models.weights import WeightFiles
from sae_jax.runtime import files
from sae_jax.runtime.fingerprints import fingerprint_values


class TokenisedText(NamedTuple):
    text: str
    ids: list[int]
    ends: list[int]
    """Each token's end offset in `text`. The tokens of one multi-byte character share an offset."""

    def truncate(self, token_count: int) -> TokenisedText:
        ends = self.ends[:token_count]
        return TokenisedText(self.text[: ends[-1]], self.ids[:token_count], ends)


class ModelSource:
    """A model's config, tokenizer and fingerprints. The constructor reads only the config."""

    def __init__(self, name: str | os.PathLike[str]) -> None:
        self.name = os.path.abspath(name) if os.path.isdir(name) else os.fspath(name)
        try:
            settings, _ = PreTrainedConfig.get_config_dict(self.name)
            adapter_config = find_adapter_config_file(self.name)
        except (OSError, ValueError) as error:
            cause = get_first_line(error)
            raise UserError(
                f"cannot read the model {self.name} from a directory or the Hub: {cause}"
            ) from error
        if adapter_config:
            raise UserError(
                f"the model {self.name} has a PEFT adapter (adapter_config.json), which is not supported: "
                "save the result of merge_and_unload() to a new directory, or name the base model"
            )
        if not settings:
            raise UserError(f"the model {self.name} has no config.json")
        check_family(settings.get("model_type"))
        # The private keys hold the Hub's commit, which changes with a model card.
        self._settings = {key: value for key, value in settings.items() if not key.startswith("_")}
        self._config = AutoConfig.for_model(**settings)
        self.architecture: Architecture = read_architecture(self._config)

    @functools.cached_property
    def tokenizer(self) -> Any:
        try:
            tokenizer = AutoTokenizer.from_pretrained(self.name, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise UserError(f"cannot read the tokenizer of {self.name}: {get_first_line(error)}") from error
        # Without tokenizer files, transformers silently builds an empty tokenizer.
        if not tokenizer.encode("a", add_special_tokens=False) or len(tokenizer) <= len(
            tokenizer.all_special_ids
        ):
            raise UserError(f"the model {self.name} has no tokenizer files")
        return tokenizer

    @functools.cached_property
    def bos(self) -> int:
        """The token that starts every row and every document."""
        if self.document_separator is None:
            raise UserError(
                f"the tokenizer of {self.name} has no BOS, no EOS and no <|endoftext|> to start a row with: "
                "set bos_token in its tokenizer_config.json"
            )
        return self.document_separator

    @functools.cached_property
    def document_separator(self) -> int | None:
        """BOS, or else the special token between pretraining documents. A chat model's EOS ends a turn."""
        tokenizer = self.tokenizer
        special_ids = {token.content: index for index, token in tokenizer.added_tokens_decoder.items()}
        is_end_of_turn = str(tokenizer.eos_token) in str(tokenizer.chat_template or "")
        # A config class fills in a default id, which may be an ordinary word's.
        configured_bos = self._config.bos_token_id
        candidates = (
            tokenizer.bos_token_id,
            special_ids.get("<|endoftext|>"),
            None if is_end_of_turn else tokenizer.eos_token_id,
            configured_bos if configured_bos in special_ids.values() else None,
            tokenizer.eos_token_id,
        )
        return next((int(token) for token in candidates if token is not None), None)

    def with_bos(self, bos: int | None) -> ModelSource:
        """Return this model with the BOS that a stored run or SAE used, if it recorded one."""
        if bos is None:
            return self
        source = copy.copy(self)
        source.bos = bos
        return source

    @functools.cached_property
    def default_prefix(self) -> list[int]:
        """The prefix that the tokenizer adds by default: a BOS for Llama and Gemma, none for GPT-2."""
        first_token = self.tokenizer.encode("a")[0]
        return [first_token] * (first_token == self.tokenizer.bos_token_id)

    @functools.cached_property
    def end_tokens(self) -> set[int]:
        """The token ids that end a generated text."""
        path = cached_file(self.name, GENERATION_CONFIG_NAME, _raise_exceptions_for_missing_entries=False)
        generation_config: Any = files.read_json(epath.Path(path)) if path else {}
        configured = [
            *np.ravel(self._config.eos_token_id).tolist(),
            *np.ravel(generation_config.get("eos_token_id")).tolist(),
        ]
        tokenizer_ids = (self.tokenizer.bos_token_id, self.tokenizer.eos_token_id)
        return {token for token in (*tokenizer_ids, *configured) if token is not None}

    @functools.cached_property
    def _weight_files(self) -> WeightFiles:
        return WeightFiles(self.name)

    @functools.cached_property
    def fingerprint(self) -> str:
        return self._weight_files.fingerprint(build_layout(self.architecture, "float32"))

    @functools.cached_property
    def content_fingerprint(self) -> str:
        """A hash of everything that determines the output. `fingerprint` is partial and dtype-invariant."""
        tokenizer = json.loads(self.tokenizer.backend_tokenizer.to_str())
        return fingerprint_values(
            # Reading it checks the first weights' shapes before a run is recorded.
            self.fingerprint,
            self._weight_files.fingerprint_files(),
            self._settings,
            # The remaining keys hold the settings of the tokenizer's last call.
            [tokenizer[key] for key in ("added_tokens", "normalizer", "pre_tokenizer", "model")],
            self.tokenizer.chat_template,
            [self.document_separator, self.default_prefix, sorted(self.end_tokens)],
        )

    @functools.cached_property
    def tokenizer_fingerprint(self) -> str:
        vocabulary = json.dumps(self.tokenizer.get_vocab(), sort_keys=True)
        return hashlib.sha256(vocabulary.encode()).hexdigest()[:16]

    def tokenise(self, texts: Sequence[str], literal: bool = False) -> list[list[int]]:
        """Return Hugging Face's ids with nothing added. If `literal`, a spelled special token stays text."""
        return self._encode(texts, split_special_tokens=literal)["input_ids"]

    def tokenise_with_bos(self, texts: Sequence[str]) -> list[list[int]]:
        """Start each row with one BOS. Text that a chat template rendered may have it already."""
        return [ids if ids[:1] == [self.bos] else [self.bos, *ids] for ids in self.tokenise(texts)]

    def attach_text(self, ids: list[int]) -> TokenisedText:
        """Decode stored ids, which stay as they are. A character that the last id cuts is dropped."""
        stream, backend = DecodeStream(skip_special_tokens=False), self.tokenizer.backend_tokenizer
        pieces = [stream.step(backend, token) or "" for token in ids]
        ends = list(itertools.accumulate(map(len, pieces)))
        # The stream gives a character at its last byte, and `ends` at its first.
        for index in reversed(range(len(ids) - 1)):
            ends[index] = ends[index] if pieces[index] else ends[index + 1]
        return TokenisedText("".join(pieces), ids, ends)

    def tokenise_with_ends(self, texts: Sequence[str]) -> list[TokenisedText]:
        encoded, results = self._encode(texts, return_offsets_mapping=True), []
        for text, ids, offsets in zip(texts, encoded["input_ids"], encoded["offset_mapping"], strict=True):
            ends = list(itertools.accumulate((end for _, end in offsets), max))
            results.append(TokenisedText(text, ids, [*ends[:-1], len(text)][: len(ids)]))
        return results

    def render_chat(self, message: str) -> str:
        """Render `message` as a user turn in the chat template, followed by the generation prompt."""
        if not self.tokenizer.chat_template:
            raise UserError(f"the model {self.name} has no chat template")
        for special_token in filter(str.strip, self.tokenizer.added_tokens_encoder):
            # A zero-width space keeps the message from ending its own turn.
            message = message.replace(special_token, f"{special_token[0]}\u200b{special_token[1:]}")
        messages = [{"role": "user", "content": message}]
        return self.tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True, enable_thinking=False
        )

    def tokenise_chat_prompt(self, message: str) -> list[int]:
        """Return the template's tokens, with a BOS only if the template has one."""
        return self.tokenise([self.render_chat(message)])[0]

    def uses_chat(self, requested_chat: bool | None) -> bool:
        """Return `requested_chat` or, if it is None, whether the tokenizer has a chat template."""
        return bool(self.tokenizer.chat_template) if requested_chat is None else requested_chat

    def prompt_rows(self, prompts: Sequence[str], chat: bool | None) -> list[list[int]]:
        return (
            [*map(self.tokenise_chat_prompt, prompts)]
            if self.uses_chat(chat)
            else self.tokenise_with_bos(prompts)
        )

    def decode_generation(self, tokens: Sequence[int]) -> str:
        """Decode up to the first end token, and drop a trailing incomplete character."""
        text = itertools.takewhile(lambda token: token not in self.end_tokens, tokens)
        return self.tokenizer.decode(list(text)).rstrip("\ufffd")

    def _encode(self, texts: Sequence[str], **options: bool) -> Any:
        options |= {"add_special_tokens": False, "return_attention_mask": False}
        encoded = self.tokenizer(list(texts), verbose=False, **options)
        max_token_id = max((max(row, default=0) for row in encoded["input_ids"]), default=0)
        if max_token_id >= self.architecture.vocabulary:
            raise UserError(
                f"the tokenizer of {self.name} gives token {max_token_id}, which the model does not have"
            )
        return encoded

    def load(self, mesh: Mesh, dtype: str, depth: int | None = None, split: bool = False) -> Decoder:
        architecture = self.architecture
        # As in transformers, a stored lm_head that differs from the embedding overrides tie_word_embeddings.
        if depth is None and architecture.tied_embeddings:
            untied = dataclasses.replace(architecture, tied_embeddings=False)
            architecture = (
                untied
                if self._weight_files.has_distinct_head(build_layout(untied, "float32"))
                else architecture
            )
        return self._weight_files.load(
            build_layout(architecture, dtype, depth, mesh.size if split else 1), mesh
        )
