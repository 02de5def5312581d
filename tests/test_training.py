import dataclasses

import chex
import jax
import numpy as np
import pytest
from reference import TYPE_NAMES
from tiny import (
    BOS,
    arguments,
    dense_fvu,
    dense_rebuild,
    planted,
    read_held_out_indices,
    results,
    run,
    weights,
)

import sae_jax
from sae_jax import cli
from sae_jax.models.source import ModelSource
from sae_jax.sae import resampling
from sae_jax.sae.autoencoder_type import AutoencoderType
from sae_jax.training import dispatch, loop
from sae_jax.training.shuffle import ShuffleBuffer
from sae_jax.training.step import extract_sae
from sae_jax.training.synthetic import SyntheticRun, make_synthetic_job

SCORES = ("fvu", "l0", "dead_share", "delta_ce", "kl", "tokens")


def start_synthetic_run(batch=128, width=16, **keys):
    keys = {key.replace("__", "."): value for key, value in keys.items()}
    keys = {"mesh.data": 1, "mesh.model": 1, "model.dtype": "float32", "train.dead_after": 256, **keys}
    return SyntheticRun.start(make_synthetic_job(width, 64, 4, batch, keys))


def set_encoder_bias(training, count, bias):
    parameters = training.state.parameters
    training.state = training.state.replace(
        parameters=parameters.replace(encoder_bias=parameters.encoder_bias.at[:count].set(bias))
    )
    return training


def compute_fired_mask(training):
    """Which latents fire on any token of the buffer."""
    sae = jax.device_get(extract_sae(training.state, AutoencoderType(), 4, training.job.mesh))
    tensors = {
        "W_enc": sae.encoder.T,
        "b_enc": sae.encoder_bias,
        "W_dec": sae.decoder,
        "b_dec": sae.decoder_bias,
    }
    x = np.asarray(training.buffer.values).reshape(-1, training.job.width)
    return (dense_rebuild(tensors, x, 4)[0] > 0).any(0)


@pytest.mark.slow
@pytest.mark.parametrize("kernels", [None, "paired"])
def test_planted_features_are_recovered(array_keys, tmp_path, kernels):
    keys = {**array_keys, "train.passes": 12, "sae.width": 64, "sae.k": 3, "train.dead_after": None}
    metrics = run("train", {**keys, "train.kernels": kernels}, tmp_path)["saes"][0]
    x, directions = planted(9000)
    x, tensors = x[read_held_out_indices(tmp_path)], weights(tmp_path)["layer_0"]
    assert ((directions @ tensors["W_dec"].T).max(1) > 0.95).mean() >= 0.95
    assert metrics["fvu"] < 0.06
    assert metrics["fvu"] == pytest.approx(dense_fvu(x, dense_rebuild(tensors, x, 3)[1]), rel=1e-4)
    np.testing.assert_allclose(np.linalg.norm(tensors["W_dec"], axis=1), 1, atol=1e-5)


@pytest.mark.parametrize(("sae_type", "kernels"), [("topk", "Paired"), ("jumprelu", "Loops")])
def test_only_topk_is_approximate_by_default(sae_type, kernels):
    keys = {"sae.type": sae_type, "model.dtype": "float32", "mesh.data": 1, "mesh.model": 1}
    job = make_synthetic_job(768, 6144, 32, 128, keys)
    assert type(job.get_step_settings(job.sae_specs[0]).kernels).__name__ == kernels


@pytest.mark.slow
@pytest.mark.parametrize(("data", "latent_shards", "shard"), [(8, 1, False), (2, 4, True), (1, 8, False)])
def test_a_mesh_agrees_with_one_device(text_keys, text_run, tmp_path, data, latent_shards, shard):
    sharded = run(
        "train", {**text_keys, "mesh.data": data, "mesh.model": latent_shards, "model.shard": shard}, tmp_path
    )
    chex.assert_trees_all_close(weights(tmp_path), weights(text_run), atol=1e-4)
    for actual, expected in zip(sharded["saes"], results(text_run)["saes"], strict=True):
        assert [actual[key] for key in SCORES] == pytest.approx([expected[key] for key in SCORES], abs=1e-4)
        assert actual["training"]["resampled"] == expected["training"]["resampled"] > 0


