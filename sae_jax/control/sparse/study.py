"""The whole six-axes study: run each selector, score its fit, and collect the results."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sae_jax.config.control import ControlConfig
from sae_jax.config.loading import require_resolved, with_defaults
from sae_jax.control.selectors import select
from sae_jax.control.sparse import axes
from sae_jax.control.sparse.candidates import Fit
from sae_jax.control.sparse.experiment import Experiment
from sae_jax.control.sparse.intervention import Intervention
from sae_jax.control.sparse.scorecard import Entry, Scorer
from sae_jax.control.sparse.user_directions import UserDirections
from sae_jax.control.tasks.batch import Task
from sae_jax.models.hooks import ALL_INDICES
from sae_jax.models.language_model import LanguageModel
from sae_jax.runtime.progress import create_progress_bar
from sae_jax.sae.sae import Sae

USER_SELECTOR_NAME = "own"
TOP_TOKEN_COUNT = 3


def resolve_control_defaults(config: ControlConfig, saes: Sequence[Sae]) -> ControlConfig:
    defaults = {
        "model.name": saes[0].origin.model if saes else None,
        # A KL of 0.001 is below what bfloat16 resolves.
        "model.dtype": "float32",
        "candidates": ("features",) if saes else ("heads",),
        "selectors": () if config.own.vector or config.own.features else ("relinearised",),
    }
    return with_defaults(config, defaults)


def evaluate_control(
    model: LanguageModel,
    task: Task,
    config: ControlConfig,
    saes: Sequence[Sae] = (),
    user_directions: UserDirections | None = None,
) -> tuple[dict[str, Any], dict[str, Intervention]]:
    """Return the content of results.json, and each selector's intervention. `config` must be resolved."""
    kinds = require_resolved(config.candidates)
    components = [kind for kind in kinds if kind != "features"]
    experiment = Experiment(model, task, components, saes if "features" in kinds else (), user_directions)
    scorer, entries, interventions = Scorer(experiment, config.fit, config.axes, config.seed), {}, {}
    names = [*[USER_SELECTOR_NAME] * bool(user_directions), *dict.fromkeys(config.selectors or ())]
    with create_progress_bar("scoring", len(names), "selector") as bar:
        for name in names:
            fit = (
                experiment.get_user_fit()
                if name == USER_SELECTOR_NAME
                else select(name, experiment.problem(config.fit), config.seed)
            )
            entries[name] = scorer.score(fit) | _describe_fit(experiment, fit)
            interventions[name] = Intervention.from_fit(experiment, fit)
            bar.update()
    limits = {
        key: getattr(config.axes, key) for key in ("reachability", "reversal", "spearman", "off_target_kl")
    }
    results = {
        "task": config.task.name,
        "layers": model.source.architecture.layers,
        "doses": list(config.axes.doses),
        "limits": {**limits, "energy": config.fit.energy},
        **_summarise_experiment(experiment),
        "selectors": entries,
    }
    return results, interventions


def _summarise_experiment(experiment: Experiment) -> Entry:
    """Return the unpatched model's mean readouts and accuracy, the counts, and the first held-out pair."""
    fitting, held_out = experiment.fitting, experiment.held_out
    is_correct = {
        side: np.concatenate([fitting.is_correct[side], held_out.is_correct[side]])
        for side in fitting.is_correct
    }
    pair = next(pair for pair in experiment.task.pairs if pair.held_out)
    return {
        "source_mean": float(fitting.source.mean()),
        "target_mean": float(fitting.target.mean()),
        "accuracy": {side: axes.compute_mean(values) for side, values in is_correct.items()},
        "chance_accuracy": 1 / len(pair.options),
        "pairs": {
            "fit": len(fitting.gap),
            "held_out": len(held_out.gap),
            "dropped": experiment.task.dropped_count,
        },
        "candidates": experiment.choice_count,
        "example": {
            "source": pair.source,
            "target": pair.target,
            "answer": list(pair.options[0]),
            "foil": [word for words in pair.options[1:] for word in words],
            "source_readout": float(held_out.source[0, 0]),
            "target_readout": float(held_out.target[0, 0]),
        },
    }


def _describe_fit(experiment: Experiment, fit: Fit) -> Entry:
    """Return the patched sites, and the patched readout of the first held-out source prompt."""
    trial = experiment.held_out
    readout = float(trial.source[0, 0] + trial.compute_readout_changes([fit])[0, 0, 0])
    return {
        "sites": [_describe_site(experiment, candidate) for candidate in fit.support],
        "example_readout": readout if np.isfinite(readout) else None,
    }


def _describe_site(experiment: Experiment, candidate: int) -> Entry:
    candidates = experiment.means
    site = candidates.sites[candidate]
    entry: Entry = {
        "layer": site.layer,
        "component": site.component.name.lower(),
        "position": candidates.get_position_name(candidate),
    }
    if site.head != ALL_INDICES:
        entry["head"] = site.head
    if feature := candidates.get_feature(candidate):
        features, index = feature
        entry |= {} if features.sae_index is None else {"sae": features.sae_index}
        entry |= {"feature": index, "tokens": experiment.find_top_tokens(candidate, TOP_TOKEN_COUNT)}
    elif candidate >= experiment.choice_count:
        entry["vector"] = candidate - experiment.choice_count
    return entry
