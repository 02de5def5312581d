"""The figures of a causal test."""

from matplotlib.axes import Axes

from sae_jax.report import parts
from sae_jax.report.causal_method import get_design, get_unit
from sae_jax.report.parts import Figure, Results, draw_figure, format_feature


def format_test_name(test: Results) -> str:
    return test["kind"] if test["language"] == "prompts" else f"{test['kind']}, {test['language']}"


def draw_figures(results: Results) -> list[Figure]:
    tests, unit = results["tests"], get_unit(results)
    ablations = [test for test in tests if test["kind"] == "ablation"]
    ranked = [item for item in results.get("feature_results") or ablations if "control_means" in item]

    def plot_controls(axes: Axes) -> None:
        for row, item in enumerate(ranked):
            means = item["control_means"]
            offsets = [row + 0.36 * (index / len(means) - 0.5) for index in range(len(means))]
            axes.plot(means, offsets, ".", color=parts.MUTED_COLOUR, alpha=0.6, markersize=4)
            axes.plot(item["tested_mean"], row, "D", color=_get_colour(item), markersize=8)
            name = "" if "feature" not in item or get_design(results) == "vector" else format_feature(item)
            label = ", ".join(filter(None, [name, item["language"] * (len(ablations) > 1)]))
            axes.annotate(
                label, (0.01, row - 0.3), xycoords=("axes fraction", "data"), parse_math=False, size="small"
            )
        axes.axvline(0, color=parts.REFERENCE_COLOUR, zorder=0)
        axes.set(xlabel=f"change under ablation, in {unit}", yticks=[], ylim=(len(ranked) - 0.6, -0.6))

    def plot_forest(axes: Axes) -> None:
        for row, test in enumerate(tests):
            axes.plot(test["interval"], [row, row], color=_get_colour(test))
            axes.plot(test["effect"], row, "o", color=_get_colour(test))
        axes.axvline(0, color=parts.REFERENCE_COLOUR, zorder=0)
        axes.set_yticks(range(len(tests)), [*map(format_test_name, tests)], parse_math=False)
        axes.set(xlabel=f"tested less controls, in {unit}", ylim=(len(tests) - 0.5, -0.5))

    def plot_by_feature(axes: Axes) -> None:
        for test in ablations:
            label = format_test_name(test).replace("$", r"\$")
            axes.plot(
                test["by_feature"]["controls"], test["by_feature"]["tested"], "o", markersize=4, label=label
            )
        axes.axline((0, 0), slope=1, color=parts.REFERENCE_COLOUR, zorder=0)
        axes.locator_params(axis="x", nbins=5)
        axes.set(xlabel=f"its controls, in {unit}", ylabel=f"a tested feature, in {unit}")

    forest = draw_figure(
        "Each test's effect with its 95% interval. Orange is beyond controls.",
        plot_forest,
        1.2 + 0.35 * len(tests),
    )
    if ranked:
        caption = "Each diamond is what was tested, and the dots are its controls. Orange is beyond controls."
        return [draw_figure(caption, plot_controls, 1.1 + 0.65 * len(ranked)), forest]
    caption = "Ablation of each feature against its controls. On the line, it does what they do."
    return [forest, draw_figure(caption, plot_by_feature)]


def _get_colour(test: Results) -> str:
    return parts.HIGHLIGHT_COLOUR if test["verdict"] == "beyond_controls" else parts.PRIMARY_COLOUR
