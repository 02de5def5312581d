"""Attribution on a tiny model, against dense forward passes and their gradients."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from tiny import documents, run, write_chat_model

import sae_jax as sj
from sae_jax.circuits import attribution
from sae_jax.config.schema import DataConfig
from sae_jax.data.answers import Prompt, make_prompt, read_answered_prompts
from sae_jax.models.hooks import Component, Rewrite
from sae_jax.models.source import ModelSource
from sae_jax.probing.prompt_table import tokenise_prompts

TEXT, LENGTH = "abc de", 16


@pytest.fixture(scope="module")
def api_lens(lens, study_keys):
    return sj.Lens(lens.model, sj.load_sae(study_keys["saes"], layer=0), lens.saes[0])


@jax.jit
def compute_log_probability(model, ids, is_read, hooks):
    log_probabilities = jax.nn.log_softmax(model.logits(ids[:-1], *hooks)[0])
    return (log_probabilities[jnp.arange(LENGTH), ids[1:]] * is_read).sum()


def compute_readout(lens, prompt, make_hooks=lambda _: ()):
    """`make_hooks` takes the index of the continuation: 0 for the answer, and 1 for the foil."""
    total = 0
    for index, continuation in enumerate(filter(None, prompt[1:])):
        ids = lens.model.source.tokenise_with_bos([prompt.text + continuation])[0]
        is_read = (np.arange(LENGTH) >= len(prompt.text)) & (np.arange(LENGTH) < len(ids) - 1)
        padded = np.pad(ids, (0, LENGTH + 1 - len(ids)))
        total += (1, -1)[index] * compute_log_probability(lens.model, padded, is_read, make_hooks(index))
    return total if isinstance(total, jax.core.Tracer) else float(total)


def subtract_features(sae, mask, x):
    return x - (sae.encode(x).dense(sae.latent_count) * mask[None]) @ sae.weights.decoder


def make_ablation(lens, layer, entries, scale=1.0):
    """`entries` are (position, feature) pairs."""
    mask = np.zeros((LENGTH, 256), np.float32)
    for position, feature in entries:
        mask[position, feature] = 1
    return Rewrite(layer, jax.tree_util.Partial(subtract_features, lens.saes[layer], scale * mask))


@pytest.mark.parametrize("prompt", [Prompt(TEXT, "f"), Prompt(TEXT, "f", "g"), Prompt(TEXT, "afgh", "ahbc")])
def test_scores_match_gradients_and_effects_match_hooks(api_lens, prompt):
    results = api_lens.attribute_prediction(*prompt, add_space=False, top=30).results
    assert results["readout"] == pytest.approx(compute_readout(api_lens, prompt), abs=1e-4)
    # The shared "a" joins the prompt. After it come the answer's "fg", and then the foil's "hb".
    assert "".join(results["tokens"][1:]) == TEXT + "afghb" * (len(prompt.answer) > 1)
    for row in results["features"]:

        def compute_ablated(scale, row=row):
            position = row["position"]
            entries = [
                [(position, row["feature"])] * (position < 10),
                [(position - 2 * (position >= 10), row["feature"])] * (position not in (8, 9)),
            ]
            return compute_readout(
                api_lens,
                prompt,
                lambda index: (make_ablation(api_lens, row["layer"], entries[index], scale),),
            )

        assert row["ablation_effect"] == pytest.approx(compute_ablated(1.0) - results["readout"], abs=2e-4)
        assert row["attribution_score"] == pytest.approx(
            (compute_ablated(0.02) - compute_ablated(-0.02)) / 0.04, abs=2e-3
        )
    effects = [abs(row["ablation_effect"]) for row in results["features"]]
    assert effects == sorted(effects, reverse=True)
    assert effects[-1] > 2e-3


def test_errors_and_curves_match_hooks(api_lens):
    prompt = Prompt(TEXT, "f", "g")
    results = api_lens.attribute_prediction(*prompt, add_space=False, top=300).results
    is_text = (np.arange(LENGTH) > 0)[None, :, None]

    def compute_change(*hooks):
        return float(compute_readout(api_lens, prompt, lambda _: hooks)) - results["readout"]

    def remove_error(sae, scale, x):
        return x - scale * is_text * (x - sae.decode(sae.encode(x)))

    for layer, total in enumerate(results["error_totals"]):
        full, plus, minus = (
            compute_change(Rewrite(layer, jax.tree_util.Partial(remove_error, api_lens.saes[layer], scale)))
            for scale in (1.0, 0.02, -0.02)
        )
        assert total["ablation_effect"] == pytest.approx(full, abs=2e-4)
        scores = [row["attribution_score"] for row in results["error_attributions"] if row["layer"] == layer]
        assert sum(scores) == pytest.approx((plus - minus) / 0.04, abs=2e-3)

    curves, best = (
        results["baseline_curves"],
        sorted(results["features"], key=lambda row: row["attribution_score"])[:8],
    )
    entries = [
        [(row["position"], row["feature"]) for row in best if row["layer"] == layer] for layer in (0, 1)
    ]
    assert curves["counts"][3] == 8
    assert curves["features"][3] == pytest.approx(
        -compute_change(*(make_ablation(api_lens, layer, entries[layer]) for layer in (0, 1))), abs=2e-4
    )
    for name, component, width in [
        ("neurons", Component.NEURONS, 48),
        ("residual_coordinates", Component.RESID_POST, 32),
    ]:

        def compute_scaled(factors, component=component):
            hooks = tuple(
                Rewrite(layer, jax.tree_util.Partial(jnp.multiply, factors[layer]), component)
                for layer in (0, 1)
            )
            return compute_readout(api_lens, prompt, lambda _: hooks)

        support = jax.grad(compute_scaled)(jnp.ones((2, 1, LENGTH, width))) * is_text[None]
        factors = (support < np.sort(support, axis=None)[-8]).astype(np.float32)
        assert curves[name][3] == pytest.approx(results["readout"] - compute_scaled(factors), abs=2e-4)


def test_table_averages_over_every_row_in_any_number_of_parts(api_lens, monkeypatch):
    prompts = [Prompt(text[:9].strip(), "ab", "c") for text in documents(6, "abcdefgh", seed=3)]
    results = api_lens.attribute_prediction(prompts, add_space=False, top=4).results
    for row in results["features"]:
        hook = make_ablation(
            api_lens, row["layer"], [(position, row["feature"]) for position in range(1, LENGTH)]
        )
        changes = [
            compute_readout(api_lens, item, lambda _, hook=hook: (hook,)) - compute_readout(api_lens, item)
            for item in prompts
        ]
        assert row["ablation_effect"] == pytest.approx(np.mean(changes), abs=2e-4)
        assert row["firing_prompts"] == (np.abs(changes) > 1e-6).sum()
    assert results["curve_prompt_count"] == 3
    monkeypatch.setattr(attribution, "_partition_prompts", lambda _: [range(3), range(3, 6)])
    in_parts = api_lens.attribute_prediction(prompts, add_space=False, top=4).results
    for expected, actual in zip(*map(jax.tree.leaves, (results, in_parts)), strict=True):
        assert actual == (pytest.approx(expected, abs=2e-4) if isinstance(expected, float) else expected)


def test_without_an_answer_the_top_token_is_explained(api_lens):
    result = api_lens.attribute_prediction(TEXT)
    log_probabilities = jax.nn.log_softmax(api_lens.model.logits(TEXT)[0, -1])
    assert result.results["readout"] == pytest.approx(float(log_probabilities.max()), abs=1e-4)
    assert "top token" in repr(result)
    best = next(row for row in result.results["features"] if row["ablation_effect"] < 0)
    assert (result.supporting_features[0].sae.layer, result.supporting_features[0].index) == (
        best["layer"],
        best["feature"],
    )


@pytest.mark.slow
def test_command_equals_the_python_call_and_escapes_the_prompt(api_lens, study_keys, tmp_path):
    report = run("attribute", {**study_keys, "prompt": "<b>ab $c$", "answer": "d", "top": 5}, tmp_path)
    expected = api_lens.attribute_prediction("<b>ab $c$", "d", top=5).results
    for row, expected_row in zip(report["features"], expected["features"], strict=True):
        assert {key: row[key] for key in expected_row} == expected_row
    assert any(row["examples"] for row in report["features"])
    assert "<b>" not in (tmp_path / "report.html").read_text()


@pytest.mark.slow
def test_chat_answer_starts_the_reply(api_lens, study_model, tmp_path):
    shutil.copytree(study_model, tmp_path / "model")
    template = "{{ '<s>[' + messages[0]['content'] + ']' }}"
    (tmp_path / "model/chat_template.jinja").write_text(template)
    chat_lens = sj.Lens(sj.load_model(tmp_path / "model", "float32"), api_lens.saes)
    results = chat_lens.attribute_prediction("ab", "c", chat=True).results
    assert results["readout"] == pytest.approx(compute_readout(api_lens, Prompt("[ab]", "c")), abs=1e-4)


def test_tokens_of_one_character_are_shown_as_that_character(api_lens):
    results = api_lens.attribute_prediction("a猫b", "c").results
    assert results["tokens"] == ["<s>", "a", *"猫" * 3, "b", " "]


def test_chat_prompt_is_the_template_followed_by_the_answer(tmp_path):
    write_chat_model(tmp_path)
    source = ModelSource(tmp_path)
    (tokenised,) = tokenise_prompts(source, [Prompt("ab", "cd", "e")], chat=True)
    assert tokenised[1:] == (source.tokenise_chat_prompt("ab"), *source.tokenise(["cd", "e"]))


@pytest.mark.parametrize(
    ("text", "answer", "expected"),
    [
        ("It is", "Paris", " Paris"),
        ("It is", " Paris", " Paris"),
        ("It is ", "(", " ("),
        ("from 1732 to 17", "45", "45"),
        ('He said "', "Yes", "Yes"),
        ('He said "Yes"', "and", " and"),
        ("(a b", ")", ")"),
        ("私は", "猫", "猫"),
    ],
)
def test_answer_gets_the_space_of_ordinary_spelling(text, answer, expected):
    assert make_prompt(text, answer, "", add_space=True) == (text.rstrip(" "), expected, "")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "My questions\n\nPrompt;ANSWER;Foil\nIt is;big;small\n;;\nA (b;);\n"),
        ("a.tsv", "foil\tanswer\ttext\nsmall\tbig\tIt is\n\t)\tA (b\n"),
        (
            "a.jsonl",
            '{"prompt": "It is", "answer": " big", "foil": "small"}\n{"prompt": "A (b", "answer": ")"}\n',
        ),
    ],
)
def test_answer_tables_read_alike(name, content, tmp_path):
    (tmp_path / name).write_text(content)
    prompts = list(read_answered_prompts(str(tmp_path / name), DataConfig(), add_space=True))
    assert prompts == [("It is", " big", " small"), ("A (b", ")", "")]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("ab", None, "c"), "a foil but no answer"),
        (("ab", "c", " c"), "both its answer and its foil"),
        (("a" * 70, "c"), "72 tokens, and the limit is 64"),
        (([("ab", "c"), ("cd", "")],), "line 2, has no answer"),
        ((" ",), "empty"),
    ],
)
def test_bad_prompts_are_refused(api_lens, arguments, message):
    with pytest.raises(sj.UserError, match=message):
        api_lens.attribute_prediction(*arguments)
