"""Numerics and speed, from `check_device`."""

from matplotlib.axes import Axes

from sae_jax.report.parts import (
    HIGHLIGHT_COLOUR,
    MUTED_COLOUR,
    PRIMARY_COLOUR,
    Figure,
    Results,
    Table,
    draw_figure,
    format_value,
)

GLOSSARY = {
    "relative error": "The upper quartile of the rows' distances from the CPU's, over their mean norm. "
    "For two runs of the train step, the largest fraction of an array's values that differ.",
    "limit": "The largest error that passes.",
    "TFLOP/s": "Trillions of floating-point operations per second, counting matrix products only.",
    "share of bfloat16 peak": "That rate over the chip's published maximum.",
}


def build_summary(results: Results) -> list[str]:
    checks, step = results["checks"], results["speed"][-1]
    failures = [f"{check['name']} in {check['dtype']}" for check in checks if not check["passed"]]
    outcome = (
        f"failed {len(failures)} of {len(checks)} numerical checks: {'; '.join(failures)}"
        if failures
        else f"passed all {len(checks)} numerical checks"
    )
    return [
        f"The hardware ({results['devices']} x {results['device']}) {outcome}.",
        f"It runs {step['tokens_per_second']:,.0f} tokens per second through the {step['name']}.",
    ]


def draw_figures(results: Results) -> list[Figure]:
    checks = [check for check in results["checks"] if check["tolerance"] and check["error"] is not None]

    def plot_errors(axes: Axes) -> None:
        bars = axes.barh(
            [f"{check['name']}\n{check['dtype']}" for check in checks],
            [check["error"] / check["tolerance"] for check in checks],
            color=[PRIMARY_COLOUR if check["passed"] else HIGHLIGHT_COLOUR for check in checks],
        )
        axes.bar_label(bars, fmt="%.2g", padding=3, fontsize="small")
        axes.axvline(1, color=MUTED_COLOUR, linestyle="--")
        axes.invert_yaxis()
        axes.set(xlabel="relative error / limit", xlim=(0, None))

    return [draw_figure("Each check's error. A bar that crosses the dashed line fails.", plot_errors)]


def build_tables(results: Results) -> list[Table]:
    checks = [
        [
            check["name"],
            check["dtype"],
            format_value(check["error"], ".1e"),
            f"{check['tolerance']:.0e}" if check["tolerance"] else "same bits",
            "ok" if check["passed"] else "FAILED",
        ]
        for check in results["checks"]
    ]
    speeds = [
        [
            row["name"],
            f"{row['tokens_per_second']:,.0f}",
            f"{row['flops_per_device'] / 1e12:.3g}",
            format_value(row["share_of_peak"], ".1%"),
        ]
        for row in results["speed"]
    ]
    notes = sorted({f"n/a: {reason}." for row in results["speed"] for reason in row["null_reasons"].values()})
    devices = f"{results['devices']} x {results['device']}"
    return [
        Table(
            f"{devices} against one CPU in float32",
            ["quantity", "dtype", "relative error", "limit", "result"],
            checks,
        ),
        Table(
            "Speed", ["program", "tokens/s", "TFLOP/s per device", "share of bfloat16 peak"], speeds, notes
        ),
    ]
