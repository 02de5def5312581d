"""Attribution without gradients: every active feature is ablated with a hook, at each position in turn."""

from pathlib import Path

from baselines.hooks import Keys, ModelWithSae, read_json
from baselines.readouts import Edit, ReadoutEvaluator

type Effects = dict[tuple[int, int, int], float]
"""By layer, position and feature."""


def attribute(keys: Keys, run_directory: Path) -> float:
    results = read_json(run_directory / "results.json")
    layers = [row["layer"] for row in results["error_totals"]]
    peer = ModelWithSae({**keys, "layer": layers[0]})
    effects = ablate_every_feature(peer, keys, layers, results["prompt"], results["answer"], results["foil"])
    return max(compare_features(effects, results["features"]))


def ablate_every_feature(
    peer: ModelWithSae, keys: Keys, layers: list[int], prompt: str, answer: str, foil: str | None
) -> Effects:
    effects = {}
    for layer in layers:
        peer.select_sae({**keys, "layer": layer})
        evaluator = ReadoutEvaluator(peer, [prompt], {prompt: (answer, foil or "")})
        (values, indices), edits = evaluator.codes[0], {}
        for position, slot in values.nonzero().tolist():
            amounts, feature = values.new_zeros(len(values)), int(indices[position, slot])
            amounts[position] = -values[position, slot]
            edits[layer, position, feature] = Edit(0, amounts, peer.decoder[feature])
        effects |= dict(zip(edits, evaluator.measure_readouts([*edits.values()]).tolist(), strict=True))
    return effects


def compare_features(effects: Effects, features: list[dict]) -> tuple[float, float]:
    """Return the largest error in a listed effect, and how far an unlisted one exceeds the weakest listed."""
    listed = {(row["layer"], row["position"], row["feature"]): row["ablation_effect"] for row in features}
    strongest_unlisted = max((abs(effect) for key, effect in effects.items() if key not in listed), default=0)
    return (
        max(abs(effects.get(key, 0) - effect) for key, effect in listed.items()),
        max(strongest_unlisted - min(map(abs, listed.values())), 0),
    )
