"""The fraction of shared features by layer, from `cross_lingual`."""

from matplotlib.axes import Axes

from sae_jax.report.parts import (
    MAX_LABEL_LENGTH,
    MUTED_COLOUR,
    PRIMARY_COLOUR,
    PROMOTES_DEFINITION,
    Figure,
    Results,
    Table,
    draw_figure,
    format_count,
    format_feature,
    format_interval,
    format_sae,
    format_tokens,
    format_value,
    truncate_text,
)

MAX_TABLE_ROWS = 12
GLOSSARY = {
    "layer": "The residual stream after that block, counted from 0.",
    "eligible": "Features that fire in enough sentences of either language (sharing.sentences).",
    "shared": "Features that fire in enough sentences of both languages, and whose correlation between a "
    "sentence and its translation is above sharing.threshold.",
    "share": "Shared features over eligible ones. It grows with the pairs, so compare at equal counts.",
    "shuffled": "The same share when each sentence gets another pair's translation of similar length.",
    "of the width": "Shared features over all of the SAE's latents.",
    "length driven": "Correlated only because long sentences have long translations.",
    "specific": "Fires almost only in that language (sharing.specific).",
    "mixed": "Fires in both languages, but is not shared.",
    "r": "A feature's correlation between sentences and their translations, within bins of pair length.",
    "top piece": "The share of a feature's activation on its one strongest token or character. A name has "
    "much of it there, a concept spreads over words, and a script feature over one writing system.",
    "scripts": "The share of a feature's activation on each writing system.",
    "promotes": PROMOTES_DEFINITION,
}


def build_summary(results: Results) -> list[str]:
    languages, pairs = " and ".join(results["languages"]), format_count(results["pairs"], "pair")
    best = max(results["layers"], key=lambda row: row["share"] or 0)
    if not any(row["eligible"] for row in results["layers"]):
        return [f"No feature fires in enough of the {pairs} to compare {languages}: give more pairs."]
    if not best["shared"]:
        return [f"No feature is shared by {languages} at any measured layer, on {pairs}."]
    site = format_sae(results, best)
    top_row = next(row for row in results["features"] if format_sae(results, row) == site)
    rank = f", the most of {len(results['layers'])} SAEs" * (len(results["layers"]) > 1)
    return [
        f"At layer {site}, {languages} share {best['shared']:,} of {best['eligible']:,} features "
        f"({best['share']:.1%}{rank}) on {pairs}, against {best['shuffled_share']:.1%} with the pairs "
        "shuffled.",
        f"Feature {_format_shared_feature(top_row)} is the most correlated (r = {top_row['r']:.2f}).",
    ]


def build_tables(results: Results) -> list[Table]:
    layers = results["layers"]
    rows = [
        [
            format_sae(results, row),
            format_value(row["share"], ".4f"),
            format_interval(row["interval"], ".4f"),
            format_value(row["shuffled_share"], ".4f"),
        ]
        + [f"{row['shared']:,}", f"{row['eligible']:,}", f"{row['share_of_width']:.4f}"]
        for row in layers
    ]
    header = ["layer", "share", "95% interval", "shuffled", "shared", "eligible", "of the width"]
    notes = [f"{results['pairs']:,} pairs; {results['dropped_rows']:,} rows were incomplete or repeated."]
    notes += sorted({f"n/a: {reason}." for row in layers for reason in row["null_reasons"].values()})
    kinds = sorted({kind for row in layers for kind in row["kinds"]})
    counts = [
        [format_sae(results, row), *(f"{row['kinds'].get(kind, 0):,}" for kind in kinds)] for row in layers
    ]
    return [
        Table(f"Features shared by {' and '.join(results['languages'])}", header, rows, notes),
        Table(
            "Eligible features by kind",
            ["layer", *(kind.replace("_", " ") for kind in kinds)],
            counts,
            detail=True,
        ),
        *(_build_top_features_table(results, format_sae(results, row)) for row in layers if row["shared"]),
    ]


def draw_figures(results: Results) -> list[Figure]:
    layers = [row for row in results["layers"] if row["eligible"]]

    def plot_by_layer(axes: Axes) -> None:
        layer_indices = [row["layer"] for row in layers]
        margins = [[abs(row["interval"][side] - row["share"]) for row in layers] for side in (0, 1)]
        axes.errorbar(
            layer_indices,
            [row["share"] for row in layers],
            margins,
            marker="o",
            capsize=3,
            label="translations",
        )
        axes.plot(
            layer_indices,
            [row["shuffled_share"] for row in layers],
            "o--",
            color=MUTED_COLOUR,
            label="shuffled pairs",
        )
        axes.set(xlabel="layer", ylabel="shared / eligible features", xticks=layer_indices)

    def plot_by_threshold(axes: Axes) -> None:
        for row in layers:
            axes.plot(
                row["curve"]["thresholds"], row["curve"]["shares"], label=f"layer {format_sae(results, row)}"
            )
        axes.set(xlabel="threshold on r", ylabel="shared / eligible features")

    def plot_top_features(axes: Axes) -> None:
        rows = results["features"][:MAX_TABLE_ROWS]
        indices = range(len(rows))
        axes.barh(indices, [row["r"] for row in rows], color=PRIMARY_COLOUR, label="translations")
        axes.plot(
            [row["shuffled_r"] for row in rows], indices, "o", color=MUTED_COLOUR, label="shuffled pairs"
        )
        labels = [truncate_text(_format_shared_feature(row), MAX_LABEL_LENGTH) for row in rows]
        axes.set_yticks(indices, labels, parse_math=False, size="small")
        axes.set(xlabel="correlation r", ylim=(len(rows) - 0.5, -0.5))

    if not layers:
        return []
    if len(results["layers"]) == 1 and results["features"]:
        caption = "The shared features that correlate most between a sentence and its translation."
        leading_figure = draw_figure(caption, plot_top_features, legend_above=True)
    else:
        caption = "The share of features that both languages use, by layer, with 95% intervals."
        leading_figure = draw_figure(caption, plot_by_layer)
    return [leading_figure, draw_figure("How the share depends on the threshold.", plot_by_threshold)]


def _format_shared_feature(row: Results) -> str:
    return format_feature({"feature": row["feature"], "tokens": row["top_pieces"]})


def _build_top_features_table(results: Results, layer: str) -> Table:
    rows = [
        [
            _format_shared_feature(row),
            f"{row['r']:.2f}",
            f"{row['top_piece_share']:.0%}",
            ", ".join(f"{name} {fraction:.0%}" for name, fraction in list(row["scripts"].items())[:3]),
            format_tokens(row["promotes"]),
        ]
        for row in results["features"]
        if format_sae(results, row) == layer
    ]
    header = ["feature", "r", "top piece", "scripts", "promotes"]
    return Table(f"Layer {layer}: the most shared features", header, rows[:MAX_TABLE_ROWS], detail=True)
