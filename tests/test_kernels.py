from typing import get_args

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from jax.sharding import AbstractDevice, AbstractMesh, AxisType
from tiny import dense_codes

from sae_jax.config.schema import KernelsName
from sae_jax.errors import UserError
from sae_jax.sae.autoencoder_type import AutoencoderType
from sae_jax.sae.gradients import Objective, TokenBatch
from sae_jax.sae.kernels import Codes, choose_training_kernels, create_kernels, get_default_kernels
from sae_jax.sae.parameters import Parameters, SiteStatistics
from sae_jax.sae.types import TYPES, TopK

TIED = AutoencoderType.encoder_form
EXACT = [name for name in get_args(KernelsName) if name not in ("paired", "fused_gpu")]


def sample_parameters(random, latent_count=40, width=12):
    shapes = [(latent_count, width), (latent_count, width), (latent_count,), (width,), (width, width)]
    return Parameters(*(0.3 * random.standard_normal(shape, np.float32) for shape in shapes))


@jax.jit(static_argnames="objective")
def compute_gradient(objective, parameters, x, targets, mask, dead):
    """Return the squared error and the dense gradient."""
    rows, batch = objective.get_product_rows(parameters), TokenBatch(x, targets, mask)
    gradient, outputs = objective.backpropagate(parameters, rows, batch, dead)
    return jnp.square(outputs.residual).sum(), objective.densify_gradient(gradient)


@pytest.mark.parametrize("name", ["gathers", "pallas_tpu"])
@pytest.mark.parametrize(("latents", "k"), [(2048, 8), (4096, 64), (100, 7), (64, 64)])
def test_top_k_is_exact(name, latents, k):
    scores = np.random.default_rng(k).standard_normal((9, latents), np.float32)
    scores[0, 32 : 32 + min(k, 32)] += 10  # All the winners lie in one group.
    scores[1] = 0.5  # All tie.
    values, indices = jax.jit(create_kernels(name).top_k, static_argnums=1)(scores, k)
    np.testing.assert_array_equal(values, -np.sort(-scores)[:, :k])
    np.testing.assert_array_equal(np.take_along_axis(scores, np.asarray(indices), 1), values)
    assert all(len(set(row)) == k for row in indices.tolist())


@pytest.mark.parametrize(("name", "dtype"), [("gathers", "bfloat16"), ("pallas_tpu", "float32")])
def test_top_k_takes_no_latent_twice_when_few_are_allowed(name, dtype):
    scores = np.full((1, 512), -np.inf, np.float32)
    scores[0, [3, 400]] = 1, 2
    values, indices = jax.jit(create_kernels(name, dtype).top_k, static_argnums=1)(scores, 4)
    assert (values[0] > 0).tolist() == [True, True, False, False]
    assert indices[0, :2].tolist() == [400, 3]


def test_unstable_top_k_never_sees_a_tie(monkeypatch):
    top_k, keys = jax.lax.top_k, []
    monkeypatch.setattr(
        jax.lax, "top_k", lambda operand, k, **options: keys.append(operand) or top_k(operand, k)
    )
    scores = np.random.default_rng(0).integers(1, 4, (5, 1000)).astype(np.float32)
    values, _ = create_kernels("gathers", "bfloat16").select_largest(jnp.asarray(scores), 7)
    np.testing.assert_array_equal(values, 3)
    assert [len(set(row)) for row in keys[0].tolist()] == [1000] * 5


def test_dense_codes_ignore_unused_entries_that_repeat_an_index():
    codes = Codes(jnp.array([[0.0, 2.0, 0.0, -1.0]]), jnp.array([[1, 1, 1, 0]]))
    np.testing.assert_array_equal(codes.dense(3), [[-1, 2, 0]])


def test_the_tpu_kernels_lower_at_full_size():
    def shape(*sizes, dtype=jnp.float32):
        return jax.ShapeDtypeStruct(sizes, dtype)

    rows, flags = shape(32_768, 2048), (shape(4096, dtype=bool), shape(32_768, dtype=bool))
    parameters, x = Parameters(rows, rows, shape(32_768), shape(2048), shape(2048, 2048)), shape(4096, 2048)
    objective = Objective(TIED, TopK(64), 0, create_kernels("pallas_tpu", "bfloat16"))
    chip = AbstractDevice(device_kind="TPU v5", num_cores=1, platform="tpu")
    with jax.sharding.use_abstract_mesh(
        AbstractMesh((1,), ("chips",), (AxisType.Auto,), abstract_device=chip)
    ):
        traced = compute_gradient.trace(objective, parameters, x, x, *flags)
        assert "tpu_custom_call" in traced.lower(lowering_platforms=("tpu",)).as_text()


