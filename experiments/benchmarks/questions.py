"""Times `attribute` and `causal_test` beside PyTorch hooks, warm, in turns and in one process.

python experiments/benchmarks/questions.py --saes=runs/gpt2 --layers=4,8
    --prompt="The war lasted from 1914 to" --answer=1918 --foil=1910
python experiments/benchmarks/questions.py --saes=runs/a --layers=3 --features=2711 --prompts=years.jsonl

Both sides have their model loaded, and compute in `dtype`. Run it on a quiet machine.
"""

import contextlib
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from absl import app, flags
from baselines import attribution, causal
from baselines.hooks import ModelWithSae

import sae_jax as sj
from sae_jax.commands import causal_test
from sae_jax.config.loading import build_config
from sae_jax.config.studies import CausalTestConfig

SAES = flags.DEFINE_string("saes", None, "A run.", required=True)
LAYERS = flags.DEFINE_list("layers", None, "Of the SAEs to use. causal_test takes one.", required=True)
PROMPT = flags.DEFINE_string("prompt", None, "For attribute.")
ANSWER = flags.DEFINE_string("answer", None, "One token.")
FOIL = flags.DEFINE_string("foil", None, "One token.")
PROMPTS = flags.DEFINE_string("prompts", None, "For causal_test.")
FEATURES = flags.DEFINE_list("features", [], "For causal_test.")
STEERING_PROMPTS = flags.DEFINE_integer("steering_prompts", 16, "0 times ablation alone.")
DTYPE = flags.DEFINE_enum("dtype", "float32", ["float32", "bfloat16"], "Of both models' products.")
ROUNDS = flags.DEFINE_integer("rounds", 3, "Timed calls of ours, after one that compiles.")


def time_call(call: Callable[[], Any]) -> tuple[float, Any]:
    start, result = time.perf_counter(), call()
    return time.perf_counter() - start, result


def compare(name: str, call: Callable[[], Any], call_peer: Callable[[Any], Any]) -> None:
    """`call_peer` takes our result, and returns how far its own differs."""
    first_seconds, result = time_call(call)
    seconds = statistics.median(time_call(call)[0] for _ in range(ROUNDS.value))
    is_autocast = DTYPE.value == "bfloat16"
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16) if is_autocast else contextlib.nullcontext():
        peer_seconds, difference = time_call(lambda: call_peer(result))
    print(
        f"{name}, {DTYPE.value}: first call {first_seconds:.1f} s, warm {seconds:.2f} s, PyTorch "
        f"{peer_seconds:.1f} s, ratio {peer_seconds / seconds:.1f}, difference {difference}"
    )


def main(_: list[str]) -> None:
    layers = [*map(int, LAYERS.value)]
    keys = {"saes": SAES.value, "layer": layers[0]}
    saes, peer = [sj.load_sae(SAES.value, layer=layer) for layer in layers], ModelWithSae(keys)
    lens = sj.Lens(sj.load_model(saes[0].origin.model, DTYPE.value), saes)

    def ablate_every_feature(result: sj.Attribution) -> tuple[float, float]:
        question = (result.results[key] for key in ("prompt", "answer", "foil"))
        effects = attribution.ablate_every_feature(peer, keys, layers, *question)
        return attribution.compare_features(effects, result.results["features"])

    if PROMPT.value:
        compare(
            "attribute",
            lambda: lens.attribute_prediction(PROMPT.value, ANSWER.value, FOIL.value),
            ablate_every_feature,
        )
    if PROMPTS.value:
        features, overrides = [*map(int, FEATURES.value)], {"test.steering_prompts": STEERING_PROMPTS.value}
        keys |= {"prompts": PROMPTS.value, "features": features, "model.dtype": DTYPE.value, **overrides}
        with tempfile.TemporaryDirectory() as directory:
            # The baseline repeats the edits that the command's files list.
            causal_test.run(build_config(CausalTestConfig, keys), directory)
            compare(
                "causal_test",
                lambda: lens.run_causal_test(features, PROMPTS.value, overrides),
                lambda _: causal.repeat_plan(peer, Path(directory)),
            )


if __name__ == "__main__":
    app.run(main)
