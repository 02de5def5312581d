"""Ranked features, from `find`. Results of older releases lack tokens, examples and the query."""

from typing import TYPE_CHECKING

from sae_jax.report.parts import (
    MAX_LABEL_LENGTH,
    MUTED_COLOUR,
    PRIMARY_COLOUR,
    PROMOTES_DEFINITION,
    REFERENCE_COLOUR,
    Figure,
    Results,
    Table,
    draw_figure,
    format_feature,
    format_interval,
    format_sae,
    format_tokens,
    format_value,
    quote_text,
    truncate_text,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

SUMMARY_ROW_COUNT = 10
MAX_QUERY_LENGTH = 60
CHANCE_AUC = 0.5
GLOSSARY = {
    "feature": "Its index in the SAE, and the tokens of your input on which it fires most. "
    "`sae-jax browse` shows it on other text.",
    "activation": "A feature's largest value on any token of the text.",
    "excess": "Its activation less its mean on neutral prompts. Ranking by it demotes features that fire on "
    "any text.",
    "promotes": PROMOTES_DEFINITION,
    "held-out AUC": "The probability that a text with the concept scores higher than one without, on texts "
    "that were not used for the ranking. 0.5 is chance, and 1 is perfect.",
    "ranking AUC": "The same on the texts that selected the feature, which overstates it.",
    "probe": "The difference between the two labels' mean activations. It shows how well the layer separates "
    "them with all of its coordinates.",
}


def build_summary(results: Results) -> list[str]:
    return _summarise_concept(results) if "probes" in results else _summarise_text(results)


def build_tables(results: Results) -> list[Table]:
    features, has_concept = results["features"], "probes" in results
    header = ["layer", "feature"] + (
        ["held-out AUC", "95% interval", "ranking AUC"]
        if has_concept
        else ["excess", "activation", "promotes"]
    )
    format_scores = _format_concept_scores if has_concept else _format_text_scores
    rows = [[format_sae(results, row), _format_ranked_feature(row), *format_scores(row)] for row in features]
    example_rows = [
        [_format_site_and_feature(results, row), row["example"]]
        for row in features[:SUMMARY_ROW_COUNT]
        if len(row.get("example", ())) > 1
    ]
    tables = [
        Table(f"Best features for {_format_query(results)}", header, rows[:SUMMARY_ROW_COUNT]),
        *([_build_probe_table(results)] if has_concept else []),
        Table("Where they fire most", ["feature", "example"], example_rows, detail=True),
        Table("Further features", header, rows[SUMMARY_ROW_COUNT:], detail=True),
    ]
    return [table for table in tables if table.rows]


def draw_figures(results: Results) -> list[Figure]:
    features = results["features"][:SUMMARY_ROW_COUNT]
    labels = [truncate_text(_format_site_and_feature(results, row), MAX_LABEL_LENGTH) for row in features]

    def set_row_labels(axes: Axes, row_labels: list[str]) -> None:
        axes.set_yticks(range(len(row_labels)), row_labels, parse_math=False, size="small")
        axes.set_ylim(len(row_labels) - 0.5, -0.5)

    def plot_aucs(axes: Axes) -> None:
        probe = _get_probe(results, features[0])
        for index, row in enumerate([*features, probe]):
            colour = MUTED_COLOUR if row is probe else PRIMARY_COLOUR
            axes.plot(row["interval"], [index, index], color=colour)
            axes.plot(row["held_out_auc"], index, "o", color=colour)
        axes.axvline(CHANCE_AUC, color=REFERENCE_COLOUR, zorder=0)
        axes.set(xlabel="held-out AUC")
        set_row_labels(axes, [*labels, f"probe of layer {probe['layer']}, no SAE"])

    def plot_activations(axes: Axes) -> None:
        for key, label, colour in (
            ("score", "activation", REFERENCE_COLOUR),
            ("excess", "excess", PRIMARY_COLOUR),
        ):
            axes.barh(range(len(features)), [row.get(key, 0) for row in features], color=colour, label=label)
        set_row_labels(axes, labels)

    if "probes" in results:
        caption = "How well the best features separate the labels, with 95% intervals. The line marks chance."
        return [draw_figure(caption, plot_aucs)]
    caption = "The best features' activations on the text, and the part in excess of neutral prompts."
    return [draw_figure(caption, plot_activations, legend_above=True)] if features else []


def get_unused_settings(results: Results) -> list[str]:
    return [] if "probes" in results else ["seed", "data.column", "data.encoding", "data.drop_near_copies"]


def _summarise_text(results: Results) -> list[str]:
    if not results["features"]:
        return [f"No feature fires on {_format_query(results)}."]
    best = results["features"][0]
    runners_up = [_format_site_and_feature(results, row) for row in results["features"][1:3]]
    excess = f" ({best['excess']:.3g} above its mean on neutral prompts)" if "excess" in best else ""
    return [
        f"Feature {_format_ranked_feature(best)} of layer {format_sae(results, best)} responds most to "
        f"{_format_query(results)}, with an activation of {best['score']:.3g}{excess}.",
        *[f"Next in rank: {' and '.join(runners_up)}."] * bool(runners_up),
    ]


def _summarise_concept(results: Results) -> list[str]:
    best, query = results["features"][0], _format_query(results)
    feature = f"{format_feature(best)} of layer {format_sae(results, best)}"
    auc = (
        f"an AUC of {best['held_out_auc']:.2f} on {results['held_out']:,} held-out texts "
        f"(95% interval {format_interval(best['interval'], '.2f')}; chance is {CHANCE_AUC})"
    )
    return [
        f"Feature {feature} ranks first for {query}, with {auc}."
        if best["interval"][0] > CHANCE_AUC
        else f"The top-ranked feature for {query} is not reliably above chance: {feature} has {auc}.",
        f"A probe of that layer, without the SAE, reaches {_get_probe(results, best)['held_out_auc']:.2f}.",
    ]


def _build_probe_table(results: Results) -> Table:
    rows = [[format_sae(results, row), *_format_auc_cells(row)] for row in results["probes"]]
    note = (
        f"Fitted on {results['ranked_on']:,} texts, and measured on {results['held_out']:,} others. "
        f"{results['dropped_rows']:,} rows were incomplete or repeated."
    )
    header = ["layer", "held-out AUC", "95% interval"]
    return Table("Difference-of-means probe, without the SAE", header, rows, [note])


def _get_probe(results: Results, feature_row: Results) -> Results:
    site = format_sae(results, feature_row)
    return next(row for row in results["probes"] if format_sae(results, row) == site)


def _format_query(results: Results) -> str:
    if "text" in results:
        return quote_text(truncate_text(results["text"], MAX_QUERY_LENGTH))
    if "concept" in results:
        label = f"label {quote_text(results['positive'])}" if results["positive"] else "positive label"
        return f"the {label} of {results['concept']}"
    return "the concept" if "probes" in results else "the text"


def _format_ranked_feature(row: Results) -> str:
    return format_feature({"tokens": [row["token"]], **row} if "token" in row else row)


def _format_site_and_feature(results: Results, row: Results) -> str:
    has_one_sae = len(results.get("saes", ())) == 1
    return f"{'' if has_one_sae else f'L{format_sae(results, row)}: '}{_format_ranked_feature(row)}"


def _format_auc_cells(row: Results) -> list[str]:
    return [f"{row['held_out_auc']:.3f}", format_interval(row["interval"])]


def _format_concept_scores(row: Results) -> list[str]:
    return [*_format_auc_cells(row), f"{row['score']:.3f}"]


def _format_text_scores(row: Results) -> list[str]:
    return [
        format_value(row.get("excess"), ".3f"),
        f"{row['score']:.3f}",
        format_tokens(row.get("promotes", ())),
    ]
