"""The trainer and the evaluation, with a dictionary whose input and target differ."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference
from etils import epath
from jax.sharding import PartitionSpec as P
from tiny import BOS, dense_codes, dense_fvu

import sae_jax
from sae_jax.api.evaluation import evaluate_saes
from sae_jax.config.targets import CHIPS
from sae_jax.data.rows import Span
from sae_jax.data.split import Split
from sae_jax.models.hooks import Component, Record, Rewrite, Site
from sae_jax.probing.activations import Reader, add_entry_sites
from sae_jax.probing.fit import get_sites
from sae_jax.runtime.sharding import shard_arrays
from sae_jax.sae.autoencoder import Autoencoder
from sae_jax.sae.files import save_sae
from sae_jax.sae.gradients import Objective, TokenBatch
from sae_jax.sae.kernels import create_kernels
from sae_jax.sae.parameters import DictionaryType, Parameters
from sae_jax.sae.record import Origin
from sae_jax.sae.sites import DictionarySites
from sae_jax.sae.types import TYPES
from sae_jax.sae.update import EncoderForm, normalize_rows
from sae_jax.training import job as job_module
from sae_jax.training.checkpoint_schema import from_stored_tree, to_stored_tree
from sae_jax.training.dispatch import trace_step
from sae_jax.training.loop import create_initial_state
from sae_jax.training.schedule import LearningRateSchedule
from sae_jax.training.shuffle import BUFFER_SPECS, ShuffleBuffer
from sae_jax.training.synthetic import SyntheticRun, make_synthetic_job


class UntiedType(DictionaryType):
    """A free encoder with no shared map, as a transcoder has."""

    encoder_form = EncoderForm(is_tied=False, relative_rate=1.0)

    def initialise_parameters(self, key, shape, input_map):
        latent_count, *widths = shape
        encoder, decoder = (
            normalize_rows(jax.random.normal(part_key, (latent_count, width)))
            for part_key, width in zip(jax.random.split(key), widths, strict=True)
        )
        return Parameters(decoder, encoder / 4, jnp.zeros(latent_count), jnp.zeros(widths[1]))

    def fold_parameters(self, parameters, statistics, batch_threshold, k):
        raise NotImplementedError("these tests read the parameters directly")


@pytest.fixture
def make_untied_job(monkeypatch):
    """Return a function that builds a job whose one dictionary reads two sites and writes a third."""

    def make_job(*sizes, **overrides):
        job = make_synthetic_job(
            *sizes, {"model.dtype": "float32", "mesh.data": 1, "mesh.model": 1, **overrides}
        )
        sites = DictionarySites((Site(0), Site(1)), (Site(2),))
        spec = dataclasses.replace(
            job_module.list_sae_specs(job.config, job.width)[0], sites=sites, dictionary_type=UntiedType()
        )
        monkeypatch.setattr(job_module, "list_sae_specs", lambda config, width: [spec])
        return job

    return make_job


@pytest.mark.parametrize(
    ("kernels", "type_name", "auxk"),
    [
        ("loops", "topk", 0.25),
        ("dense", "matryoshka", 0),
        pytest.param("fused_gpu", "topk", 0, marks=pytest.mark.slow),
    ],
)
def test_untied_gradient_matches_dense_float64_reference(kernels, type_name, auxk):
    random, shapes = np.random.default_rng(0), [(48, 128), (48, 256), 48, 128]
    parameters = Parameters(*(0.3 * random.standard_normal(shape, np.float32) for shape in shapes))
    batch = TokenBatch(
        *(random.standard_normal((20, width), np.float32) for width in (256, 128)), random.random(20) < 0.9
    )
    is_dead = np.arange(48) < 20
    objective = Objective(UntiedType.encoder_form, TYPES[type_name](5), auxk, create_kernels(kernels))

    @jax.jit
    def compute_gradient(parameters, batch):
        gradient, outputs = objective.backpropagate(
            parameters, objective.get_product_rows(parameters), batch, is_dead
        )
        return jnp.square(outputs.residual).sum(), objective.densify_gradient(gradient)

    dtype = objective.kernels.dtype
    expected = reference.compute_gradient(
        parameters, *batch, is_dead, type_name, 5, auxk, dtype, is_tied=False
    )
    reference.assert_norm_close(
        compute_gradient(parameters, batch), expected, 1e-5 if dtype == "float32" else 0.01
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("data_size", "model_size"), [(1, 1), pytest.param(2, 2, marks=pytest.mark.exhaustive)]
)
def test_planted_linear_map_is_learned_and_dead_latents_restart(make_untied_job, data_size, model_size):
    keys = {"mesh.data": data_size, "mesh.model": model_size, "train.passes": 300, "train.dead_after": 1024}
    job, random = make_untied_job(8, 64, 24, 512, **keys), np.random.default_rng(0)
    # The sites differ in mean and scale, so each needs its own statistics.
    planted_map = random.standard_normal((16, 8)) * np.repeat([1, 0.02], 8)[:, None]
    x = random.standard_normal((2048, 16)) * np.repeat([1, 50], 8) + 3
    y = x @ planted_map - 7
    shapes = job.get_buffer_shapes()
    values = np.stack([x[:1024, :8], x[:1024, 8:], y[:1024]]).astype(np.float32).reshape(shapes.values.shape)
    buffer = ShuffleBuffer(
        *shard_arrays((values, np.ones(shapes.is_usable.shape, bool)), tuple(BUFFER_SPECS), job.mesh)
    )
    state = create_initial_state(job, buffer, job.sae_specs[0])
    bias = shard_arrays(np.where(np.arange(64) < 8, -100, 0).astype(np.float32), P("model"), job.mesh)
    training = SyntheticRun(
        job, buffer, state.replace(parameters=state.parameters.replace(encoder_bias=bias))
    )
    assert sum(training.advance(8).resampled.sum() for _ in range(job.schedule.step_count // 8)) > 0

    state = jax.device_get(training.state)
    parameters, (first, second, target) = state.parameters, state.site_statistics
    inputs = np.hstack([first.scale_activations(x[1024:, :8]), second.scale_activations(x[1024:, 8:])])
    codes = dense_codes(inputs @ parameters.encoder_weights.T + parameters.encoder_bias, 24)
    prediction = (codes @ parameters.decoder + parameters.decoder_bias) * target.deviation + target.mean
    assert dense_fvu(y[1024:], prediction) < 0.02
    chex.assert_trees_all_equal(from_stored_tree(state, to_stored_tree(state)), state)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_untied_fused_step_lowers_for_cuda_and_matches_plain_jax(make_untied_job):
    states = []
    for kernels in ("gathers", "fused_gpu"):
        job = make_untied_job(128, 64, 3, 64, **{"train.kernels": kernels, "model.dtype": "bfloat16"})
        training = SyntheticRun.start(job := job.replace_chip(CHIPS["h100"]))
        training.advance(2)
        states.append(jax.device_get((training.state.parameters, training.state.moments)))
    reference.assert_norm_close(*states, 0.02)
    assert "mosaic_gpu" in trace_step(job, job.sae_specs[0]).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.slow
def test_saved_sites_decide_what_is_read_measured_and_spliced(model, text_run, tmp_path):
    random = np.random.default_rng(0)
    arrays = [0.3 * random.standard_normal(shape, np.float32) for shape in [(24, 64), 24, (24, 64), 64]]
    names = DictionarySites(((0, "resid_post"), (1, "attn_out")), ((2, "mlp_out"), (1, "mlp_out")))
    save_sae(sae_jax.Sae(Autoencoder(*arrays, k=3), Origin(layer=0, sites=names), None), epath.Path(tmp_path))
    sae, language_model = sae_jax.load_sae(tmp_path), sae_jax.load_model(model, "float32")
    assert sae.origin.sites == names
    decoder, sites = language_model.decoder, get_sites(sae)
    span = Span("text", str(text_run / "token_rows/held_out_0.bin"), 0, 64, 16)
    reader = Reader(decoder, add_entry_sites(sites.distinct), BOS)
    (metrics,) = evaluate_saes(reader, {"sae": sae}, Split((), (span,)), language_model.mesh)["saes"]

    tokens = np.fromfile(span.path, "<i4", 64).reshape(4, 16)
    stream, is_text = decoder.embed(jnp.asarray(tokens)), tokens != BOS
    record = Record.of(decoder.architecture, sites.distinct, tokens.shape)
    values = np.asarray(decoder.run(stream, (record,))[1][0].values)
    inputs, targets = np.concatenate(values[:2], -1), np.concatenate(values[2:], -1)
    outputs = dense_codes((inputs - arrays[3]) @ arrays[0].T + arrays[1], 3) @ arrays[2] + arrays[3]
    assert metrics["fvu"] == pytest.approx(dense_fvu(targets[is_text], outputs[is_text]), rel=1e-4)
    edits = tuple(
        Rewrite(layer, jax.tree_util.Partial(jnp.where, is_text[..., None], output), Component.MLP_OUT)
        for layer, output in zip((2, 1), np.split(outputs.astype(np.float32), 2, -1), strict=True)
    )
    logits = decoder.compute_logits(decoder.run(stream, edits)[0].hidden)
    losses = np.asarray(optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], tokens[:, 1:]))
    assert metrics["ce_spliced"] == pytest.approx(losses[is_text[:, :-1] & is_text[:, 1:]].mean(), rel=1e-4)


@pytest.mark.parametrize("step_count", [50, 1000])
def test_learning_rate_equals_optax_schedule(step_count):
    warm_up_count, steps = step_count // 50, np.arange(step_count)
    expected = optax.join_schedules(
        [
            lambda step: optax.linear_schedule(0, 0.01, warm_up_count)(step + 1),
            optax.linear_schedule(0.01, 0, step_count // 2),
        ],
        [step_count // 2],
    )(steps)
    actual = LearningRateSchedule(step_count, 0.01, 0).compute_learning_rate(jnp.asarray(steps))
    np.testing.assert_allclose(actual, expected, atol=2e-9)
