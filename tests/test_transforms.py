"""SAEs and models are pytrees with pure methods, under every JAX transform."""

import functools

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from tiny import dense_codes

import sae_jax as sj
from sae_jax.control.additions import Additions, TermBuilder
from sae_jax.control.sweep import Sweep
from sae_jax.models.hooks import Component, Patch, Record, Rewrite, Sites
from sae_jax.probing.lens import FeatureId
from sae_jax.sae.autoencoder import Autoencoder
from sae_jax.sae.autoencoder_type import AutoencoderType
from sae_jax.sae.parameters import Parameters, SiteStatistics
from sae_jax.sae.record import Origin
from sae_jax.sae.types import TYPES

RNG = np.random.default_rng(0)
X, TANGENT = RNG.standard_normal((2, 3, 5, 8), np.float32)
ARRAYS = [RNG.standard_normal(shape, np.float32) for shape in [(256, 8), 256, (256, 8), 8]]


@pytest.fixture(params=TYPES)
def sae(request):
    """An SAE as training saves it for each type. Those with thresholds overflow the capacity of 4."""
    sae_type, (encoder, encoder_bias, decoder, decoder_bias) = TYPES[request.param](4), ARRAYS
    thresholds = np.linspace(-0.4, 0.4, 256, dtype=np.float32) if sae_type.learns_thresholds else None
    parameters = Parameters(
        decoder, encoder - decoder, encoder_bias - encoder @ decoder_bias, decoder_bias, np.eye(8), thresholds
    )
    statistics, batch_threshold = SiteStatistics(0, 1, np.inf), 0.5 if sae_type.has_batch_threshold else None
    weights = AutoencoderType().fold_parameters(parameters, [statistics], batch_threshold, 4)
    return sj.Sae(jax.device_get(weights.replace(k=4)), Origin(), None)


def reconstruct(sae, x):
    return sae.decode(sae.encode(x))


def compute_reference(sae):
    """Return the codes, the output and its derivative along TANGENT, in float64."""
    encoder, encoder_bias, decoder, decoder_bias = (array.astype(np.float64) for array in ARRAYS)
    scores = (X - decoder_bias) @ encoder.T + encoder_bias
    codes = (
        dense_codes(scores, 4) if sae.weights.threshold is None else scores * (scores > sae.weights.threshold)
    )
    return codes, codes @ decoder + decoder_bias, ((TANGENT @ encoder.T) * (codes > 0)) @ decoder


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-3)


def test_sae_jit_and_vmap_match_eager(sae):
    codes, output, _ = compute_reference(sae)
    # The first use is inside a trace, which must not leak tracers.
    assert_close(jax.jit(sae.encode)(X).dense(256), codes)
    assert_close(sae.encode(X).dense(256), codes)
    assert_close(sae.decode(codes), output)
    for function in (reconstruct, jax.jit(reconstruct), jax.vmap(reconstruct, (None, 0))):
        assert_close(function(sae, X), output)


def test_sae_derivatives_equal_the_dense_reference(sae):
    codes, _, derivative = compute_reference(sae)
    assert_close(jax.jvp(lambda x: reconstruct(sae, x), (X,), (TANGENT,))[1], derivative)
    sae_gradient, x_gradient = jax.grad(lambda sae, x: reconstruct(sae, x).sum(), (0, 1))(sae, X)
    assert_close((x_gradient * TANGENT).sum(), derivative.sum())
    assert_close(sae_gradient.weights.decoder[:, 0], codes.sum((0, 1)))


def test_sae_works_inside_a_flax_module_and_is_traced_once(sae):
    class Probe(nn.Module):
        sae: sj.Sae

        @nn.compact
        def __call__(self, x):
            return self.param("scale", nn.initializers.ones, ()) * reconstruct(self.sae, x).sum()

    chex.clear_trace_counter()
    parameters = Probe(sae).init(jax.random.key(0), X)
    compute_gradient = jax.jit(
        chex.assert_max_traces(lambda sae, x: jax.grad(Probe(sae).apply)(parameters, x), n=1)
    )
    compute_gradient(jax.tree.map(np.copy, sae), TANGENT)
    _, output, derivative = compute_reference(sae)
    assert_close(compute_gradient(sae, X)["params"]["scale"], output.sum())
    apply = functools.partial(Probe(sae).apply, parameters)
    assert_close(jax.vmap(apply)(X), output.sum((1, 2)))
    assert_close(jax.jvp(apply, (X,), (TANGENT,))[1], derivative.sum())


