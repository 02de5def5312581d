"""The Python interface, against the commands and against dense float64 references."""

import json
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from tiny import dense_rebuild, documents, results, run, weights

import sae_jax as sj
from sae_jax.models.hooks import Rewrite

TEXT = "abc de fgh"
PROMPTS = [text[:24].strip() for text in documents(80, "abcdefgh", seed=4)]


@pytest.fixture(scope="module")
def api_lens(lens):
    return sj.Lens(lens.model, *lens.saes)


@pytest.fixture
def compilations():
    """The names of the events that JAX records when it traces a function."""
    events = []

    def record(event, *_, **__):
        if "jaxpr_trace" in event:
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(record)
    yield events
    jax.monitoring.unregister_event_duration_listener(record)


def compute_dense_codes(lens, study_keys, text):
    x = np.asarray(lens.model.read(text, 1))[0]
    codes = dense_rebuild(weights(study_keys["saes"])["layer_1"], x, 24)[0]
    codes[0] = 0
    return codes


def add_at_layer_1(model, text, change):
    return model.logits(text, Rewrite(1, jax.tree_util.Partial(jnp.add, change[None].astype(np.float32))))


def test_public_names_are_listed_and_the_command_line_starts_without_jax():
    assert all(getattr(sj, name).__name__ == name for name in dir(sj))
    assert sorted(sj._MODULES) == dir(sj)
    code = "import sys, sae_jax.cli; dir(sae_jax); sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_encode_text_equals_the_dense_reference(api_lens, study_keys):
    encoded, expected = api_lens.encode_text(TEXT), compute_dense_codes(api_lens, study_keys, TEXT)
    assert encoded.tokens == ["", *TEXT]
    np.testing.assert_allclose(encoded.codes.toarray(), expected, atol=1e-3)
    feature = api_lens.find_features(TEXT)[0]
    assert feature == api_lens.get_feature(feature.index)
    assert feature.activation == pytest.approx(expected[:, feature.index].max(), abs=1e-3)


def test_find_features_passes_over_a_feature_that_fires_on_everything(api_lens):
    sae, expected = api_lens.saes[0], api_lens.find_features(TEXT)[0].index
    dense = (expected + 1) % sae.latent_count
    encoder, bias = sae.weights.encoder.copy(), sae.weights.encoder_bias.copy()
    encoder[dense], bias[dense] = 0, 1000
    lens = sj.Lens(
        api_lens.model, sj.Sae(sae.weights.replace(encoder=encoder, encoder_bias=bias), sae.origin, None)
    )
    assert lens.encode_text(TEXT).get_activations(dense).max() == 1000
    assert lens.find_features(TEXT)[0].index == expected


def test_sentence_of_another_length_traces_nothing(api_lens, compilations):
    model, (first, second) = api_lens.model, api_lens.find_features(TEXT, 2)

    def call_all(text, feature, dose):
        edit = feature.make_steering_hook(dose)
        api_lens.encode_text(text), model.read(text, 1), model.logits(text, edit)
        model.generate(text, edit, length=3)

    call_all("abc", first, 1.0)
    assert compilations
    compilations.clear()
    call_all("a longer sentence", second, 2.0)
    assert not compilations


def test_edits_at_one_site_read_the_unedited_activation(api_lens, study_keys):
    codes, model = compute_dense_codes(api_lens, study_keys, TEXT), api_lens.model
    ablated, clamped, steered = api_lens.find_features(TEXT, 3)
    maximum = steered.get_top_examples(1)[0].activation
    change = np.outer(-codes[:, ablated.index], ablated.direction)
    change += (
        np.outer(5 - codes[:, clamped.index], clamped.direction) + 0.5 * maximum * steered.direction[None]
    )
    change[0] = 0
    edits = [ablated.make_ablation_hook(), clamped.make_clamp_hook(5.0), steered.make_steering_hook(0.5)]
    expected = add_at_layer_1(model, TEXT, change)
    assert np.abs(expected - model.logits(TEXT)).max() > 0.1
    # An example's activation is rounded to three digits.
    np.testing.assert_allclose(model.logits(TEXT, *edits), expected, atol=5e-3)
    np.testing.assert_allclose(model.logits(TEXT, edits[2] + edits[1] + edits[0]), expected, atol=5e-3)
    with pytest.raises(sj.UserError, match="clamped twice"):
        edits[0] + ablated.make_clamp_hook(1.0)


