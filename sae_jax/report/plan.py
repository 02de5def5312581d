"""What a run needs, from `plan`."""

import numpy as np
from matplotlib.axes import Axes

from sae_jax.report.parts import MUTED_COLOUR, Figure, Results, Table, draw_figure, format_count

MAX_LIMIT_RATIO = 5
"""The usable memory is drawn only within this multiple of the need, so that the bars stay legible."""
GLOSSARY = {
    "mesh": "The grid of devices. `data` splits each batch, and `model` splits each SAE's latents.",
    "traffic": "Bytes that a device sends to the others.",
    "roofline": "A lower bound from the chip's peak arithmetic, memory and link rates.",
    "phase": "Phases run one after another, so the largest determines the memory.",
    "working memory": "The temporary buffers of the phase's largest compiled program.",
}


def build_summary(results: Results) -> list[str]:
    seconds, steps = results["estimated_training_seconds"], format_count(results["steps"], "step")
    return [
        f"The run {'fits' if results['fits'] else 'does not fit'} on {results['target']}: it needs "
        f"{_format_gigabytes(results['bytes_per_device'])} of the "
        f"{_format_gigabytes(results['bytes_available'])} usable on each device.",
        f"Training takes {steps}{'' if seconds is None else f', and at least {seconds:,.1f} seconds'}.",
    ]


def draw_figures(results: Results) -> list[Figure]:
    memory = results["memory"]

    def plot_memory(axes: Axes) -> None:
        offsets = np.zeros(len(memory))
        for part in dict.fromkeys(part for sizes in memory.values() for part in sizes):
            gigabytes = [sizes.get(part, 0) / 1e9 for sizes in memory.values()]
            axes.barh(list(memory), gigabytes, left=offsets, label=part)
            offsets += gigabytes
        if results["bytes_available"] < MAX_LIMIT_RATIO * results["bytes_per_device"]:
            axes.axvline(results["bytes_available"] / 1e9, color=MUTED_COLOUR, linestyle="--", label="usable")
        axes.invert_yaxis()
        axes.set(xlabel="GB per device")

    caption = "Memory per device in each phase."
    return [draw_figure(caption, plot_memory, legend_above=True)]


def _format_gigabytes(byte_count: int) -> str:
    return f"{byte_count / 1e9:,.2f} GB"


def build_tables(results: Results) -> list[Table]:
    mesh, seconds = results["mesh"], results["estimated_training_seconds"]
    rows = [
        ["fits", "yes" if results["fits"] else "NO"],
        [
            "memory per device",
            f"{_format_gigabytes(results['bytes_per_device'])} of "
            f"{_format_gigabytes(results['bytes_available'])} usable",
        ],
        ["mesh", f"--config.mesh.data={mesh['data']} --config.mesh.model={mesh['model']}"],
        ["language model", "split over all devices" if results["model_sharded"] else "whole on each device"],
        ["traffic per device and step", f"{results['traffic_bytes_per_step'] / 1e6:,.1f} MB"],
        ["steps", f"{results['steps']:,}"],
        ["training time (estimate)", "n/a" if seconds is None else f"at least {seconds:,.1f} s"],
    ]
    notes = ["Memory and traffic are read from programs compiled for virtual CPUs. The time is a roofline."]
    if not results["fits"]:
        notes.append(
            "To fit: more devices, more train.microbatches, a smaller train.shuffle, or fewer sae.layers."
        )
    parts = [
        [phase, part, _format_gigabytes(size)]
        for phase, sizes in results["memory"].items()
        for part, size in sizes.items()
    ]
    return [
        Table(f"Plan for {results['target']}, {results['devices']} device(s)", ["", ""], rows, notes),
        Table("Memory per device", ["phase", "part", "size"], parts),
    ]
