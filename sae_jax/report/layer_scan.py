"""Effects by layer beside their controls, from `layer_scan`."""

import collections
import functools
from typing import TYPE_CHECKING

import numpy as np

from sae_jax.control.scan.findings import MIN_NULL_FLUENT_FRACTION, select_best_test
from sae_jax.control.scan.layer import format_sae_key
from sae_jax.report import judge, parts
from sae_jax.report.causal_test import VERDICTS, format_reasons
from sae_jax.report.parts import (
    Figure,
    Results,
    Table,
    draw_figure,
    format_count,
    format_feature,
    format_interval,
    format_sae,
    format_value,
    quote_text,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

GLOSSARY = {
    "grouping": "How a layer's features for the concept were grouped. A group's top features are steered.",
    "cluster": "The best feature's cluster, among features that activate together.",
    "linkage": "The best feature and its nearest neighbours, among features that activate together.",
    "single token": "The features most active on the one token that is best aligned with the concept.",
    "change": "The judge's score, from 1 to 5, less that of the unsteered response to the same prompt.",
    "effect": "A group's change less the mean change under its controls: features of similar firing rate, "
    "added at the same norm.",
    "corrected p": "How often a control's best result anywhere in the scan matches the group's. Missing "
    "scores and disfluent responses cannot lower it.",
    "beyond controls": "The corrected p is at most scan.alpha, in the direction of scan.sign.",
    "opposite sign": "The same test passes against scan.sign. That calls for a new plan, and is no finding.",
    "null": "The interval rules out scan.smallest_effect, by default half a point, in both directions.",
    "inconclusive": "The scan neither shows an effect nor rules one out. The notes give the reason.",
    "control deviation": "The standard deviation of the controls' effects, pooled over the scan.",
    "difference of means": "The concept texts' mean activation less that of the other texts.",
    "ΔCE": "The rise in next-token cross-entropy, in nats.",
    "KL": "The divergence of the next-token distribution from the unedited model's, in nats.",
    "z": "A group's effect in control deviations.",
    "fluent": "Responses that are neither much less likely than unsteered ones, nor much more repetitive.",
    "Jaccard": "The features in both groups, as a fraction of those in either.",
    **judge.GLOSSARY,
}


def build_summary(results: Results) -> list[str]:
    tests, group_count = results["tests"], format_count(len(results["tests"]), "feature group")
    if failure := results["calibration"]["failure"]:
        return [
            f"This scan of {group_count} is inconclusive: the judge failed its calibration, as {failure}."
        ]
    hits = [test for test in tests if test["verdict"] == "beyond_controls"]
    best = select_best_test(hits or tests)
    finding = (
        f"{_format_group_name(results, best)} {'lowers' if best['effect'] < 0 else 'raises'} the judge's "
        f"score by {abs(best['effect']):.2f} points relative to its {results['counts']['controls']} controls "
        f"(95% interval: {format_interval(best['interval'], '+.2f')}; corrected p = {best['p']:.3g})."
    )
    if hits:
        layers = list(dict.fromkeys(str(test["layer"]) for test in hits))
        return [
            f"Steering with {finding}",
            f"{len(hits)} of {group_count} {'is beyond its' if len(hits) == 1 else 'are beyond their'} "
            f"controls, at layer{'s' * (len(layers) > 1)} {', '.join(layers)}.",
        ]
    verdict_counts = collections.Counter(VERDICTS[test["verdict"]] for test in tests)
    verdicts = ", ".join(f"{count} {verdict}" for verdict, count in verdict_counts.items())
    if all(test["verdict"] == "null" and "smallest_effect" in test for test in tests):
        verdicts = f"an effect of {best['smallest_effect']:g} points is ruled out for each"
    return [
        f"No feature group was found to steer beyond its controls ({len(tests)} tested: {verdicts}).",
        f"The strongest result is not a finding: steering with {finding}",
    ]


def build_tables(results: Results) -> list[Table]:
    return [
        *judge.build_failure_tables(results["calibration"]),
        _build_verdict_table(results),
        _build_baseline_table(results),
        judge.build_calibration_table(results["calibration"]),
        _build_defence_table(results),
        *(table for table in _build_detail_tables(results) if table.rows),
    ]


def draw_figures(results: Results) -> list[Figure]:
    """Return one figure per grouping and dose, that of the best test first."""
    tests = [select_best_test(results["tests"]), *results["tests"]]
    return [
        draw_figure(
            f"{grouping.replace('_', ' ').capitalize()} groups at dose {dose:g}, with 95% intervals.",
            functools.partial(_plot_by_layer, results, grouping, dose),
            legend_above=True,
        )
        for grouping, dose in dict.fromkeys((test["grouping"], test["dose"]) for test in tests)
    ]


def _plot_by_layer(results: Results, grouping: str, dose: float, axes: Axes) -> None:
    tests = [test for test in results["tests"] if (test["grouping"], test["dose"]) == (grouping, dose)]
    # There is one baseline per SAE. If layers repeat, the x coordinate is the SAE's index.
    baselines = [entry for entry in results["baselines"] if entry["dose"] == dose]
    has_repeats = "sae" in baselines[0]
    x_key, line_style = ("sae", "") if has_repeats else ("layer", "-")
    x, changes = np.array([test[x_key] for test in tests]), np.array([test["change"] for test in tests])
    low, high = zip(*(test["controls_band"] for test in tests), strict=True)
    # Bars, since a filled band has no width in a scan of one layer.
    axes.bar(x, np.subtract(high, low), bottom=low, color=parts.BAND_COLOUR, label="95% of controls")
    axes.use_sticky_edges = False
    axes.plot(
        [entry[x_key] for entry in baselines],
        [entry["change"] for entry in baselines],
        f"s{line_style * 2}",
        color=parts.MUTED_COLOUR,
        markersize=3,
        label="difference of means",
    )
    margins = np.abs(np.transpose([test["change_interval"] for test in tests]) - changes)
    axes.errorbar(x, changes, margins, fmt=f"o{line_style}", capsize=2, label="the group")
    if (is_hit := np.array([test["verdict"] == "beyond_controls" for test in tests])).any():
        axes.plot(
            x[is_hit], changes[is_hit], "o", color=parts.HIGHLIGHT_COLOUR, zorder=4, label="beyond controls"
        )
    if has_repeats:
        labels = [format_sae(results, entry) for entry in baselines]
        axes.set_xticks(
            [entry["sae"] for entry in baselines], labels, rotation=30, ha="right", parse_math=False
        )
    else:
        axes.locator_params(axis="x", integer=True, min_n_ticks=1)
    axes.set(xlabel="layer", ylabel="change in the judge's score")


def _format_cell_keys(results: Results, cell: Results) -> list[str]:
    """Return the layer and the grouping, with the dose if the scan has several."""
    has_doses = len({test["dose"] for test in results["tests"]}) > 1
    return [
        format_sae(results, cell),
        cell["grouping"].replace("_", " ") + f", dose {cell['dose']:g}" * has_doses,
    ]


def _format_features(test: Results) -> list[str]:
    tokens = test.get("feature_tokens") or [None] * len(test["features"])
    return [
        format_feature({"feature": feature, "tokens": feature_tokens})
        for feature, feature_tokens in zip(test["features"], tokens, strict=True)
    ]


def _format_group_name(results: Results, test: Results) -> str:
    first_feature, *others = _format_features(test)
    group = f"feature {first_feature}"
    group = f"the group of {group} and {format_count(len(others), 'other')}" if others else group
    return f"{group} at layer {format_sae(results, test)}"


def _build_verdict_table(results: Results) -> Table:
    tests, counts = results["tests"], results["counts"]
    rows = [
        [
            *_format_cell_keys(results, test),
            VERDICTS[test["verdict"]],
            f"{test['effect']:+.2f}",
            format_interval(test["interval"], "+.2f"),
            f"{test['p']:.3g}",
            f"{test['change']:+.2f}",
        ]
        for test in tests
    ]
    notes = [
        *format_reasons(tests, ["Layer " + ", ".join(_format_cell_keys(results, test)) for test in tests]),
        *(
            f"Layer {format_sae(results, entry)}, {entry['grouping']}, was not tested: {entry['reason']}."
            for entry in results["untested"]
        ),
    ]
    if disfluent_count := sum(test["fluent"] < MIN_NULL_FLUENT_FRACTION for test in tests):
        notes.append(
            f"{disfluent_count} of {len(tests)} groups' responses are mostly disfluent: try lower scan.doses."
        )
    if late := results["late_layers"]:
        notes.append(
            f"Do layers from {late['from']} up steer more? Verdict: {VERDICTS[late['verdict']]}. Their mean "
            f"z less that of the others is {late['lead']:+.2f} "
            f"(controls: {format_interval(late['controls_band'], '+.2f')}), p = {late['p']:.3g}."
        )
        notes += format_reasons([late], ["Late layers"])
    notes += [
        f"{counts['prompts']} prompts and {counts['controls']} controls per group. An effect of "
        f"{results['detectable']:.1f} control deviations is detected four times in five.",
        f"Groups come from {counts['texts']:,} texts; {counts['dropped_rows']:,} rows were incomplete or "
        f"repeated. Plan {results['plan_hash'][:12]}.",
    ]
    p_header = "corrected p" + (f" (≤ {results['alpha']:g})" if "alpha" in results else "")
    return Table(
        "Verdicts",
        ["layer", "grouping", "verdict", "effect", "95% interval", p_header, "change"],
        rows,
        notes,
    )


def _build_baseline_table(results: Results) -> Table:
    rows = [
        [
            layer + grouping.removeprefix("difference of means"),
            f"{entry['change']:+.2f}",
            format_interval(entry["change_interval"], "+.2f"),
        ]
        for entry in results["baselines"]
        for layer, grouping in [_format_cell_keys(results, entry)]
    ]
    return Table(
        "Without an SAE: steering with the difference of means", ["layer", "change", "95% interval"], rows
    )


def _build_defence_table(results: Results) -> Table:
    defence = results["defence"]
    measures = [
        ("change in the judge's score", defence["change"], defence["change_interval"], "+.3f"),
        ("the same, less its controls'", defence["effect"], defence["interval"], "+.3f"),
        *(
            (
                f"{name} on neutral text",
                defence["neutral"][key]["value"],
                defence["neutral"][key]["interval"],
                "+.4f",
            )
            for key, name in (("delta_ce", "ΔCE"), ("kl", "KL"))
        ),
    ]
    rows = [
        [name, format(value, spec), format_interval(bounds, spec)] for name, value, bounds, spec in measures
    ]
    features = "; ".join(_format_features(select_best_test(results["tests"])))
    note = (
        f"Ablated during generation, at layer {format_sae(results, defence)}: feature"
        f"{'s' * (len(defence['features']) > 1)} {features}. "
        f"The scan's verdict on this group: {VERDICTS[defence['scan_verdict']]}."
    )
    return Table("Defence: ablating the strongest group", ["measure", "value", "95% interval"], rows, [note])


def _build_detail_tables(results: Results) -> list[Table]:
    tests = results["tests"]
    features = {
        (format_sae(results, test), test["grouping"].replace("_", " ")): "\n".join(_format_features(test))
        for test in tests
    }
    agreement = [
        [
            " and ".join(entry["groupings"]).replace("_", " "),
            f"{entry['shared_features']:.2f}",
            format_value(entry["correlation"], ".2f"),
            f"{entry['same_verdict']:.0%}",
        ]
        for entry in results["agreement"]
    ]
    fluency_formats = {
        "z": ("z", "+.1f"),
        "nats per token": ("surprise", ".2f"),
        "fluent": ("fluent", ".0%"),
        "controls fluent": ("controls_fluent", ".0%"),
        "missing": ("missing", "d"),
        "controls missing": ("controls_missing", ".0%"),
    }
    fluency = [
        _format_cell_keys(results, cell)
        + [format(cell[key], spec) if key in cell else "" for key, spec in fluency_formats.values()]
        for cell in tests + results["baselines"]
    ]
    sae_labels = {format_sae_key(entry): format_sae(results, entry) for entry in results["baselines"]}
    tokens = [
        [sae_labels[key], ", ".join(map(quote_text, pieces))]
        for key, pieces in results["aligned_tokens"].items()
    ]
    generations = [
        [row[key].strip() for key in ("prompt", "unsteered", "response")]
        for row in results.get("generations", ())
    ]
    contents = [
        ("The strongest group's responses", ["prompt", "unsteered", "steered"], generations),
        (
            "The steered features, and the tokens that activate them most",
            ["layer", "grouping", "features"],
            [[*keys, cell] for keys, cell in features.items()],
        ),
        ("The concept's best-aligned tokens", ["layer", "tokens"], tokens),
        (
            "Agreement between groupings",
            ["groupings", "features (Jaccard)", "correlation of effects", "same verdict"],
            agreement,
        ),
        ("Fluency and missing scores", ["layer", "grouping", *fluency_formats], fluency),
    ]
    return [Table(*content, detail=True) for content in contents]
