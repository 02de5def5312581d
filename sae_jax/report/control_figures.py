"""The figures of `control`."""

import functools
from typing import TYPE_CHECKING

from sae_jax.report import parts
from sae_jax.report.parts import Figure, Results, draw_figure

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def draw_figures(results: Results) -> list[Figure]:
    selectors = results["selectors"]
    figures = [
        draw_figure(
            "The fraction of the mean gap that is closed on held-out pairs, with 95% intervals.",
            functools.partial(_plot_recovery, selectors),
            height=1 + 0.75 * len(selectors),
        ),
        draw_figure(
            "Dose response on held-out pairs, with 95% bands. The grey line is ideal.",
            functools.partial(_plot_dose_response, results),
        ),
    ]
    if next(iter(selectors.values()))["feedback"] is not None:
        caption = "Feedback on held-out pairs. Grey lines are the targets."
        figures.append(draw_figure(caption, functools.partial(_plot_feedback, selectors)))
    return figures


def _plot_recovery(selectors: Results, axes: Axes) -> None:
    labels: list[str] = []
    for name, entry in selectors.items():
        conditions, random = entry["conditions"], entry["random_supports"].get("fixed_pair", {})
        for label, estimate, colour in (
            ("patch", conditions["fixed_pair"]["recovery"], parts.PRIMARY_COLOUR),
            ("saved intervention", conditions["frozen"]["recovery"], parts.PRIMARY_COLOUR),
            ("random sites", random.get("recovery"), parts.MUTED_COLOUR),
        ):
            if estimate and None not in (estimate["value"], *estimate["interval"]):
                axes.plot(estimate["interval"], [len(labels)] * 2, color=colour)
                axes.plot(estimate["value"], len(labels), "o", color=colour)
                labels.append(f"{name}: {label}" if len(selectors) > 1 else label)
    for fraction in (0, 1):
        axes.axvline(fraction, color=parts.REFERENCE_COLOUR, zorder=0)
    axes.set_yticks(range(len(labels)), labels)
    axes.xaxis.set_major_formatter("{x:.0%}")
    axes.locator_params(axis="x", nbins=5)
    axes.set(xlabel="gap closed", ylim=(max(len(labels), 1) - 0.5, -0.5))


def _plot_dose_response(results: Results, axes: Axes) -> None:
    for name, entry in results["selectors"].items():
        points = zip(results["doses"], entry["conditions"]["fixed_pair"]["progress"], strict=True)
        curve = sorted(
            (dose, estimate["value"], *estimate["interval"])
            for dose, estimate in points
            if None not in estimate["interval"]
        )
        if curve:
            x, y, low, high = zip(*curve, strict=True)
            axes.plot(x, y, "o-", markersize=3, label=name)
            axes.fill_between(x, low, high, alpha=0.2)
    axes.axline((0, 0), slope=1, color=parts.REFERENCE_COLOUR, zorder=0)
    axes.set(xlabel="dose", ylabel="progress towards the target")


def _plot_feedback(selectors: Results, axes: Axes) -> None:
    for selector_index, (name, entry) in enumerate(selectors.items()):
        for loop_index, loop in enumerate(entry["conditions"]["fixed_pair"]["feedback"]):
            readouts, label = [step["readout"] for step in loop["trace"]], None if loop_index else name
            axes.plot(readouts, ".-", color=f"C{selector_index}", linewidth=1, label=label)
            axes.axhline(loop["target"], color=parts.REFERENCE_COLOUR, linewidth=0.6, zorder=0)
    axes.locator_params(axis="x", integer=True)
    axes.set(xlabel="update", ylabel="mean readout")
