"""Rows and prompts have Hugging Face's tokens, and start with a token that separates documents."""

import json

import numpy as np
import pytest
from splits import split_with_model
from tiny import (
    CHAT_TEMPLATE,
    CHAT_TOKENS,
    END_OF_TEXT,
    TURN_END,
    TURN_START,
    documents,
    write_chat_model,
    write_tokenizer,
)
from transformers import AutoTokenizer

from sae_jax.errors import UserError
from sae_jax.models.source import ModelSource

MESSAGES = [{"role": "user", "content": "hi"}]


@pytest.fixture
def chat_model(tmp_path):
    return write_chat_model(tmp_path / "model")


@pytest.mark.parametrize(
    ("settings", "bos"), [({}, END_OF_TEXT), ({"bos_token": "<|im_start|>"}, TURN_START)]
)
def test_chat_markers_in_training_text_keep_their_ids(tmp_path, settings, bos):
    model = write_chat_model(tmp_path / "model", **settings)
    texts = [f"<|im_start|>user\n{text[:20]}<|im_end|>" for text in documents(100, "abcdefgh")]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    rows = split_with_model(model, tmp_path, train=tmp_path / "a.jsonl", eval_tokens=0)[0]
    expected = np.concatenate(AutoTokenizer.from_pretrained(model)(texts)["input_ids"])
    assert (rows[::64] == bos).all()
    assert sorted(rows[rows != bos]) == sorted(expected[expected != bos])
    assert (rows == TURN_END).sum() == 100
    assert not ((rows[1:] == bos) & (rows[:-1] == bos))[np.arange(1, len(rows)) % 64 != 0].any()


@pytest.mark.parametrize("prefix", ["", "{{ bos_token }}"])
@pytest.mark.parametrize("bos_token", [None, "<|endoftext|>"])
def test_chat_prompt_equals_apply_chat_template(chat_model, prefix, bos_token):
    settings = {"bos_token": bos_token, "eos_token": "<|im_end|>", "chat_template": prefix + CHAT_TEMPLATE}
    write_tokenizer(chat_model, CHAT_TOKENS, **settings)
    expected = AutoTokenizer.from_pretrained(chat_model).apply_chat_template(
        MESSAGES, add_generation_prompt=True
    )
    assert ModelSource(chat_model).prompt_rows(["hi"], chat=True) == [expected["input_ids"]]


def test_separator_eos_is_used_as_bos(chat_model):
    write_tokenizer(chat_model, ["<pad>", "</s>"], eos_token="</s>")
    assert ModelSource(chat_model).bos == 257


def test_ordinary_token_never_becomes_bos(chat_model):
    """The config's bos_token_id is its class's default of 1, which is a quotation mark here."""
    write_tokenizer(chat_model, [], clean_up_tokenization_spaces=False)
    source = ModelSource(chat_model)
    with pytest.raises(UserError, match="no BOS"):
        source.prompt_rows(["hi"], chat=False)
    assert 1 not in source.end_tokens
    assert source.default_prefix == []


def test_lens_parses_explicit_bos(lens):
    implicit_bos, explicit_bos, inner_bos = (lens.encode([text]) for text in ("abc", "<s>abc", "ab<s>c"))
    np.testing.assert_array_equal(explicit_bos.ids, implicit_bos.ids)
    assert "".join(explicit_bos.pieces) == "<s>abc"
    assert inner_bos.mask[0].tolist() == [False, True, True, False, True]
