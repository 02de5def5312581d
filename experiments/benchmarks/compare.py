"""Times the train step and every command beside its peer or baseline, in turns, and prints one table.

python experiments/benchmarks/compare.py --text=wiki_en.jsonl.gz --pairs=en_ja.tsv --concept=sst2.tsv

Without --text only the step is timed, which needs no network. Run it on a quiet machine.
"""

import json
import math
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

from absl import app, flags
from measuring import HERE, run_command, timed
from steppers import CONTENDERS, Size
from steps import product_rate, time_steps
from tabulate import tabulate

SIZES = flags.DEFINE_multi_string(
    "size",
    ["768,24576,32,4096", "2048,32768,64,4096", "1152,18432,40,2048"],
    "A step's width, latents, k and batch. An empty one times no step.",
)
ROUNDS = flags.DEFINE_integer("rounds", 3, "Timed turns of each contender's step. The median is reported.")
PEERS = flags.DEFINE_list("peers", ["sparsify", "SAELens"], "Those whose step is timed.")
TEXT = flags.DEFINE_string("text", None, "A JSONL corpus of 300 documents or more.")
PAIRS = flags.DEFINE_string("pairs", None, "Translations, with English first.")
CONCEPT = flags.DEFINE_string("concept", None, "500 labelled texts or more.")
MODEL = flags.DEFINE_string("model", "HuggingFaceTB/SmolLM2-135M-Instruct", "For the commands.")
COMMANDS = flags.DEFINE_list("commands", None, "Default: all, or without --pairs and --concept, train.")
SCALES = flags.DEFINE_list("scales", ["1", "10"], "Of each command's input.")
DASHBOARD = flags.DEFINE_string("dashboard_python", None, "One that has sae-dashboard, for browse's peer.")
OUT = flags.DEFINE_string("out", None, "Keeps the inputs and each row, so that a stopped run can go on.")

Row = dict[str, Any]


def time_command(command: str, case: Any, directory: Path, rate: float) -> Row:
    """The script and the Python call, each with an empty compilation cache and then with its own."""
    from cases import Products

    keys = {**case.keys, "model.dtype": "float32"}

    def time_call(name: str, out: Path, cache: Path | None = None, python: str = sys.executable) -> Row:
        job = json.dumps([name, keys, str(out), str(record := directory / "record.json")])
        return timed([python, HERE / "timed_call.py", job], cache) | json.loads(record.read_text())

    cold = run_command(command, keys, directory / "cold", directory / "script cache")
    programs = set((directory / "script cache").iterdir())
    peers = {
        name: time_call(
            name, directory / "cold", python=DASHBOARD.value if command == "browse" else sys.executable
        )
        for name in case.baselines
        if command != "browse" or DASHBOARD.value
    }
    warm = run_command(command, keys, directory / "warm", directory / "script cache")
    misses = len(set((directory / "script cache").iterdir()) - programs)
    cold_call, warm_call = (
        time_call(command, directory / f"call {n}", directory / "call cache") for n in (1, 2)
    )
    sae_jax_timings = {
        "cold": cold,
        "warm": warm,
        "cold call": cold_call,
        "warm call": warm_call,
        "misses": misses,
    }
    products = getattr(Products(keys, directory / "cold"), command)() / rate
    return {"work": f"`{command}`, {case.size}", **sae_jax_timings, "products": products, "peers": peers}