@pytest.mark.slow
def test_auxk_on_a_mesh_agrees_with_one_device():
    single_device, sharded = (
        set_encoder_bias(
            start_synthetic_run(train__auxk=0.5, train__resample=False, mesh__data=data, mesh__model=model),
            20,
            -1.5,
        )
        for data, model in [(1, 1), (2, 4)]
    )
    assert single_device.advance(8).dead_share.max() == sharded.advance(8).dead_share.max() > 0
    chex.assert_trees_all_close(
        *jax.device_get((single_device.state.parameters, sharded.state.parameters)), atol=1e-5
    )


@pytest.mark.slow
def test_saes_trained_together_equal_the_same_trained_apart(text_keys, text_run, tmp_path):
    run("train", {**text_keys, "sae.layers": (1,), "eval.tokens": 600}, tmp_path)
    chex.assert_trees_all_close(weights(tmp_path)["layer_1"], weights(text_run)["layer_1"], atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("masked", ["left", "right", "packed"])
def test_huge_masked_rows_change_no_gradient(masked):
    is_usable = {
        "left": np.arange(256) % 32 >= 5,
        "right": np.arange(256) % 32 < 27,
        "packed": np.arange(256) % 7 > 0,
    }[masked]
    states = []
    for filler, flagged in [(0.0, True), (1e30, True), (np.nan, True), (1e6, False)]:
        training = start_synthetic_run()
        values = np.where(is_usable[:, None], training.buffer.values, filler).astype(np.float32)
        parts = (values, (is_usable | (not flagged))[None])
        training.buffer = ShuffleBuffer(
            *(jax.device_put(new, old.sharding) for new, old in zip(parts, training.buffer, strict=True))
        )
        training.advance(8)
        states.append(training.state)
    chex.assert_trees_all_equal(*states)


@pytest.mark.slow
def test_microbatches_give_the_full_batchs_step_in_less_memory():
    full_batch, parts = start_synthetic_run(2048), start_synthetic_run(2048, train__microbatches=8)
    np.testing.assert_allclose(full_batch.advance(3).fvu, parts.advance(3).fvu, rtol=1e-5)
    chex.assert_trees_all_close(full_batch.state.parameters, parts.state.parameters, atol=1e-5)

    def measure_memory(training):
        job = dataclasses.replace(training.job, platform="tpu")
        return (
            dispatch.trace_step(job, job.sae_specs[0]).lower().compile().memory_analysis().temp_size_in_bytes
        )

    assert measure_memory(parts) < 0.7 * measure_memory(full_batch)


def test_resampling_restarts_dead_latents_into_the_top_k():
    baseline, restarted = (
        set_encoder_bias(start_synthetic_run(width=128, train__dead_after=dead_after), 6, -100)
        for dead_after in (10**9, 384)
    )
    assert baseline.advance(3).resampled.sum() == 0
    restart_counts = restarted.advance(3).resampled
    is_changed = np.asarray(baseline.state.parameters.decoder != restarted.state.parameters.decoder).any(1)
    assert restart_counts.tolist() == [0, 0, is_changed.sum()]
    assert is_changed.sum() == is_changed[:6].sum() > 0
    assert not compute_fired_mask(baseline)[:6].any()
    assert compute_fired_mask(restarted)[is_changed].all()


@pytest.mark.parametrize(
    ("copy_count", "residual_sign", "is_valid"), [(0, 1, True), (3, 1, True), (4, 1, False), (1, -1, False)]
)
def test_restart_candidate_must_be_selective_and_not_add_error(copy_count, residual_sign, is_valid):
    """Token 0 is the candidate's source. The candidate also fires on each copy of that token."""
    mapped_inputs = 3 * np.eye(8, dtype=np.float32)
    mapped_inputs[1 : 1 + copy_count] = mapped_inputs[0]
    residuals = np.concatenate([mapped_inputs[:1], residual_sign * mapped_inputs[1:]])
    sample = resampling.TokenSample(mapped_inputs, residuals, np.ones((8, 1)), np.full((8, 1), 3))
    rows = mapped_inputs[:1] / 3
    assert resampling._validate_candidates(rows, rows, sample, "float32").tolist() == [is_valid]


def test_resampling_stops_well_before_the_end():
    training = start_synthetic_run(width=128, train__passes=8)
    training.advance(8)
    training.advance(4)
    late = set_encoder_bias(training, 6, -100).advance(4)
    assert late.dead_share[3] >= 6 / 64
    assert late.resampled.sum() == 0


@pytest.mark.slow
def test_auxk_revives_planted_dead_latents():
    revived = []
    for auxk in (0, 0.25):
        training = start_synthetic_run(train__auxk=auxk, train__resample=False)
        parameters = training.state.parameters
        # Their activations are positive on many tokens, but too weak to reach the top k.
        weak = parameters.encoder_weights.at[:6].set(-0.9 * parameters.decoder[:6])
        training.state = training.state.replace(parameters=parameters.replace(encoder_weights=weak))
        for _ in range(40):
            training.advance(8)
        revived.append(compute_fired_mask(training)[:6].sum())
    assert revived[0] == 0
    assert revived[1] >= 4


@pytest.mark.slow
def test_harvested_activations_are_the_models_and_train_an_sae_for_it(text_keys, model, corpora, tmp_path):
    keys = {**text_keys, "data.train": corpora[0], "eval.tokens": None}
    harvest = run("harvest", keys, tmp_path / "harvest")["activations"]
    assert [(file["layer"], file["tokens"]) for file in harvest] == [(0, 3000), (1, 3000)]
    loaded = sae_jax.load_model(model, "float32")
    tokens = np.fromfile(tmp_path / "harvest/token_rows/train_0.bin", "<i4")[:4800].reshape(-1, 16)
    expected = np.asarray(loaded.decoder.run(loaded.decoder.embed(tokens), (), stop=2)[0].hidden)[
        tokens != BOS
    ]
    np.testing.assert_allclose(np.load(harvest[1]["path"]), expected[:3000], atol=1e-5)

    sizes = {key: value for key, value in text_keys.items() if key.startswith(("mesh", "sae.w", "sae.k"))}
    stored = run("train", {**sizes, "data.train": harvest[1]["path"]}, tmp_path / "train")["saes"][0]
    assert (stored["layer"], stored["delta_ce"]) == (1, None)
    on_text = run(
        "evaluate",
        {"saes": tmp_path / "train", "data.held_out": corpora[0], "eval.tokens": 2000},
        tmp_path / "eval",
    )
    assert on_text["overlap_dropped"] > 30
    assert on_text["saes"][0]["fvu"] == pytest.approx(stored["fvu"], abs=0.06)
    assert on_text["saes"][0]["kl"] > 0


def test_the_python_interface_reads_encodes_and_decodes(model, text_run):
    sae = sae_jax.load_sae(text_run, layer=1)
    x = sae_jax.load_model(model, "float32").read(["abc def", "hg"], sae.layer)
    codes, rebuilt = dense_rebuild(weights(text_run)["layer_1"], np.asarray(x), 4)
    np.testing.assert_allclose(sae.encode(x).dense(sae.latent_count), codes, atol=1e-4)
    np.testing.assert_allclose(sae.decode(sae.encode(x)), rebuilt, atol=1e-4)


@pytest.mark.slow
def test_a_model_can_sample_its_own_text(text_keys, tmp_path):
    report = run("train", {**text_keys, "data.train": "sampled"}, tmp_path)
    assert report["train_tokens"] == {"sampled": 3000}
    assert 0 < report["saes"][0]["fvu"] < 1


@pytest.fixture
def accelerator_dispatch(monkeypatch, override_execution):
    """Dispatch as on a GPU: one call per step, with the host ahead of the device."""
    override_execution(max_pending_count=4)
    monkeypatch.setattr(dispatch, "_split_into_calls", lambda job, step_count: [None] * step_count)


@pytest.mark.slow
def test_host_runs_ahead_and_still_reads_every_step(array_keys, tmp_path, monkeypatch, request):
    run("train", array_keys, tmp_path / "synchronous")
    request.getfixturevalue("accelerator_dispatch")
    events, dispatch_group, read_scalars = [], loop.dispatch_steps, loop._read_scalars
    monkeypatch.setattr(loop, "dispatch_steps", lambda *args: events.append(1) or dispatch_group(*args))
    monkeypatch.setattr(loop, "_read_scalars", lambda *args: events.append(-1) or read_scalars(*args))
    run("train", array_keys, tmp_path / "ahead")
    unread_counts = np.cumsum(events)
    assert (unread_counts.max(), unread_counts[-1]) == (5, 0)
    chex.assert_trees_all_close(weights(tmp_path / "ahead"), weights(tmp_path / "synchronous"), atol=1e-4)


@pytest.mark.usefixtures("accelerator_dispatch")
def test_nonfinite_state_is_not_saved_while_the_host_is_ahead(array_keys, tmp_path):
    with pytest.raises(sae_jax.UserError, match="NaN or infinite by step 8"):
        run("train", {**array_keys, "train.learning_rate": 1e30, "train.checkpoint_every": 16}, tmp_path)
    assert not (tmp_path / "checkpoints").exists()


def test_all_zero_rows_are_masked_and_counted(array_keys, tmp_path):
    x = planted(9000)[0]
    x[::4] = 0
    np.save(tmp_path / "padded.npy", x)
    metrics = run("train", {**array_keys, "data.train": tmp_path / "padded.npy"}, tmp_path / "out")["saes"][0]
    rows = x[read_held_out_indices(tmp_path / "out")]
    tensors, held_out = weights(tmp_path / "out")["layer_0"], rows[rows.any(1)]
    assert metrics["tokens"] == len(held_out) == 1000 - metrics["outlier_tokens"]
    assert metrics["outlier_tokens"] == pytest.approx(250, abs=10)
    assert metrics["fvu"] == pytest.approx(
        dense_fvu(held_out, dense_rebuild(tensors, held_out, 4)[1]), rel=1e-4
    )
    # Trained on, the zero rows would pull the decoder's bias a quarter of the way to the origin.
    assert tensors["b_dec"].mean() == pytest.approx(held_out.mean(), rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "type_name",
    [
        pytest.param(name, marks=[] if name.endswith("topk") else pytest.mark.exhaustive)
        for name in TYPE_NAMES
    ],
)
def test_resampling_stays_bounded_at_small_k(tmp_path, type_name):
    """Most of the 512 latents have no feature to learn, so restarts can only add error."""
    random = np.random.default_rng(0)
    directions = random.standard_normal((64, 32)) / 32**0.5
    codes = (random.random((16_000, 64)) < 4 / 64) * random.uniform(0.5, 1.5, (16_000, 64))
    np.save(tmp_path / "x.npy", codes @ directions + 0.02 * random.standard_normal((16_000, 32)))
    keys = {
        "data.train": tmp_path / "x.npy",
        "sae.type": type_name,
        "sae.k": (1, 4, 16),
        "mesh.data": 1,
        "mesh.model": 1,
    }
    resampled = run("train", keys, tmp_path / "resampled")["saes"]
    # Unlike train.resample=false, this reuses the compiled step.
    baselines = run("train", {**keys, "train.dead_after": 10**9}, tmp_path / "baseline")["saes"]
    assert resampled[0]["training"]["resampled"] > 0
    for sae, baseline in zip(resampled, baselines, strict=True):
        assert baseline["training"]["resampled"] == 0
        assert sae["fvu"] < 1.05 * baseline["fvu"]


def test_held_out_fvu_above_1_fails_the_run(array_keys, tmp_path, capsys):
    np.save(tmp_path / "shifted.npy", planted(1000)[0] + 10 * np.random.default_rng(1).standard_normal(32))
    keys = {**array_keys, "data.held_out": tmp_path / "shifted.npy"}
    assert cli.main(arguments("train", keys, tmp_path / "out")) == 1
    assert results(tmp_path / "out")["saes"][0]["fvu"] > 1
    assert "FAILED" in capsys.readouterr().out


@pytest.mark.slow
def test_train_sae_uses_the_model_that_it_is_given(text_keys, text_run, model, tmp_path, monkeypatch):
    language_model = sae_jax.load_model(model, "float32")
    monkeypatch.delattr(ModelSource, "load")
    overrides = {key: value for key, value in text_keys.items() if not key.startswith("model")}
    sae = sae_jax.train_sae(
        language_model,
        text_keys["data.train"],
        output_directory=tmp_path,
        overrides=overrides | {"sae.layers": 1},
    )
    np.testing.assert_allclose(sae.weights.decoder, weights(text_run)["layer_1"]["W_dec"], atol=1e-6)
