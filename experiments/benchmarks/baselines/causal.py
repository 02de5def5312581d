"""A causal test with a hook, which repeats the edits that a run lists in rows.csv."""

import csv
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from baselines.hooks import Keys, ModelWithSae, read_json
from baselines.readouts import Edit, ReadoutEvaluator


def causal_test(keys: Keys, run_directory: Path) -> float:
    """Run a plan of one language, one SAE and no group. Return the largest difference in any effect."""
    return repeat_plan(ModelWithSae(keys), run_directory)


def repeat_plan(peer: ModelWithSae, run_directory: Path) -> float:
    plan = read_json(run_directory / "plan.json")
    with (run_directory / "rows.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    (prompts,) = plan["prompts"].values()
    evaluator, prompt_indices = (
        ReadoutEvaluator(peer, prompts, plan["readout"]["answers"]),
        {text: index for index, text in enumerate(prompts)},
    )
    ablation_rows, steering_rows = (
        [row for row in rows if bool(row["dose"]) == flag] for flag in (False, True)
    )

    def make_ablation(row: dict[str, str]) -> Edit:
        prompt, direction = prompt_indices[row["prompt"]], peer.decoder[int(row["feature"])]
        source = int(row["feature" if row["role"] == "matched" else "stands_for"])
        scale = peer.decoder[source].norm() / direction.norm()
        return Edit(prompt, -evaluator.get_activations(prompt, source), scale * direction)

    effects = [evaluator.measure_readouts([*map(make_ablation, ablation_rows)])]
    if steering_rows:
        effects.append(_measure_steering(evaluator, plan, steering_rows, prompt_indices))
    reported = torch.tensor([float(row["effect"]) for row in ablation_rows + steering_rows])
    return (torch.cat(effects) - reported).abs().max().item()


def _measure_steering(
    evaluator: ReadoutEvaluator, plan: Any, rows: list[dict[str, str]], prompt_indices: dict[str, int]
) -> Tensor:
    (neutral_texts,), variants = plan["neutral"].values(), {}
    neutral = ReadoutEvaluator(evaluator.peer, neutral_texts, plan["readout"]["answers"])
    for subject in plan["steering"]:
        ((_, tested),), marks = subject["features"], next(iter(subject["marks"].values()), None)
        for index, ((latent,), (amount,)) in enumerate(
            zip([[tested], *subject["controls"]], subject["amounts"], strict=True)
        ):
            tokens = marks and [token for token in marks[index] if token >= 0]
            variants[str(tested), str(latent)] = amount * evaluator.peer.decoder[latent], tokens
    row_keys = [(row["stands_for"], row["feature"]) for row in rows]
    vectors = {key: variants[key][0] for key in row_keys}
    doses = dict(zip(vectors, _calibrate_doses(neutral, [*vectors.values()], plan["settings"]), strict=True))
    edits = [
        Edit(prompt := prompt_indices[row["prompt"]], doses[key] * evaluator.masks[prompt], vectors[key])
        for row, key in zip(rows, row_keys, strict=True)
    ]
    if plan["readout"]["answers"]:
        return evaluator.measure_readouts(edits)
    counts, sums = evaluator.compare_predictions(edits, [variants[key][1] for key in row_keys]).T
    return sums / counts


def _calibrate_doses(neutral: ReadoutEvaluator, vectors: list[Tensor], settings: Any) -> Tensor:
    doses = torch.tensor([0, *sorted(settings["doses"])])
    low, high = torch.zeros(len(vectors), dtype=torch.long), torch.full((len(vectors),), len(doses))
    while len(undecided := (high - low > 1).nonzero()[:, 0]):
        middle = (low + high)[undecided] // 2
        edits = [
            Edit(prompt, dose * mask, vectors[index])
            for index, dose in zip(undecided.tolist(), doses[middle], strict=True)
            for prompt, mask in neutral.masks.items()
        ]
        counts, sums = neutral.compare_predictions(edits).view(len(undecided), -1, 2).sum(1).T
        is_within = sums / counts <= settings["kl_budget"]
        low[undecided[is_within]], high[undecided[~is_within]] = middle[is_within], middle[~is_within]
    return doses[low]
