"""Compare the decoder with Hugging Face's, in float32."""

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from tiny import BOS, write_model

import sae_jax
from sae_jax.models.hooks import Component, Patch, Record, Sites
from sae_jax.models.source import ModelSource

pytestmark = pytest.mark.peers

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
SIZES |= {"num_hidden_layers": 3, "vocab_size": 101, "max_position_embeddings": 64}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 100.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
}
CONFIGS = {
    "gpt2": transformers.GPT2Config(n_embd=32, n_head=4, n_layer=3, vocab_size=101, n_positions=64),
    "llama": transformers.LlamaConfig(**SIZES, attention_bias=True, mlp_bias=True),
    "llama3": transformers.LlamaConfig(
        **SIZES, rope_parameters={**LLAMA3, "original_max_position_embeddings": 32}
    ),
    "linear rope": transformers.LlamaConfig(
        **SIZES, rope_parameters={"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}
    ),
    "gemma2": transformers.Gemma2Config(
        **SIZES,
        head_dim=12,
        sliding_window=5,
        query_pre_attn_scalar=7,
        attn_logit_softcapping=2.0,
        final_logit_softcapping=3.0,
    ),
    "qwen2": transformers.Qwen2Config(
        **SIZES, use_sliding_window=True, sliding_window=6, max_window_layers=1
    ),
    "qwen3": transformers.Qwen3Config(**SIZES, head_dim=16, tie_word_embeddings=True),
}


def build_random_model(family):
    """Every weight is random, so that no bias or norm is trivial."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(CONFIGS[family], attn_implementation="eager").eval()
    for name, weight in model.named_parameters():
        torch.nn.init.normal_(weight, 0.7 if "norm.weight" in name or ".ln_" in name else 0, 0.25)
    return model


def get_blocks(model):
    return model.transformer.h if model.config.model_type == "gpt2" else model.model.layers


def assert_close(actual, expected, token_mask):
    actual, expected = np.asarray(actual)[token_mask], expected.numpy()[token_mask]
    assert np.abs(actual - expected).max() <= 1e-4 * np.abs(expected).max()


def assert_matches_reference(reference, decoder, tokens, token_mask, edits=()):
    residuals = []
    for block in get_blocks(reference):
        block.register_forward_hook(lambda _, __, output: residuals.append(output))
    mask = torch.tensor(token_mask).long()
    with torch.no_grad():
        logits = reference(
            torch.tensor(tokens).long(), attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(0)
        ).logits
    record = Record.at(decoder.architecture, range(decoder.depth), tokens.shape)
    stream, (*_, record) = decoder.run(
        decoder.embed(jnp.asarray(tokens), jnp.asarray(token_mask)), (*edits, record)
    )
    assert_close(decoder.compute_logits(stream.hidden), logits, token_mask)
    # Position 0 is left out, since its huge norm would set the scale.
    after_first_mask = token_mask & (token_mask.cumsum(1) > 1)
    for recorded, expected in zip(record.values, residuals, strict=True):
        assert_close(recorded, expected, after_first_mask)


TOKENS = np.random.default_rng(0).integers(0, 101, (2, 24))
LEFT_PADDED = np.arange(24)[None] >= np.array([[0], [7]])


@pytest.mark.parametrize("family", CONFIGS)
def test_tiny_random_models_match(family, tmp_path):
    reference = build_random_model(family)
    reference.save_pretrained(tmp_path, max_shard_size="20KB" if family == "llama" else "1GB")
    assert_matches_reference(reference, sae_jax.load_model(tmp_path, "float32").decoder, TOKENS, LEFT_PADDED)


@pytest.mark.parametrize("family", ["gpt2", "qwen3"])
def test_distinct_head_with_tied_embeddings_matches(family, tmp_path):
    model = build_random_model(family)
    model.save_pretrained(tmp_path)
    tensors = safetensors.torch.load_file(tmp_path / "model.safetensors")
    tensors["lm_head.weight"] = torch.randn_like(model.lm_head.weight)
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager")
    assert_matches_reference(reference, sae_jax.load_model(tmp_path, "float32").decoder, TOKENS, LEFT_PADDED)


def test_generation_stops_at_a_token_from_generation_config(tmp_path):
    write_model(tmp_path)
    prompt, options = torch.tensor([[BOS, 70, 71]]), {"do_sample": False, "max_new_tokens": 16}
    reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    full_tokens = reference.generate(prompt, **options)[0, 3:].tolist()
    transformers.GenerationConfig(eos_token_id=[full_tokens[3]]).save_pretrained(tmp_path)
    truncated_tokens = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).generate(
        prompt, **options
    )[0, 3:-1]
    source = ModelSource(tmp_path)
    assert 0 < len(truncated_tokens) <= 3
    assert source.decode_generation(full_tokens) == source.tokenizer.decode(truncated_tokens).rstrip("\ufffd")


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_real_models_match(name):
    reference = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, attn_implementation="eager"
    )
    model = sae_jax.load_model(name, "float32")
    tokens, token_mask = model.tokens(
        ["The contract was signed in Kyoto, late in the autumn of 1869.", "契約を結ぶ。"]
    )
    assert_matches_reference(reference, model.decoder, np.asarray(tokens), np.asarray(token_mask))


@pytest.mark.parametrize("family", ["qwen3", "gemma2"])
def test_patches_match_pytorch_hooks_for_all_components(family, tmp_path):
    reference = build_random_model(family)
    reference.save_pretrained(tmp_path)
    decoder = sae_jax.load_model(tmp_path, "float32").decoder
    architecture, blocks = decoder.architecture, get_blocks(reference)
    head_width = architecture.head_width
    vectors = np.random.default_rng(1).standard_normal((5, 1, 4 * head_width), np.float32)

    def add_vector(value, site, columns):
        value = value.clone()
        value[[0, 1], [3, 10], columns] += torch.tensor(vectors[site, 0, columns])
        return value

    all_columns, is_gemma = slice(32), family == "gemma2"
    blocks[0].self_attn.o_proj.register_forward_pre_hook(
        lambda _, x: add_vector(x[0], 0, slice(2 * head_width, 3 * head_width))
    )
    attention = blocks[1].post_attention_layernorm if is_gemma else blocks[1].self_attn.o_proj
    mlp = blocks[1].post_feedforward_layernorm if is_gemma else blocks[1].mlp
    for site, module in enumerate([attention, mlp, blocks[2]], start=1):
        module.register_forward_hook(lambda _, __, output, site=site: add_vector(output, site, all_columns))
    blocks[0].register_forward_pre_hook(lambda _, x: (add_vector(x[0], 4, all_columns), *x[1:]))
    components = [component for component in Component if not component.is_inside_mlp]
    sites = Sites.at(architecture, [0, 1, 1, 2, 0], components, head=[2, -1, -1, -1, -1], position=3)
    assert_matches_reference(
        reference, decoder, TOKENS, LEFT_PADDED, edits=(Patch(sites, jnp.asarray(vectors)),)
    )