def test_sae_rejects_mismatched_shapes():
    sae = sj.Sae(Autoencoder(*ARRAYS, k=4), Origin(), None)
    codes = sae.encode(X)
    for call, name in [
        (lambda: sae.decode(codes, X.swapaxes(0, 1)), "activations"),
        (lambda: sae.decode(codes._replace(indices=codes.indices[0])), "codes.indices"),
        (lambda: sae.decode(X), "dense codes"),
        (lambda: sae.encode(X, where=np.ones(3, bool)), "where"),
    ]:
        with pytest.raises(sj.UserError, match=name):
            call()


def test_model_is_jit_argument_and_accepts_token_ids(lens):
    model = lens.model
    ids, expected = model.tokens("abc")[0], model.logits("abc")
    assert_close(jax.jit(lambda model, ids: model.logits(ids))(model, ids), expected)
    with pytest.raises(sj.UserError, match="token id is out of range"):
        model.logits([1, 257])


@pytest.mark.slow
def test_mlp_sites_match_reference(lens):
    decoder, components = lens.model.decoder, [*list(Component)[5:], Component.MLP_OUT]
    stream = decoder.embed(*lens.model.tokens("abc"))
    record = Record.at(decoder.architecture, [1] * 4, (1, 4), components)
    mlp_in, normed, neurons, mlp_out = np.asarray(decoder.run(stream, (record,))[1][0].values)[:, 0]
    block, x = jax.tree.map(lambda stacked: np.asarray(stacked[1]), decoder.blocks), mlp_in[:, :32]
    assert_close(normed[:, :32], x / np.sqrt(np.mean(x**2, 1, keepdims=True)) * block.mlp_norm.scale)
    gate = normed[:, :32] @ block.gate.weight.T
    assert_close(neurons, gate / (1 + np.exp(-gate)) * (normed[:, :32] @ block.up.weight.T))
    assert_close(mlp_out[:, :32], neurons @ block.down.weight.T)
    patches = (
        Patch(Sites.at(decoder.architecture, [1], component), vector[None, None])
        for component, vector in [
            (Component.NEURONS, np.eye(48)[40]),
            (Component.MLP_OUT, block.down.weight[:, 40]),
        ]
    )
    assert_close(*(lens.model.logits("abc", patch) for patch in patches))


@pytest.mark.slow
def test_frozen_model_without_mlps_is_linear_in_its_embeddings(lens):
    decoder = lens.model.decoder
    stream = decoder.embed(*lens.model.tokens("abc de"))
    no_mlps = tuple(Rewrite(n, jax.tree_util.Partial(jnp.zeros_like), Component.MLP_OUT) for n in range(3))

    def differentiate(decoder):
        def compute_logits(hidden):
            return decoder.compute_logits(decoder.run(stream.replace(hidden=hidden), no_mlps)[0].hidden)

        return jax.jvp(compute_logits, (stream.hidden,), (stream.hidden,))

    assert_close(*differentiate(decoder.freeze()))
    assert not np.allclose(*differentiate(decoder), atol=0.1)


def test_ablation_sweep_copies_no_activations_to_the_host(lens, monkeypatch):
    shapes = []

    def spy_on(convert):
        def record_shape(value, *arguments, **options):
            shapes.extend(leaf.shape for leaf in jax.tree.leaves(value) if isinstance(leaf, jax.Array))
            return convert(value, *arguments, **options)

        return record_shape

    for module, name in [(np, "asarray"), (np, "array"), (jax, "device_get")]:
        monkeypatch.setattr(module, name, spy_on(getattr(module, name)))
    sweep = Sweep(lens, ["abc de", "fgh"])
    edits = [[TermBuilder(sweep).ablate_feature(FeatureId(0, feature))] for feature in range(20)]
    assert np.abs(sweep.measure_readouts(Additions(sweep, edits))).max() > 0
    assert shapes
    # The lens's context is 32 too, so an activation is identified by its three axes.
    assert not [shape for shape in shapes if len(shape) == 3 and shape[-1] == 32]
