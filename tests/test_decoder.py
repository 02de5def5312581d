"""Properties of the decoder. Its parity with Hugging Face is in peers/."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

import sae_jax
from sae_jax.errors import UserError
from sae_jax.models import vocabulary
from sae_jax.models.generation import generate
from sae_jax.models.hooks import Component, Patch, Record, Rewrite, Sites
from sae_jax.models.layout import build_layout
from sae_jax.runtime.execution import CPU_EXECUTION_CONFIG
from sae_jax.runtime.sharding import make_single_device_mesh

TEXTS = ["a short one", "a text that is longer"]


@pytest.fixture(scope="module")
def language_model(model):
    return sae_jax.load_model(model, "float32")


def make_patch(language_model, vector, **site):
    return Patch(Sites.at(language_model.decoder.architecture, **site), jnp.asarray(vector)[None, None])


@pytest.mark.slow
def test_logits_are_padding_invariant(language_model):
    unpadded_logits, (tokens, token_mask) = language_model.logits(TEXTS[0])[0], language_model.tokens(TEXTS)
    np.testing.assert_allclose(
        language_model.logits(TEXTS)[0, -len(unpadded_logits) :], unpadded_logits, atol=1e-5
    )
    right_padded = (jnp.roll(part[:1], len(unpadded_logits), axis=1) for part in (tokens, token_mask))
    stream, _ = language_model.decoder.run(language_model.decoder.embed(*right_padded), ())
    np.testing.assert_allclose(
        language_model.decoder.compute_logits(stream.hidden)[0, : len(unpadded_logits)],
        unpadded_logits,
        atol=1e-5,
    )


@pytest.mark.slow
def test_gradients_are_causal_and_match_jvp(language_model):
    stream = language_model.decoder.embed(*language_model.tokens(TEXTS[0]))

    def sum_hidden_at_token_5(hidden):
        return language_model.decoder.run(stream.replace(hidden=hidden), ())[0].hidden[0, 5].sum()

    gradient = jax.grad(sum_hidden_at_token_5)(stream.hidden)
    assert (np.abs(gradient[0]).max(1) > 0).tolist() == [position <= 5 for position in range(12)]
    slope = jax.jvp(sum_hidden_at_token_5, (stream.hidden,), (gradient,))[1]
    np.testing.assert_allclose(slope, jnp.square(gradient).sum(), rtol=1e-4)


def test_zero_patch_is_identity_and_patch_is_local(language_model):
    zero_patch = make_patch(language_model, np.zeros(32, np.float32), layer=[1])
    np.testing.assert_array_equal(language_model.logits(TEXTS, zero_patch), language_model.logits(TEXTS))

    tokens, token_mask = language_model.tokens(TEXTS)
    vector = np.arange(32, dtype=np.float32)
    hooks = (
        make_patch(language_model, vector, layer=[1], position=3),
        Record.at(language_model.decoder.architecture, [1], tokens.shape),
    )
    delta = language_model.decoder.run(language_model.decoder.embed(tokens, token_mask), hooks)[1][1].values[
        0
    ] - language_model.read(TEXTS, 1)
    expected = np.zeros(delta.shape)
    expected[[0, 1], np.argmax(token_mask, axis=1) + 3] = vector
    np.testing.assert_allclose(delta, expected, atol=1e-5)


@pytest.mark.slow
def test_patch_sites_share_one_compilation(language_model):
    @jax.jit
    @chex.assert_max_traces(n=1)
    def compute_last_hidden(decoder, patch):
        return decoder.run(decoder.embed(jnp.arange(8)[None]), (patch,))[0].hidden[0, -1]

    components = [component for component in Component if not component.is_inside_mlp]
    sites = [{"layer": [layer], "component": component} for layer in (0, 1) for component in components]
    patches = [make_patch(language_model, np.linspace(-1, 1, 32, dtype=np.float32), **site) for site in sites]
    individual_outputs = np.stack([compute_last_hidden(language_model.decoder, patch) for patch in patches])
    batched_outputs = jax.vmap(compute_last_hidden, (None, 0))(
        language_model.decoder, jax.tree.map(lambda *parts: jnp.stack(parts), *patches)
    )
    np.testing.assert_allclose(batched_outputs, individual_outputs, atol=1e-5)
    # Adding to the MLP's output is adding to the stream after its block, or before the next. The rest differ.
    assert len(np.unique(individual_outputs[:, 0].round(3))) == 7


@pytest.mark.slow
def test_resume_matches_full_pass(language_model):
    decoder, edit = language_model.decoder, Rewrite(1, jax.tree_util.Partial(jnp.multiply, 0.5))
    partial_stream, _ = decoder.run(decoder.embed(*language_model.tokens(TEXTS)), (), stop=2)
    resumed, _ = decoder.resume(partial_stream, (edit,), after=1)
    np.testing.assert_allclose(
        decoder.compute_logits(resumed.hidden), language_model.logits(TEXTS, edit), atol=1e-5
    )
    assert np.abs(language_model.logits(TEXTS, edit) - language_model.logits(TEXTS)).max() > 0.01


@pytest.mark.slow
def test_steered_generation_agrees_with_and_without_the_cache(language_model):
    patch = make_patch(language_model, np.linspace(-1, 1, 32, dtype=np.float32), layer=[0])
    decoder, (tokens, token_mask) = language_model.decoder, language_model.tokens(TEXTS)
    generated_tokens = generate(
        decoder, tokens, token_mask, jax.random.split(jax.random.key(0), 2), 6, temperature=0, edits=(patch,)
    )
    full_stream = decoder.embed(
        jnp.hstack([tokens, generated_tokens]), jnp.hstack([token_mask, generated_tokens >= 0])
    )
    np.testing.assert_array_equal(
        decoder.compute_logits(decoder.run(full_stream, (patch,))[0].hidden).argmax(-1)[:, -7:-1],
        generated_tokens,
    )


@pytest.mark.slow
def test_sampling_matches_model_probabilities(language_model):
    prompts = jnp.full((4000, 1), language_model.source.bos)
    samples = generate(
        language_model.decoder, prompts, prompts >= 0, jax.random.split(jax.random.key(0), 4000), 1
    )[:, 0]
    expected = np.asarray(jax.nn.softmax(language_model.logits("")[0, 0]))
    assert np.abs(np.bincount(samples, minlength=257) / 4000 - expected).max() < 4 * np.sqrt(
        expected.max() / 4000
    )


def test_load_truncates_to_depth(language_model):
    truncated_decoder = language_model.source.load(make_single_device_mesh(), "float32", depth=2)
    assert (truncated_decoder.depth, truncated_decoder.unembedding) == (2, None)
    stream, _ = truncated_decoder.run(truncated_decoder.embed(*language_model.tokens(TEXTS)), ())
    np.testing.assert_allclose(stream.hidden, language_model.read(TEXTS, 1), atol=1e-5)


@pytest.mark.parametrize("layer", [-1, 3])
def test_out_of_range_layer_is_rejected(language_model, layer):
    for attempt in (
        lambda: language_model.read(TEXTS, layer),
        lambda: language_model.logits(TEXTS, Rewrite(layer, jax.tree_util.Partial(jnp.negative))),
        lambda: Sites.at(language_model.decoder.architecture, [layer]),
    ):
        with pytest.raises(UserError, match="layers 0 to 2"):
            attempt()


def test_literal_tokenisation_ignores_special_tokens(language_model):
    assert language_model.source.bos not in language_model.source.tokenise(["x <s> y"], literal=True)[0]


@pytest.mark.slow
def test_bfloat16_model_is_differentiable_without_full_upcast(model, language_model):
    def compute_last_hidden(decoder, hidden):
        return decoder.run(decoder.embed(jnp.arange(4)[None]).replace(hidden=hidden), ())[0].hidden[0, -1, 0]

    hidden = language_model.read("abc", 0)
    bfloat16_gradient, float32_gradient = (
        jax.grad(compute_last_hidden, 1)(m.decoder, hidden)
        for m in (sae_jax.load_model(model, "bfloat16"), language_model)
    )
    np.testing.assert_allclose(bfloat16_gradient, float32_gradient, atol=0.05)

    deep_architecture = dataclasses.replace(
        language_model.decoder.architecture, layers=100, windows=(64,) * 100, mlp_width=4096
    )
    shapes = jax.tree.map(
        lambda tensor_spec: jax.ShapeDtypeStruct(tensor_spec.shape, tensor_spec.dtype),
        build_layout(deep_architecture, "bfloat16"),
    )
    memory = jax.jit(compute_last_hidden).lower(shapes, hidden).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 0.1 * memory.argument_size_in_bytes


def test_tiled_vocabulary_matches_dense_float64_softmax(language_model, monkeypatch):
    execution = dataclasses.replace(CPU_EXECUTION_CONFIG, vocabulary_tile_size=100)
    monkeypatch.setattr(vocabulary, "get_execution_config", lambda: execution)
    decoder, random = language_model.decoder, np.random.default_rng(0)
    finals, rows = random.standard_normal((2, 3, 32), np.float32), np.array([2, 0, 0])
    before, after = scipy.special.log_softmax(np.asarray(decoder.compute_logits(finals), np.float64), axis=-1)
    targets = np.tile([0, 99, 100, 157, 199, 200, 256], (3, 1))
    reference = vocabulary.Reference(jnp.asarray(before), rows)
    log_probabilities, kl = vocabulary.reduce_vocabulary(decoder, finals[1], targets, reference)
    np.testing.assert_allclose(log_probabilities, after[:, targets[0]], atol=1e-5)
    np.testing.assert_allclose(kl, (np.exp(before[rows]) * (before[rows] - after)).sum(1), atol=1e-5)