@pytest.mark.parametrize("width", [16, 768, 4096])
def test_paired_scores_are_as_near_as_promised_at_any_scale(width):
    random = np.random.default_rng(width)
    rows = random.standard_normal((512, width), np.float32) * np.float32(10) ** random.integers(
        -2, 3, (512, 1)
    )
    x = random.standard_normal((300, width), np.float32) * np.float32(10) ** random.integers(-3, 4, (300, 1))
    # The largest products that there are, in the whole part and in the fraction, and none at all.
    x[:5] = rows[0], -rows[1], rows[256], -rows[257], 0 * rows[0]
    x[5] = rows[2] = rows[259] = 1
    actual = (
        create_kernels("paired")
        .select_latents(jnp.float32(x), jnp.float32(rows), jnp.zeros(512), 512)
        .dense(512)
    )
    deviations = np.outer(np.linalg.norm(x, axis=1), np.linalg.norm(rows, axis=1)) / width**0.5 + 1e-20
    errors = (actual - x.astype(np.float64) @ rows.T) / deviations
    assert errors[6:].std() < 1.5 * width**0.5 / 450
    assert np.abs(errors).max() < 0.2 * width**0.5


def test_paired_selection_finds_nearly_all_of_the_true_top_k():
    random = np.random.default_rng(0)
    x, rows, bias = (random.standard_normal(shape, np.float32) for shape in [(300, 256), (4096, 256), 4096])
    bias[::7] = -np.inf
    codes = jax.jit(create_kernels("paired").select_latents, static_argnums=3)(x, rows, 8 * bias, 16)
    expected = dense_codes(x @ rows.T + 8 * bias, 16)
    assert np.mean(np.take_along_axis(expected, np.asarray(codes.indices), 1) > 0) > 0.95
    np.testing.assert_allclose(codes.values, -np.sort(-expected)[:, :16], rtol=0.1)


CPU = {"dtype": "float32", "platform": "cpu", "compute_capability": 0}
HOPPER = {"dtype": "bfloat16", "platform": "gpu", "compute_capability": 9.0}
TPU = {"dtype": "bfloat16", "platform": "tpu", "compute_capability": 0}
USUAL_SAE = {"device_count": 1, "shape": (6144, 768), "has_batch_threshold": False}


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        (None, CPU, "Paired"),
        (None, CPU | {"dtype": "bfloat16"}, "Loops"),
        (None, CPU | {"device_count": 2}, "Loops"),
        (None, CPU | {"shape": (3072, 768)}, "Loops"),
        (None, CPU | {"has_batch_threshold": True}, "Loops"),
        (None, HOPPER, "Gathers"),
        (None, HOPPER | {"compute_capability": 8.0}, "Gathers"),
        (None, TPU, "Dense"),
        ("fused_gpu", CPU, "FusedGpu"),
        ("fused_gpu", HOPPER | {"has_batch_threshold": True, "device_count": 8}, "FusedGpu"),
        ("fused_gpu", HOPPER | {"shape": (6144, 8192)}, "Gathers"),
        ("fused_gpu", HOPPER | {"shape": (6144, 576)}, "Gathers"),
    ],
)
def test_training_kernels_follow_the_hardware_and_the_sae(name, options, expected):
    assert type(choose_training_kernels(name, **USUAL_SAE | options)).__name__ == expected


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("pallas_tpu", HOPPER),
        ("fused_gpu", HOPPER | {"compute_capability": 8.0}),
        ("fused_gpu", TPU),
    ],
)
def test_kernels_of_other_hardware_are_refused(name, options):
    with pytest.raises(UserError, match=f"train.kernels={name} needs"):
        choose_training_kernels(name, **USUAL_SAE | options)


