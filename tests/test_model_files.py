"""Files beside a model's config.json that change what transformers loads."""

import json
import shutil

import numpy as np
import pytest
import safetensors.numpy

from sae_jax.errors import UserError
from sae_jax.models import weights
from sae_jax.models.source import ModelSource
from sae_jax.runtime.sharding import make_single_device_mesh


@pytest.fixture
def model_directory(model, tmp_path):
    return shutil.copytree(model, tmp_path / "model")


@pytest.mark.parametrize("as_list", [False, True])
def test_generation_config_adds_stop_tokens(model_directory, as_list):
    (tokens,) = ModelSource(model_directory).tokenise(["abc!def"])
    settings = {"eos_token_id": [5, tokens[3]] if as_list else tokens[3]}
    (model_directory / "generation_config.json").write_text(json.dumps(settings))
    assert ModelSource(model_directory).decode_generation(tokens) == "abc"


@pytest.mark.parametrize("has_base_model", [False, True])
def test_peft_adapter_is_rejected(model_directory, has_base_model):
    (model_directory / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    if not has_base_model:
        (model_directory / "config.json").unlink()
    with pytest.raises(UserError, match=r"PEFT adapter.*merge_and_unload"):
        ModelSource(model_directory)


@pytest.mark.parametrize("stored_head", ["absent", "equal", "distinct"])
def test_distinct_stored_head_overrides_tied_embeddings(model_directory, monkeypatch, stored_head):
    monkeypatch.setattr(weights, "COMPARED_ROW_COUNT", 100, raising=False)
    config_path, weights_path = model_directory / "config.json", model_directory / "model.safetensors"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | {"tie_word_embeddings": True}))
    tensors = safetensors.numpy.load_file(weights_path)
    tensors["lm_head.weight"] = head = tensors["embed_tokens.weight"].copy()
    head[-1, -1] += stored_head == "distinct"
    if stored_head == "absent":
        del tensors["lm_head.weight"]
    safetensors.numpy.save_file(tensors, weights_path)
    decoder = ModelSource(model_directory).load(make_single_device_mesh(), "float32")
    assert (decoder.unembedding is not None) == (stored_head == "distinct")
    np.testing.assert_array_equal((decoder.unembedding or decoder.embedding).weight, head)
