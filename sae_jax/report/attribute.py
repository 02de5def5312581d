"""The features that make a prediction, from `attribute`."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection

from sae_jax.report import parts
from sae_jax.report.parts import (
    Figure,
    Results,
    Table,
    draw_figure,
    format_feature,
    format_interval,
    format_sae,
    format_value,
    quote_text,
)

SUMMARY_ROW_COUNT, MAX_MAP_COLUMN_COUNT, MAX_PROMPT_LENGTH = 10, 16, 60
CURVE_NAMES = {
    "features": "features",
    "neurons": "MLP neurons",
    "residual_coordinates": "residual coordinates",
}
GLOSSARY = {
    "ablation": "The change in the readout when this is really removed, in nats. One nat is a factor of "
    "2.7 in probability, and a negative change means that it supports the answer.",
    "estimate": "The same change, predicted from one backward pass. It can be off by half.",
    "error": "The part of the model's activation that the SAE does not reconstruct.",
    "unexplained": "The errors' fraction of the estimated effect of errors and features, in absolute "
    "value and summed over tokens.",
    "promotes": parts.PROMOTES_DEFINITION,
}


def build_summary(results: Results) -> list[str]:
    is_table, prompt = results["prompt_count"] > 1, results["prompt"]
    if not results["features"]:
        return ["No feature is active on a token that reaches this prediction."]
    best = min(results["features"], key=lambda row: row["ablation_effect"])
    if is_table:
        context = f"Over {results['prompt_count']:,} prompts"
        answer = "the model's top token" if results["is_top_token"] else "the answer"
        readout = answer + " against its foil" * bool(results["foil"])
    else:
        context = f"After {quote_text('…' * (len(prompt) > MAX_PROMPT_LENGTH) + prompt[-MAX_PROMPT_LENGTH:])}"
        readout = "the model's top token " * results["is_top_token"] + quote_text(results["answer"] or "")
        readout += f" against {quote_text(results['foil'])}" if results["foil"] else ""
    effect, unexplained = best["ablation_effect"], format_value(results["unexplained_fraction"], ".0%")
    return [
        f"{context}, ablating feature {format_feature(best)} of layer {format_sae(results, best)} "
        f"{'lowers' if effect < 0 else 'raises'} {readout} by {abs(effect):.2g} nats. "
        "No other feature that was tried supports it more.",
        f"The SAEs' errors carry {unexplained} of the estimated effect. "
        "There are no controls here: a causal test on other prompts gives the verdict.",
    ]


def build_tables(results: Results) -> list[Table]:
    features, is_table = results["features"], results["prompt_count"] > 1

    def format_details(row: Results) -> list[str]:
        if is_table:
            return [format_interval(row["interval"], "+.3f"), f"{row['firing_prompts']:,}"]
        return [str(row["position"])]

    header = [
        "feature",
        "layer",
        "ablation",
        *(["95% interval", "prompts"] if is_table else ["position"]),
        "estimate",
    ]
    rows = [
        [
            format_feature(row),
            format_sae(results, row),
            f"{row['ablation_effect']:+.3f}",
            *format_details(row),
            f"{row['attribution_score']:+.3f}",
        ]
        for row in features
    ]
    readout = "the answer's log-probability" + " less the foil's" * bool(results["foil"])
    note = (
        f"The readout is {readout}: {results['readout']:+.2f} nats{' on average' * is_table} "
        "without an edit. "
        f"The {results['ablated_count']} strongest by estimate or size were ablated, each "
        f"{'at all its tokens' if is_table else 'at one position'}. A feature is shown with its tokens there."
    )
    error_rows = [
        [
            format_sae(results, row),
            f"{row['ablation_effect']:+.3f}",
            f"{row['attribution_score']:+.3f}",
            f"{row['features_score']:+.3f}",
            format_value(row["unexplained_fraction"], ".0%"),
        ]
        for row in results["error_totals"]
    ]
    error_header = ["layer", "error's ablation", "error's estimate", "all features' estimate", "unexplained"]
    curves = results["baseline_curves"]
    curve_rows = [
        [str(count), *(f"{curves[kind][index]:.2f}" for kind in CURVE_NAMES)]
        for index, count in enumerate(curves["counts"])
    ]
    tables = [
        Table("Strongest features", header, rows[:SUMMARY_ROW_COUNT], [note]),
        Table("What the SAEs leave unexplained", error_header, error_rows),
        *_build_example_tables(results),
        Table("Readout lost, in nats", ["ablated together", *CURVE_NAMES.values()], curve_rows, detail=True),
    ]
    further = Table("Further features", header, rows[SUMMARY_ROW_COUNT:], detail=True)
    return tables + [further] * bool(further.rows)


def draw_figures(results: Results) -> list[Figure]:
    scores, curves = np.array(results["token_attributions"]), results["baseline_curves"]
    # A long prompt shows the tokens that matter most, in their order.
    columns = np.sort(np.argsort(-np.abs(scores).sum(0), kind="stable")[:MAX_MAP_COLUMN_COUNT])
    scores, limit = scores[:, columns], np.abs(scores).max() or 1

    def plot_map(axes: Axes) -> None:
        for (row, column), score in np.ndenumerate(scores):
            corners = [
                (column + x, row + y) for x, y in ((-0.48, -0.48), (0.48, -0.48), (0.48, 0.48), (-0.48, 0.48))
            ]
            colour = parts.HIGHLIGHT_COLOUR if score < 0 else parts.PRIMARY_COLOUR
            axes.add_collection(PolyCollection([corners], facecolors=colour, alpha=0.8 * abs(score) / limit))
            if abs(score) > 0.2 * limit:
                axes.text(column, row, f"{score:.2g}", ha="center", va="center", size="x-small")
        labels = [
            quote_text(results["tokens"][column]) + "…" * results["tokens_differ"][column]
            for column in columns
        ]
        axes.set_xticks(
            range(len(labels)), labels, rotation=45, ha="right", rotation_mode="anchor", parse_math=False
        )
        layers = [format_sae(results, row) for row in results["error_totals"]]
        axes.set_yticks(range(len(layers)), layers, parse_math=False)
        axes.set(xlim=(-0.5, len(labels) - 0.5), ylim=(-0.5, len(layers) - 0.5), ylabel="layer")

    def plot_curves(axes: Axes) -> None:
        colours = parts.HIGHLIGHT_COLOUR, parts.PRIMARY_COLOUR, parts.MUTED_COLOUR
        for (kind, name), colour in zip(CURVE_NAMES.items(), colours, strict=True):
            axes.plot(curves["counts"], curves[kind], "o-", color=colour, label=name, markersize=4)
        axes.set_xscale("log", base=2)
        axes.set_xticks(curves["counts"], [*map(str, curves["counts"])])
        axes.set(xlabel="top units, ablated together", ylabel="readout lost, in nats")

    is_table = results["prompt_count"] > 1
    alignment = (
        ' Prompts are aligned at their ends, and "…" follows the main one of several tokens.' * is_table
    )
    measured = f"Ranked on half of the prompts, and measured on the other {results['curve_prompt_count']:,}."
    return [
        draw_figure(
            "The estimated change, in nats, on removing all features at each token and layer. "
            f"Orange supports the answer, and blue opposes it.{alignment}",
            plot_map,
            1.7 + 0.28 * len(scores),
            width=5.5,
        ),
        draw_figure(
            "Features beside the model's own units at the same layers. "
            + (measured if is_table else "All are ranked and measured on this one prompt."),
            plot_curves,
        ),
    ]


def get_unused_settings(results: Results) -> list[str]:
    return ["seed", "data.column", "data.encoding"] * (results["prompt_count"] == 1)


def _build_example_tables(results: Results) -> list[Table]:
    described = {
        format_sae(results, row) + f":{row['feature']}": row
        for row in results["features"]
        if "examples" in row
    }
    source = "held-out text" if results.get("has_held_out_examples") else "the prompts"
    rows = [
        [
            format_feature(row),
            format_sae(results, row),
            [span for example in row["examples"] for span in [("• ", 0), *example, ("\r", 0)]][:-1]
            or f"It does not fire on the sample of {source}.",
            parts.format_tokens(row["promotes"]),
        ]
        for row in described.values()
    ]
    header = ["feature", "layer", f"strongest examples in {source}", "promotes"]
    return [Table("What each feature fires on", header, rows, detail=True)] * bool(rows)
