import csv
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from etils import epath
from tiny import arguments, documents, run

import sae_jax
from sae_jax import cli
from sae_jax.errors import UserError
from sae_jax.features.descriptions import describe_features
from sae_jax.features.evidence import ActivationMass
from sae_jax.features.examples import ExampleCollector
from sae_jax.features.search import halves, rank_for_concept, rank_for_text
from sae_jax.probing.steering import Steer
from sae_jax.sae.files import save_sae
from sae_jax.stats import compute_auc_with_interval

JAPANESE = "  彼は契約を結んだ 🙂 and left.  "


def test_packed_codes_match_unpacked_codes(lens):
    texts = [text[: 3 + index % 29] for index, text in enumerate(documents(90, "abcxyz"))] + [""]
    encoded, sae = lens.encode(texts), lens.saes[0]
    unpacked_codes = np.asarray(sae.encode(lens.model.read(texts, 1)).dense(sae.latent_count))
    for index, text in enumerate(texts[:-1]):
        text_codes = unpacked_codes[index, -len(text) :]
        np.testing.assert_allclose(
            encoded.codes[0][encoded.text_indices == index].toarray()[1:], text_codes, atol=1e-4
        )
        np.testing.assert_allclose(encoded.pool_codes(0)[[index]].toarray()[0], text_codes.max(0), atol=1e-4)
        np.testing.assert_allclose(
            encoded.pool_codes(0, "mean")[[index]].toarray()[0], text_codes.mean(0), atol=1e-4
        )
    assert encoded.pool_codes(0)[[len(texts) - 1]].nnz == 0


def test_pieces_and_highlights_preserve_multibyte_text(lens):
    encoded = lens.encode([JAPANESE * 3, "契約"])
    assert "".join(encoded.pieces) == JAPANESE * 3 + "契約"
    # The feature fires on the last of 約's three bytes.
    activations = np.zeros(len(encoded.ids))
    activations[-1] = 2.5
    examples = ExampleCollector(2.5, np.random.default_rng(0))
    examples.add(encoded, activations)
    assert examples.to_json()["top"] == [[("契", 0), ("約", 2.5)]]


def test_activation_mass_is_split_by_script_and_piece(lens):
    encoded = lens.encode(["契約 はa"])
    codes = np.zeros(encoded.codes[0].shape)
    codes[[2, 5, 9, 11], 0] = [5, 2, 2, 1]
    encoded.codes[0] = type(encoded.codes[0])(codes)
    (mass := ActivationMass(256)).add(encoded, 0)
    expected = {"scripts": {"han": 0.7, "hiragana": 0.2, "latin": 0.1}, "top_piece_share": 0.5}
    (description,) = mass.describe([0])
    assert description["top_pieces"][0] == "契"
    assert {key: description[key] for key in expected} == expected


def test_cross_lingual_detects_sharing_only_in_aligned_pairs(study_keys, pairs_file, tmp_path):
    paired_report = run("cross_lingual", {**study_keys, "pairs": pairs_file}, tmp_path / "real")
    assert [row["layer"] for row in paired_report["layers"]] == [0, 1]
    for row in paired_report["layers"]:
        assert row["shuffled_share"] < 0.01 < 0.1 < row["interval"][0] < row["share"] < row["interval"][1]
    with open(tmp_path / "real/features.csv", encoding="utf-8-sig") as file:
        table = list(csv.DictReader(file))
    assert len(table) == sum(row["eligible"] for row in paired_report["layers"])
    assert {row["top_pieces"][:2] for row in table if "=" in row["top_pieces"][:2]} == {"'="}

    first, second = zip(*(line.split("\t") for line in pairs_file.read_text().splitlines()[1:]), strict=True)
    (tmp_path / "mixed.tsv").write_text(
        "".join(f"{a}\t{b}\n" for a, b in zip(first, second[::-1], strict=True))
    )
    shuffled_report = run(
        "cross_lingual", {**study_keys, "pairs": tmp_path / "mixed.tsv"}, tmp_path / "mixed"
    )
    assert max(row["share"] for row in shuffled_report["layers"]) < 0.01


def test_find_recovers_planted_concept_with_unbiased_auc(study_keys, tmp_path):
    texts, rng = [text[:24] for text in documents(300, "abcdefgh", seed=3)], np.random.default_rng(0)
    reports = []
    for name, labels in (("planted", np.arange(300) % 2), ("noise", rng.integers(0, 2, 300))):
        rows = (
            f"{text}{' z' * (index % 2)}\t{label}\n"
            for index, (text, label) in enumerate(zip(texts, labels, strict=True))
        )
        (tmp_path / f"{name}.tsv").write_text("text\tlabel\n" + "".join(rows))
        reports.append(run("find", {**study_keys, "concept": tmp_path / f"{name}.tsv"}, tmp_path / name))
    planted, noise = reports
    assert planted["features"][0]["held_out_auc"] > 0.95
    assert planted["features"][0]["tokens"][0] == "z"
    assert (planted["concept"], planted["positive"]) == ("planted.tsv", None)
    assert all(probe["interval"][0] > 0.5 for probe in planted["probes"])
    ranking_auc, held_out_auc = (
        np.mean([row[key] for row in noise["features"]]) for key in ("score", "held_out_auc")
    )
    assert ranking_auc > 0.55
    assert held_out_auc == pytest.approx(0.5, abs=0.03)


