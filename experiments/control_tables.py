"""The tables of docs/control.md, for gpt2: the selectors over seeds, and the trade-off with off-target KL.

python experiments/control_tables.py --table=ioi
"""

import collections
import dataclasses

import numpy as np
from absl import app, flags
from tabulate import tabulate

import sae_jax
from sae_jax.config.control import FitConfig, TaskConfig
from sae_jax.control.selectors import select
from sae_jax.control.sparse import axes
from sae_jax.control.sparse.candidates import Fit
from sae_jax.control.sparse.experiment import Experiment
from sae_jax.control.sparse.trial import Trial
from sae_jax.control.tasks import load_task
from sae_jax.models.language_model import LanguageModel

TABLE = flags.DEFINE_enum("table", None, ["ioi", "sentiment", "trade"], "The table to print.", required=True)
SEEDS = flags.DEFINE_integer("seeds", 10, "The number of seeds. Each samples new pairs.")
SELECTORS = flags.DEFINE_list(
    "selectors",
    "driver_omp,coverage_driver,top_k,random,relinearised",
    "The selectors of the ioi and sentiment tables.",
)
SUBJECT_FIRST = flags.DEFINE_bool(
    "subject_first", True, "For ioi: name the subject first, as the paper does."
)
PAIRS = flags.DEFINE_string("pairs", "tests/ioi/pairs.jsonl", "The pairs of the trade table.")
WEIGHTS = flags.DEFINE_list("weights", "0,10,100,1000,10000", "The values of μ.")


def compute_reachability(trial: Trial, fit: Fit) -> float:
    return axes.measure_reachability(trial.gap, trial.compute_readout_changes([fit])[0])["value"]


def print_seed_table(model: LanguageModel, name: str) -> None:
    values_by_metric: dict[str, dict[str, list[float]]] = collections.defaultdict(
        lambda: collections.defaultdict(list)
    )
    config = TaskConfig(name=name, subject_first=SUBJECT_FIRST.value)  # type: ignore[arg-type]
    for seed in range(SEEDS.value):
        experiment = Experiment(model, load_task(config, model.source, seed))
        for selector in SELECTORS.value:
            fit, trial = select(selector, experiment.problem(), seed), experiment.fitting
            row = {
                "fit": compute_reachability(trial, fit),
                "fixed pair": compute_reachability(experiment.held_out, fit),
            }
            if name == "ioi":
                row["reversal, fit"] = axes.measure_reversal(
                    trial.source, trial.target, trial.compute_reversed_readouts([fit])[0]
                )["value"]
            else:
                row |= {
                    "frozen": compute_reachability(experiment.frozen, fit),
                    "KL": experiment.off_target.compute_kl([fit]).mean(),
                }
            print(seed, selector, {key: round(float(value), 4) for key, value in row.items()}, flush=True)
            for key, value in row.items():
                values_by_metric[key][selector].append(value)
    rows = [
        [
            key,
            *(
                f"{np.mean(values):.3g} ± {np.std(values, ddof=1):.2g}"
                for values in values_by_selector.values()
            ),
        ]
        for key, values_by_selector in values_by_metric.items()
    ]
    print(tabulate(rows, ["", *SELECTORS.value], "github"))


def print_tradeoff_table(model: LanguageModel) -> None:
    experiment = Experiment(model, load_task(TaskConfig(name="ioi", pairs=PAIRS.value), model.source))
    fit_configs = {"relinearised": FitConfig(), "driver_omp": FitConfig(constrained=True)}
    for selector, settings in fit_configs.items():
        for weight in map(float, WEIGHTS.value):
            problem = experiment.problem(dataclasses.replace(settings, off_target_weight=weight))
            fit = select(selector, problem)
            reachability, kl = (
                compute_reachability(experiment.held_out, fit),
                experiment.off_target.compute_kl([fit]).mean(),
            )
            early_count = sum(
                experiment.means.get_position_name(site_index) != "END" for site_index in fit.support
            )
            metrics = (
                f"reachability {reachability:.3f}, KL {kl:.2g}, energy {problem.compute_energy(fit):.3g}"
            )
            print(
                f"{selector}, μ = {weight:g}: {metrics}, "
                f"{early_count} of {len(fit.support)} sites before END",
                flush=True,
            )


def main(_: list[str]) -> None:
    model = sae_jax.load_model("openai-community/gpt2", "float32")
    return print_tradeoff_table(model) if TABLE.value == "trade" else print_seed_table(model, TABLE.value)


if __name__ == "__main__":
    app.run(main)