def format_command_line(row: Row) -> Row:
    def format_pair(first: float, second: float, format_spec: str = ".1f") -> str:
        return f"{first:{format_spec}} / {second:{format_spec}}"

    cold, warm = row["cold call"], row["warm call"]
    line = {"work": row["work"], "script": format_pair(row["cold"]["seconds"], row["warm"]["seconds"])}
    line |= {"call": format_pair(cold["call"], warm["call"]), "imports": f"{warm['imports']:.1f}"}
    line |= {"compiling": format_pair(cold["compiling"], warm["compiling"])}
    line |= {"steady": f"{warm['call'] - warm['compiling']:.1f}", "products": f"{row['products']:.1f}"}
    if not row["peers"]:
        return {**line, "GB": f"{row['cold']['GB']:.2f}"}
    name, peer = min(row["peers"].items(), key=lambda item: item[1]["seconds"])
    label = {
        "training:sparsify": "sparsify",
        "training:saelens": "SAELens",
        "dashboard:browse": "SAEDashboard",
    }
    return line | {
        "peer": f"{label.get(name, 'hooks')} {format_pair(peer['seconds'], peer['call'])}",
        "x script": format_pair(
            *(peer["seconds"] / row[cache_state]["seconds"] for cache_state in ("cold", "warm"))
        ),
        "x call": format_pair(*(peer["call"] / timing["call"] for timing in (cold, warm))),
        "GB": format_pair(row["cold"]["GB"], peer["GB"], ".2f"),
    }


def format_step_line(row: Row) -> Row:
    timings, sae_jax_timings = row["timings"], row["timings"]["sae-jax"]
    peers = {peer: timings[peer] for peer in timings.keys() & {"sparsify", "SAELens"}}
    peers = dict(sorted(peers.items(), key=lambda peer: peer[1]["seconds"]))
    return {
        "work": row["work"],
        "steady": f"{sae_jax_timings['seconds']:.3g}",
        "products": f"{timings['encoder product']['seconds']:.3g}",
        "peer": "; ".join(f"{name} {peer['seconds']:.3g}" for name, peer in peers.items()),
        "x call": "; ".join(f"{peer['seconds'] / sae_jax_timings['seconds']:.2f}" for peer in peers.values()),
        "GB": f"{sae_jax_timings['GB']:.2f} / " + "; ".join(f"{peer['GB']:.2f}" for peer in peers.values()),
    }


def print_table(rows: list[Row]) -> None:
    lines = [format_step_line(row) if "timings" in row else format_command_line(row) for row in rows]
    columns = [
        "work",
        "script",
        "call",
        "imports",
        "compiling",
        "steady",
        "products",
        "peer",
        "x script",
        "x call",
        "GB",
    ]
    print(
        tabulate(
            [[line.get(name, "") for name in columns] for line in lines],
            columns,
            "github",
            disable_numparse=True,
        )
    )
    for row in rows:
        if "misses" in row:
            differences = [
                peer["difference"] for peer in row["peers"].values() if peer["difference"] is not None
            ]
            print(
                f"{row['work']}: {row['misses']} programs compiled again; difference "
                f"{max(differences, default=math.nan):.2g}"
            )


def run_benchmarks(directory: Path) -> list[Row]:
    def load_or_measure(name: str, measure_row: Any, *arguments: Any) -> Row:
        if not (path := directory / f"{name}.json").exists():
            shutil.rmtree(directory / "scratch", ignore_errors=True)
            path.write_text(json.dumps(measure_row(*arguments)))
        return json.loads(path.read_text())

    def measure_step_row(size: Size) -> Row:
        names = [name for name in CONTENDERS if name not in ("sparsify", "SAELens") or name in PEERS.value]
        return {"work": f"step, {size}", "timings": time_steps(size, names, ROUNDS.value)}

    rows = [
        load_or_measure(f"step {size}", measure_step_row, Size(*map(int, size.split(","))))
        for size in SIZES.value
        if size
    ]
    if TEXT.value:
        import cases

        case_factory, rate = (
            cases.Cases(directory, MODEL.value, TEXT.value, PAIRS.value, CONCEPT.value),
            product_rate(),
        )
        print(f"A large float32 product runs at {rate / 1e9:.0f} GFLOP/s.")
        for command in COMMANDS.value or (cases.COMMANDS if PAIRS.value and CONCEPT.value else ["train"]):
            for scale in SCALES.value:
                case = getattr(case_factory, command)(int(scale))
                rows.append(
                    load_or_measure(
                        f"{command} {scale}", time_command, command, case, directory / "scratch", rate
                    )
                )
    return rows


def main(_: list[str]) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        (directory := Path(OUT.value or scratch).absolute()).mkdir(parents=True, exist_ok=True)
        print_table(run_benchmarks(directory))


if __name__ == "__main__":
    app.run(main)