def test_find_probe_uses_max_pooling(lens):
    # One token marks the concept, so a mean over a long text dilutes it.
    texts = [
        f"{text[: 4 + index % 53]}{'z' * (index % 2)}"
        for index, text in enumerate(documents(300, "abcdefgh"))
    ]
    labels = np.arange(300) % 2 == 1
    held_out = halves(labels, seed=0)
    _, (probe,) = rank_for_concept(lens, texts, labels, held_out, top=1)

    encoded = lens.encode(texts)
    tokens = [
        encoded.activations[0][encoded.mask[0] & (encoded.text_indices == index)] for index in range(300)
    ]

    def compute_probe_auc(pool):
        pooled = np.array([pool(activations, axis=0) for activations in tokens])
        direction = pooled[~held_out & labels].mean(0) - pooled[~held_out & ~labels].mean(0)
        return compute_auc_with_interval(pooled[held_out] @ direction, labels[held_out])[0]

    expected_auc, mean_pooled_auc = compute_probe_auc(np.max), compute_probe_auc(np.mean)
    assert probe["held_out_auc"] == pytest.approx(expected_auc, abs=0.005)
    assert probe["held_out_auc"] > mean_pooled_auc + 0.02


def test_find_ranks_by_excess_like_find_features(lens, study_keys, tmp_path):
    ranked = run("find", {**study_keys, "text": "abc xyz", "top": 10}, tmp_path)["features"]
    ranked = [row for row in ranked if row["layer"] == 1]
    api_features = sae_jax.Lens(lens.model, lens.saes).find_features("abc xyz")
    assert [row["feature"] for row in ranked] == [feature.index for feature in api_features]

    codes = np.asarray(lens.saes[0].encode(lens.model.read("abc xyz", 1)).dense(256))[0, 1:]
    for row in ranked:
        assert row["score"] == pytest.approx(codes[:, row["feature"]].max(), rel=1e-4)
        assert row["token"] == "abc xyz"[codes[:, row["feature"]].argmax()]
    ranked_by_activation = [row["feature"] for row in rank_for_text(lens, "abc xyz", 10)]
    assert ranked_by_activation == np.argsort(-codes.max(0))[:10].tolist()
    assert ranked_by_activation != [row["feature"] for row in ranked]


def test_description_has_strongest_tokens_and_example_across_batches(lens):
    batches = [lens.encode(["abc"]), lens.encode(["de", "fag"])]
    # Index 0 of each text is BOS.
    for batch, activations in zip(batches, ([0, 1, 3, 0], [0, 0, 0, 0, 0, 2, 4]), strict=True):
        batch.codes[0] = type(batch.codes[0])(np.outer(activations, [1.0, 0.0]))
    assert describe_features(batches, 0, [0, 1]) == [
        {"tokens": ["g", "b", "a"], "example": [["f", 0], ["a", 2], ["g", 4]]},
        {"tokens": [], "example": []},
    ]


def test_steer_uses_top_feature_from_find(lens, study_keys, tmp_path):
    keys = {**study_keys, "layer": 1}
    top_feature = run("find", {**keys, "text": "abc xyz"}, tmp_path / "find")["features"][0]
    (tmp_path / "prompts.txt").write_text("abc\nhgf ed\n")
    keys |= {
        "feature": tmp_path / "find",
        "prompts": tmp_path / "prompts.txt",
        "doses": "(-2,8)",
        "length": 6,
    }
    steer_report = run("steer", keys, tmp_path / "steer")
    assert steer_report["feature"] == top_feature["feature"]
    assert [row["dose"] for row in steer_report["generations"]] == [-2, 0, 8] * 2
    assert len({row["text"] for row in steer_report["generations"][:3]}) > 1
    for row in steer_report["generations"]:
        vector = (
            row["dose"]
            * steer_report["held_out_maximum"]
            * lens.saes[0].weights.decoder[top_feature["feature"]]
        )
        tokens = lens.model.tokens(row["prompt"])[0][0].tolist()
        for _ in range(6):
            padded = lens.model.decoder.embed(jnp.array([tokens + [0] * (12 - len(tokens))]))
            hidden = lens.model.decoder.run(padded, (Steer(1, vector[None]),))[0].hidden
            tokens.append(int(lens.model.decoder.compute_logits(hidden)[0, len(tokens) - 1].argmax()))
        assert row["text"] == lens.model.source.tokenizer.decode(tokens[-6:]).rstrip("\ufffd")


