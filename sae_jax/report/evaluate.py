"""Held-out metrics, from `train` and `evaluate`."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from matplotlib.axes import Axes

from sae_jax.evaluation.metrics import has_failed
from sae_jax.report.parts import (
    MUTED_COLOUR,
    PRIMARY_COLOUR,
    REFERENCE_COLOUR,
    Figure,
    Results,
    Table,
    describe_overlap,
    draw_figure,
    format_count,
    format_interval,
    format_value,
)

type Entries = Sequence[dict[str, Any]]

METRIC_COLUMNS = {
    "fvu": ("FVU", ".4f"),
    "l0": ("L0", ".1f"),
    "dead_share": ("dead share", ".4f"),
    "delta_ce": ("ΔCE", ".4f"),
    "kl": ("KL", ".4f"),
    "loss_recovered": ("loss recovered", ".4f"),
    "tokens": ("tokens", ","),
}
GLOSSARY = {
    "layer": "The residual stream after that block, counted from 0, unless another output of it is named.",
    "width": "The number of latents. A latent, or feature, is one direction of the SAE's dictionary.",
    "FVU": "Fraction of variance unexplained: squared error over the variance of all held-out tokens. "
    "Predicting their mean scores 1.",
    "L0": "Active latents per token.",
    "dead share": "Latents that fired on none of these tokens. It falls as more tokens are evaluated.",
    "ΔCE, KL": "With the SAE's output in place of the layer: the rise in next-token loss, and the "
    "divergence from the model's own prediction, in nats.",
    "loss recovered": "1 if the splice costs nothing, and 0 if it costs as much as zeroing the layer.",
    "tokens": "Those that passed the mask, which drops BOS, padding, and norms above 10 times the median.",
    "held-out": "Measured on data that the SAE was not trained on.",
    "sparse probing": "A classifier of the labelled texts that reads only this many latents, beside one that "
    "reads as many of the model's own coordinates.",
    "recur": "A feature recurs if an SAE with another seed has a nearly parallel decoder row. "
    "`over pairs` is the range "
    "of that share over pairs of seeds.",
}


def build_summary(results: Results) -> list[str]:
    saes = [sae for sae in results["saes"] if sae["fvu"] is not None]
    if not saes:
        reason = results["saes"][0]["null_reasons"].get("fvu", "there are no held-out tokens")
        return [f"No reconstruction error was measured: {reason}."]
    if failed_saes := [sae for sae in saes if has_failed(sae)]:
        names = ", ".join(f"{_format_name(sae)} has {sae['fvu']:.3g}" for sae in failed_saes)
        return [
            f"{len(failed_saes)} of {format_count(len(saes), 'SAE')} failed, with a held-out FVU above 1, "
            f"which is worse than predicting the mean: {names}."
        ]

    def format_range(key: str, format_spec: str, convert: Callable[[float], float] = float) -> str:
        values = sorted(convert(sae[key]) for sae in saes if sae[key] is not None)
        return " to ".join(dict.fromkeys(format(value, format_spec) for value in values[:1] + values[-1:]))

    site = "" if saes[0]["layer"] is None else f" of {_format_name(saes[0])}"
    subject = f"The SAE{site} explains" if len(saes) == 1 else f"The {len(saes)} SAEs explain"
    summary = [
        f"{subject} {format_range('fvu', '.1%', lambda fvu: 1 - fvu)} of the held-out variance, with "
        f"{format_range('l0', '.0f')} active latents per token and {format_range('dead_share', '.1%')} of "
        "the latents dead."
    ]
    if delta_ce := format_range("delta_ce", "+.3f"):
        summary.append(
            f"Splicing {'it' if len(saes) == 1 else 'one'} into the model changes the next-token loss by "
            f"{delta_ce} nats."
        )
    return summary


def build_tables(results: Results) -> list[Table]:
    def format_cells(metrics: Results) -> list[str]:
        return [format_value(metrics[key], format_spec) for key, (_, format_spec) in METRIC_COLUMNS.items()]

    saes, names = results["saes"], [name for name, _ in METRIC_COLUMNS.values()]
    reasons = {reason for sae in saes for key, reason in sae["null_reasons"].items() if key in METRIC_COLUMNS}
    notes = [f"n/a: {reason}." for reason in sorted(reasons)]
    notes += [
        f"Layer {_format_label(sae)}: the mask dropped {sae['outlier_tokens']:,} tokens "
        f"whose norm is 0 or above {sae['max_norm']:.4g}."
        for sae in saes
        if sae.get("outlier_tokens")
    ]
    notes += [
        f"Layer {_format_label(sae)} FAILED: its held-out FVU is above 1, "
        "which is worse than predicting the mean."
        for sae in saes
        if has_failed(sae)
    ]
    rows = [[_format_label(sae), f"{sae['width']:,}", *format_cells(sae)] for sae in saes]
    overall = Table("Held-out metrics", ["layer", "width", *names], rows, notes + describe_overlap(results))
    rows = [
        [_format_label(sae), name, *format_cells(part)]
        for sae in saes
        for name, part in sae["corpora"].items()
    ]
    by_corpus = [Table("By corpus", ["layer", "corpus", *names], rows)] * (len(saes[0]["corpora"]) > 1)
    return [overall, *by_corpus, *_build_probing_tables(results), *_build_recurrence_tables(results)]


def draw_figures(results: Results) -> list[Figure]:
    saes, figures = results["saes"], []
    if len({sae["layer"] for sae in saes}) < len(saes) and all(sae["fvu"] is not None for sae in saes):
        figures.append(
            draw_figure(
                "Sparsity against fidelity. Lower left is better.", lambda axes: _plot_frontier(axes, saes)
            )
        )
    if saes[0]["delta_ce"] is not None:
        caption = (
            "Held-out cross-entropy of the model: unedited, with the SAE's output spliced in, and with zeros."
        )
        figures.append(draw_figure(caption, lambda axes: _plot_losses(axes, saes)))
    if saes[0]["tokens"]:
        caption = "How often latents fire on held-out tokens. Dead latents are not drawn."
        figures.append(draw_figure(caption, lambda axes: _plot_firing_rates(axes, saes)))
    if "training" in saes[0]:
        caption = "FVU on training batches. It shows convergence, and does not measure quality."
        figures.append(
            draw_figure(caption, lambda axes: _plot_training_curve(axes, saes, "batch_fvu", "training FVU"))
        )
        caption = (
            "Latents that training counted as dead. Resampling resets this, so it is not the dead share."
        )
        figures.append(
            draw_figure(
                caption, lambda axes: _plot_training_curve(axes, saes, "idle_share", "share of latents")
            )
        )
    return figures


def _format_name(sae: dict[str, Any]) -> str:
    return "SAE" if sae["layer"] is None else f"layer {_format_label(sae)}"


def _format_label(sae: dict[str, Any]) -> str:
    """Return the layer and the settings that distinguish `sae` from the others in its run."""
    label = re.sub(r"^layer_\d+|^.*", format_value(sae["layer"]), sae.get("name", ""), count=1)
    component = sae.get("component")
    lacks_component = component not in (None, "resid_post") and component not in label
    return (f"{label} {component}" if lacks_component else label).replace("_", " ")


def _build_probing_tables(results: Results) -> list[Table]:
    rows = [
        [
            _format_label(sae),
            str(probe["k"]),
            f"{probe['accuracy']:.3f}",
            format_interval(probe["interval"]),
            f"{probe['model_accuracy']:.3f}",
        ]
        for sae in results["saes"]
        for probe in sae.get("sparse_probing", ())
    ]
    header = ["layer", "latents", "held-out accuracy", "95% interval", "the model's own coordinates"]
    notes = [f"Chance is 0.5. {results.get('dropped_rows', 0):,} rows were incomplete or repeated."]
    return [Table("Sparse probing", header, rows, notes)] * bool(rows)


def _build_recurrence_tables(results: Results) -> list[Table]:
    rows = [
        [
            entry["name"],
            str(entry["seeds"]),
            f"{entry['share']:.3f}",
            format_interval([min(entry["by_pair"]), max(entry["by_pair"])]),
        ]
        for entry in results.get("recurrence", ())
    ]
    return [Table("Features that recur across seeds", ["SAEs", "seeds", "share", "over pairs"], rows)] * bool(
        rows
    )


def _plot_frontier(axes: Axes, saes: Entries) -> None:
    lines: dict[str, list[tuple[float, float]]] = {}
    for sae in saes:
        lines.setdefault(re.sub(r" (k|seed)\d+", "", _format_name(sae)), []).append((sae["l0"], sae["fvu"]))
    for name, points in lines.items():
        axes.plot(*zip(*sorted(points), strict=True), "o-", label=name)
    axes.set(xlabel="L0", ylabel="held-out FVU")


def _plot_firing_rates(axes: Axes, saes: Entries) -> None:
    for sae in saes:
        axes.stairs(
            sae["firing_rates"]["latents"],
            sae["firing_rates"]["log10_edges"],
            label=_format_name(sae),
            linewidth=1.5,
        )
    axes.set(xlabel="log10 of the share of tokens", ylabel="latents")


def _plot_losses(axes: Axes, saes: Entries) -> None:
    kinds = {
        "ce_clean": ("unedited", MUTED_COLOUR),
        "ce_spliced": ("SAE", PRIMARY_COLOUR),
        "ce_zero_ablated": ("zeros", REFERENCE_COLOUR),
    }
    for offset, (key, (label, colour)) in enumerate(kinds.items(), start=-1):
        positions = [index + 0.27 * offset for index in range(len(saes))]
        bars = axes.bar(positions, [sae[key] or 0 for sae in saes], 0.25, label=label, color=colour)
        if len(saes) <= 4:
            axes.bar_label(bars, fmt="%.2f", fontsize="small" if len(saes) < 3 else "x-small")
    axes.set_xticks(range(len(saes)), [_format_label(sae).replace(" ", "\n") for sae in saes], size="small")
    axes.set(xlabel="layer", ylabel="nats per token", xlim=(-1, len(saes) - 0.4))
    axes.margins(y=0.1)


def _plot_training_curve(axes: Axes, saes: Entries, key: str, label: str) -> None:
    for sae in saes:
        axes.plot(sae["training"]["step"], sae["training"][key], label=_format_name(sae))
    axes.set(xlabel="step", ylabel=label, ylim=(0, min(axes.get_ylim()[1], 1)))
