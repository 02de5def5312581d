import base64
import json
import pathlib
import types

import pytest

from sae_jax.config.loading import build_config
from sae_jax.config.studies import FindConfig
from sae_jax.report import check_device, cross_lingual, evaluate, find, notebook, page, steer
from sae_jax.report.glossary import assign_terms
from sae_jax.report.parts import BACKGROUND_COLOUR, Table, draw_figure, format_cell, format_feature

STORED_DIRECTORY = pathlib.Path(__file__).parent / "stored/version_2_text"
CONFIG = build_config(FindConfig, {"saes": "run", "text": "abc"})
MARKUP = '"><script>alert(1)</script>'


def load_stored_results(directory_name):
    return json.loads((STORED_DIRECTORY / directory_name / "results.json").read_text())


@pytest.fixture
def report_module(monkeypatch):
    module = types.SimpleNamespace(
        GLOSSARY={"dose": "DEFINITION", "absent": "UNUSED"},
        build_summary=lambda _: [f"SUMMARY {MARKUP}"],
        build_tables=lambda _: [
            Table("DETAIL", ["dose"], [["2"]], detail=True),
            Table("LEADING", ["dose", MARKUP], [["1", [(MARKUP, 0.5), ("peak", 2.0)]]]),
        ],
        draw_figures=lambda _: [draw_figure(name, lambda axes: None) for name in ("FIGURE_1", "FIGURE_2")],
        get_unused_settings=lambda _: ["data.", "seed"],
    )
    for owner in (page, notebook):
        monkeypatch.setattr(owner, "get_report_module", lambda _: module)


@pytest.mark.usefixtures("report_module")
def test_renderings_start_with_summary_and_escape_text():
    html, cell = page.render_page("find", CONFIG, {}), notebook.render_results("find", {})
    markers = ["SUMMARY", "FIGURE_1", "LEADING", "DEFINITION", "FIGURE_2"]
    assert sorted([*markers, "DETAIL"], key=html.index) == [*markers, "DETAIL"]
    assert sorted(markers, key=cell.index) == markers
    for rendering in (html, cell):
        assert "<script" not in rendering
        assert "UNUSED" not in rendering
        assert ">peak</mark>" in rendering
    assert [f"<dt>{key}</dt>" in html for key in ("top", "seed", "data.column")] == [True, False, False]
    text = page.render_text("find", {})
    assert text.startswith("SUMMARY")
    assert "[peak]" in text
    assert "DETAIL" not in text + cell


def test_term_is_assigned_to_first_table_that_uses_it():
    tables = [
        Table("Rates", ["sharer"], [["1"]], notes=["The share is low. See the probe."]),
        Table("Shares", ["KL"], [["null"]]),
    ]
    glossary = dict.fromkeys(["share", "ΔCE, KL", "null", "probe", "dose", "r"], "")
    terms = assign_terms(glossary, tables, ["At dose 2."])
    assert list(map(list, terms)) == [["probe", "dose"], ["share", "ΔCE, KL", "null"]]


def test_features_and_spans_are_quoted_for_terminal():
    assert format_feature({"feature": 1412, "tokens": [" 1914", " 1939"]}) == '1412 (" 1914", " 1939")'
    assert format_feature({"feature": 7}) == "7"
    assert format_cell([("\x1b\x9b女", 0), ("\n", 1.5)]) == r'"\u001b\u009b女[\n]"'


def test_dark_figure_changes_colours_but_not_text():
    label = f"fill: {BACKGROUND_COLOUR} 女"
    figure = draw_figure("", lambda axes: axes.set_xlabel(label))
    dark_svg = base64.b64decode(figure.dark_uri.partition(",")[2]).decode()
    assert label in dark_svg
    assert dark_svg.count(BACKGROUND_COLOUR) == 1 < figure.svg.decode().count(BACKGROUND_COLOUR)


@pytest.mark.parametrize(("command", "directory_name"), [("find",) * 2, ("harvest",) * 2, ("train", "run")])
def test_results_of_older_release_render_with_summary(command, directory_name):
    results = load_stored_results(directory_name)
    summary = page.get_report_module(command).build_summary(results)
    assert page.render_text(command, results).startswith(summary[0])
    assert summary[0] in page.render_page(command, CONFIG, results)


@pytest.mark.parametrize(("lower_bound", "expected"), [(0.6, "ranks first"), (0.4, "not reliably above")])
def test_find_summary_distinguishes_hit_from_chance(lower_bound, expected):
    results = load_stored_results("find") | {"concept": "tone.tsv", "positive": "rude"}
    results["features"][0] |= {"feature": 5, "tokens": [" oaf"], "interval": [lower_bound, 0.9]}
    sentence = find.build_summary(results)[0]
    assert all(part in sentence for part in (expected, '5 (" oaf")', 'label "rude" of tone.tsv'))


def test_find_reports_text_with_no_active_feature():
    results = {"text": "abc", "features": [], "saes": ["run"]}
    assert page.render_text("find", results) == 'No feature fires on "abc".'
    assert "<img" not in page.render_page("find", CONFIG, results)


@pytest.mark.parametrize(
    ("fvu", "expected"), [(0.25, "explains 75.0%"), (1.5, "1 of 1 SAE failed"), (None, "No reconstruction")]
)
def test_evaluate_summary_states_fit_or_failure(fvu, expected):
    results = load_stored_results("run")
    results["saes"][0]["fvu"] = fvu
    assert expected in evaluate.build_summary(results)[0]


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        ("aaabbb", "changes 0 of 2 continuations"),
        ("axxbby", "at dose 2 changes 2 of 2"),
        ("axxbyy", "dose 1"),
    ],
)
def test_steer_summary_names_smallest_dose_with_most_changes(texts, expected):
    generations = [{"prompt": "pq"[i // 3], "dose": i % 3, "text": text} for i, text in enumerate(texts)]
    assert expected in steer.build_summary({"layer": 1, "feature": 3, "generations": generations})[0]


def test_steer_summary_quotes_from_first_differing_word():
    prefix = " on" * 30
    generations = [
        {"prompt": "Go", "dose": dose, "text": f"{prefix} {word}"}
        for dose, word in enumerate(["road", "river"])
    ]
    sentence = steer.build_summary({"layer": 1, "feature": 3, "generations": generations})[1]
    assert sentence == f'After "…{" on" * 13}", the model writes " river" instead of " road".'


@pytest.mark.parametrize(("eligible", "expected"), [(9, "No feature is shared"), (0, "give more pairs")])
def test_cross_lingual_summary_states_null(eligible, expected):
    layer = {"layer": 1, "share": 0.0 if eligible else None, "shared": 0, "eligible": eligible}
    (sentence,) = cross_lingual.build_summary({"languages": ["en", "ja"], "pairs": 40, "layers": [layer]})
    assert expected in sentence


def test_check_device_summary_names_failed_checks():
    checks = [{"name": name, "dtype": "float32", "passed": name == "loss"} for name in ("loss", "gradient")]
    speed = [{"name": "train step", "tokens_per_second": 10}]
    summary = check_device.build_summary({"devices": 1, "device": "cpu", "checks": checks, "speed": speed})
    assert summary[0].endswith("failed 1 of 2 numerical checks: gradient in float32.")