def test_browse_shows_top_held_out_examples(lens, study_keys, tmp_path):
    texts = [text[:30].strip() for text in documents(60, "abcdefgh", seed=9)]
    (tmp_path / "new.txt").write_text("\n".join(texts))
    run(
        "browse",
        {**study_keys, "layer": 1, "data.held_out": tmp_path / "new.txt", "top": 5},
        tmp_path / "out",
    )
    page = (tmp_path / "out/report.html").read_text()
    features = json.loads(page.split('type="application/json">')[1].split("</script>")[0])["features"]
    encoded = lens.encode(texts)
    assert [row["feature"] for row in features] == np.argsort(-encoded.codes[0].sum(0))[:5].tolist()
    for row in features:
        peaks = encoded.pool_codes(0).toarray()[:, row["feature"]]
        # Texts that share a prefix have equal activations.
        top_texts = np.array(texts)[np.isclose(peaks, peaks.max())]
        assert any("".join(text for text, _ in row["top"][0]) in text for text in top_texts)
        assert [max(value for _, value in spans) for spans in row["top"]] == pytest.approx(
            -np.sort(-peaks)[:10], rel=0.01
        )
        assert sum(row["histogram"]) == encoded.codes[0][:, [row["feature"]]].nnz


@pytest.mark.parametrize(
    ("command", "keys", "expected_message"),
    [
        ("find", {}, "one of --config.text"),
        ("browse", {"features": "(3,256)"}, "feature 256 is out of range"),
        ("browse", {"features": "shared"}, "needs --config.pairs"),
        ("browse", {"features": "nowhere"}, "neither indices"),
        ("cross_lingual", {"pairs": "nowhere.tsv"}, "no file at"),
        ("causal_test", {"prompts": "p.txt"}, "set --config.layer to one of 0, 1"),
    ],
)
def test_invalid_config_reports_cause(study_keys, tmp_path, capsys, command, keys, expected_message):
    assert cli.main(arguments(command, {**study_keys, **keys}, tmp_path)) == 2
    assert expected_message in capsys.readouterr().err


def test_ranking_from_other_saes_is_rejected(study_keys, text_run, tmp_path):
    run("find", {**study_keys, "text": "abc"}, tmp_path / "find")
    with pytest.raises(UserError, match="other SAEs"):
        run("browse", {"saes": text_run, "features": tmp_path / "find"}, tmp_path / "browse")


@pytest.mark.slow
def test_language_study_writes_all_reports(text_keys, study_model, pairs_file, tmp_path):
    keys = {
        **text_keys,
        "model.name": study_model,
        "pairs": pairs_file,
        "data.context": 32,
        "eval.tokens": 2000,
    }
    keys |= {
        "sae.width": 256,
        "sae.k": 24,
        "test.features": 10,
        "test.prompts": 80,
        "test.steering_prompts": 4,
    }
    report = run("language_study", keys, tmp_path)
    best_layer = max(report["cross_lingual"]["layers"], key=lambda row: row["share"])
    assert (report["not_run"], report["cross_lingual"]["pairs"]) == ({}, 320)
    assert report["causal_test"]["layer"] == report["steer"]["layer"] == best_layer["layer"]
    for step in ("train", "cross_lingual", "browse", "causal_test", "steer"):
        assert f'href="{step}/report.html"' in (tmp_path / "report.html").read_text()
        assert (tmp_path / step / "report.html").exists()
    assert run("language_study", keys, tmp_path) == report
    with pytest.raises(UserError, match="holds another run"):
        run("language_study", {**keys, "sharing.threshold": 0.4}, tmp_path)


@pytest.mark.slow
def test_saes_at_one_layer_are_ranked_and_browsed_separately(lens, study_keys, tmp_path):
    """The second SAE is the first with its latents in reverse order."""
    first = lens.saes[0]
    reversed_weights = jax.tree.map(lambda x: x[::-1] if len(x) == first.latent_count else x, first.weights)
    save_sae(sae_jax.Sae(reversed_weights, first.origin, None), epath.Path(tmp_path / "second"))
    (tmp_path / "a.txt").write_text("abc de\nfgh")
    keys = {**study_keys, "saes": f"{first.address},{tmp_path / 'second'}", "top": 1}
    ranked = run("find", {**keys, "text": "abc"}, tmp_path / "find")["features"]
    features = {entry["sae"]: entry["feature"] for entry in ranked}
    assert features[0] + features[1] == first.latent_count - 1
    keys |= {"features": tmp_path / "find", "data.held_out": tmp_path / "a.txt"}
    combined_rows = run("browse", keys, tmp_path / "both")["features"]
    assert {entry["sae"]: entry["feature"] for entry in combined_rows} == features
    (single_row,) = run("browse", {**keys, "saes": tmp_path / "second"}, tmp_path / "alone")["features"]
    assert single_row["feature"] == features[1]
    with pytest.raises(UserError, match="several SAEs read the same layer"):
        run(
            "steer",
            {"saes": keys["saes"], "feature": (1,), "prompts": tmp_path / "a.txt"},
            tmp_path / "steer",
        )