@pytest.mark.parametrize(
    ("name", "type_name", "auxk", "dead_count"),
    [
        *((name, "topk", *auxk) for name in EXACT for auxk in [(0, 0), (0.25, 3), (0.25, 25)]),
        *(("loops", type_name, 0.25, 25) for type_name in reference.TYPE_NAMES[1:]),
    ],
)
def test_gradient_matches_dense_float64_reference(name, type_name, auxk, dead_count):
    """The target differs from the input, as a transcoder's does."""
    random = np.random.default_rng(dead_count)
    parameters, (x, targets) = sample_parameters(random), random.standard_normal((2, 300, 12), np.float32)
    if type_name == "jumprelu":
        parameters = parameters.replace(thresholds=0.1 * random.standard_normal(40, np.float32))
    batch = (x, targets, random.random(300) < 0.9, np.arange(40) < dead_count)
    actual = compute_gradient(
        Objective(TIED, TYPES[type_name](5), auxk, create_kernels(name)), parameters, *batch
    )
    expected = reference.compute_gradient(parameters, *batch, type_name, 5, auxk)
    chex.assert_trees_all_close(actual, expected, rtol=1e-4, atol=1e-3)


def test_fused_gradient_keeps_the_input_apart_from_the_target():
    random = np.random.default_rng(0)
    parameters = sample_parameters(random, 48, 128)
    batch = (*random.standard_normal((2, 20, 128), np.float32), random.random(20) < 0.9, np.zeros(48, bool))
    actual = compute_gradient(Objective(TIED, TopK(5), 0, create_kernels("fused_gpu")), parameters, *batch)
    reference.assert_norm_close(
        actual, reference.compute_gradient(parameters, *batch, "topk", 5, 0, "bfloat16"), 0.01
    )


def test_auxk_leaves_live_latents_and_the_decoder_bias_alone():
    random = np.random.default_rng(0)
    parameters, x = sample_parameters(random), random.standard_normal((64, 12), np.float32)
    dead, mask = np.arange(40) < 10, np.ones(64, bool)
    plain, with_auxk = (
        compute_gradient(Objective(TIED, TopK(5), auxk, get_default_kernels()), parameters, x, x, mask, dead)[
            1
        ]
        for auxk in (0, 1.0)
    )
    np.testing.assert_allclose(with_auxk.decoder_bias, plain.decoder_bias, atol=1e-5)
    for name in ("decoder", "encoder_weights", "encoder_bias"):
        change = np.abs(getattr(with_auxk, name) - getattr(plain, name)).reshape(40, -1).max(1)
        assert change[~dead].max() < 1e-4 < change[dead].min()


@pytest.mark.parametrize("seed", range(3))
def test_folding_the_scale_keeps_the_codes_and_the_output(seed):
    random = np.random.default_rng(seed)
    p, scaling = (
        sample_parameters(random),
        SiteStatistics(random.standard_normal(12, np.float32) * 9, np.float32(6), np.inf),
    )
    scaled = random.standard_normal((50, 12))
    codes = dense_codes(scaled @ p.input_map @ (p.decoder + p.encoder_weights).T + p.encoder_bias, 5)
    sae = AutoencoderType().fold_parameters(p, [scaling], None, k=5)
    folded = sae.encode(jnp.asarray(6 * scaled + scaling.mean), get_default_kernels())
    np.testing.assert_allclose(folded.dense(40), 6 * codes, atol=1e-3)
    expected = 6 * (codes @ p.decoder + p.decoder_bias) + scaling.mean
    np.testing.assert_allclose(
        sae.decode(folded, jnp.asarray(6 * scaled + scaling.mean), get_default_kernels()), expected, atol=1e-3
    )


def test_folding_keeps_a_jumprelus_active_set():
    random = np.random.default_rng(0)
    p = sample_parameters(random).replace(thresholds=0.2 * random.standard_normal(40, np.float32))
    scaling = SiteStatistics(random.standard_normal(12, np.float32) * 9, np.float32(6), np.inf)
    scaled = random.standard_normal((50, 12))
    scores = scaled @ p.input_map @ (p.decoder + p.encoder_weights).T + p.encoder_bias
    folded = (
        AutoencoderType()
        .fold_parameters(p, [scaling], np.float32(1), k=5)
        .encode(jnp.asarray(6 * scaled + scaling.mean), get_default_kernels())
    )
    np.testing.assert_allclose(
        folded.dense(40), 6 * np.where(scores > 1 + p.thresholds, scores, 0), atol=1e-3
    )