@pytest.mark.slow
def test_generate_equals_the_steer_command_and_greedy_logits(api_lens, study_keys, tmp_path):
    feature, model = api_lens.find_features(TEXT)[0], api_lens.model
    (tmp_path / "a.txt").write_text("abc\nde fgh")
    keys = {"layer": 1, "feature": (feature.index,), "prompts": tmp_path / "a.txt", "doses": 4.0, "length": 5}
    generations = run("steer", study_keys | keys, tmp_path / "out")["generations"]
    edit = feature.make_steering_hook(4.0)
    assert model.generate(["abc", "de fgh"], edit, length=5) == [row["text"] for row in generations[1::2]]
    ids, edit = model.source.tokenise_with_bos(["abc"])[0], feature.make_clamp_hook(30.0)
    for _ in range(3):
        ids.append(int(model.logits(ids, edit)[0, -1].argmax()))
    assert model.generate("abc", edit, length=3) == model.source.decode_generation(ids[4:])


def test_top_examples_come_from_the_stored_held_out_rows(api_lens, study_keys):
    feature, source = api_lens.find_features(TEXT)[0], api_lens.model.source
    paths = sorted(study_keys["saes"].glob("token_rows/held_out_*.bin"))
    tokens = np.concatenate([np.fromfile(path, "<i4") for path in paths])
    held_out_text, examples = (
        source.tokenizer.decode(tokens[tokens != source.bos]),
        feature.get_top_examples(4),
    )
    assert [example.text in held_out_text for example in examples] == [True] * 4
    assert examples[0].activation >= examples[-1].activation > 0


def test_stored_ids_decode_to_pieces_that_keep_characters_whole(api_lens):
    source = api_lens.model.source
    (expected,) = source.tokenise_with_ends(["a川 é<s>b"])
    assert source.attach_text(expected.ids) == expected
    assert source.attach_text(expected.ids[:3]).text == "a"


def test_text_stays_text_in_a_notebook(lens):
    markup = "<img src=x onerror=alert(1)> $a$"
    api_lens = sj.Lens(lens.model, *lens.saes, held_out_texts=[markup, TEXT])
    for shown in (api_lens.encode_text(markup), api_lens.find_features(markup)[0]):
        assert "<img" not in shown._repr_html_()
        assert "&lt;" in shown._repr_html_()


@pytest.mark.slow
def test_saes_at_one_layer_keep_their_own_features(lens):
    first = lens.saes[0]
    reversed_weights = jax.tree.map(lambda x: x[::-1] if len(x) == first.latent_count else x, first.weights)
    second = sj.Sae(reversed_weights, first.origin, None)
    both = sj.Lens(lens.model, [first, second])
    one, other = both.find_features(TEXT, 1)
    assert (one.index + other.index, {one.sae, other.sae}) == (255, {first, second})
    np.testing.assert_allclose(
        *(lens.model.logits(TEXT, f.make_ablation_hook()) for f in (one, other)), atol=1e-4
    )
    with pytest.raises(sj.UserError, match="give sae="):
        both.get_feature(3)
    with pytest.raises(sj.UserError, match="held_out_texts"):
        both.get_feature(3, second).get_top_examples()


@pytest.mark.slow
def test_train_and_evaluate_equal_the_commands(text_keys, text_run, trained_lines, tmp_path):
    model = sj.load_model(text_keys["model.name"], "float32")
    overrides = {key: value for key, value in text_keys.items() if key != "sae.layers"}
    sae = sj.train_sae(
        model, text_keys["data.train"], layer=1, output_directory=tmp_path, overrides=overrides
    )
    np.testing.assert_allclose(sae.weights.decoder, weights(text_run)["layer_1"]["W_dec"], atol=1e-4)
    api_lens, expected = sj.Lens(model, sae), results(tmp_path)["saes"][0]
    evaluation = api_lens.evaluate_sae()
    assert (evaluation.fvu, evaluation.delta_ce) == pytest.approx((expected["fvu"], expected["delta_ce"]))
    assert f"{evaluation.fvu:.4f}" in repr(evaluation)
    assert api_lens.evaluate_sae([*trained_lines, TEXT]).results["saes"][0]["tokens"] == len(TEXT)


@pytest.mark.slow
def test_causal_test_equals_the_command(api_lens, study_keys, tmp_path):
    features, overrides = (
        api_lens.find_features("abcdefgh", 3),
        {"test.fires_on": 5, "test.steering_prompts": 2},
    )
    result = api_lens.run_causal_test(features, PROMPTS, overrides)
    (tmp_path / "a.txt").write_text("\n".join(PROMPTS))
    keys = {"layer": 1, "prompts": tmp_path / "a.txt", "features": [feature.index for feature in features]}
    expected = run("causal_test", study_keys | keys | overrides, tmp_path / "out")
    assert json.loads(json.dumps(result.results)) == expected
    assert (result.verdict, result.effect) == (
        expected["tests"][0]["verdict"],
        expected["tests"][0]["effect"],
    )
    assert f"{result.effect:+.3f}" in result._repr_html_()
