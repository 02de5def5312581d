"""Times the train step on a GPU beside sparsify's and SAELens's, with uniform and with Zipfian firing rates.

python experiments/benchmarks/gpu_step.py

It needs no network. At each size, all contenders start together, and then take turns on the GPU.
"""

import statistics
from typing import Any

from absl import app, flags
from steppers import CONTENDERS, Size
from steps import Worker
from tabulate import tabulate

SIZES = flags.DEFINE_multi_string(
    "size", ["2048,32768,64,4096", "768,24576,32,4096"], "A step's width, latents, k and batch."
)
ROUNDS = flags.DEFINE_integer("rounds", 3, "Timed turns of each contender. The median is reported.")

FIRING_RATES = ("uniform", "zipf")
OUR_SETTINGS = [
    *(
        {"kernels": "fused_gpu", "type_name": name}
        for name in ("topk", "batch_topk", "jumprelu", "matryoshka")
    ),
    {"kernels": "gathers", "type_name": "topk"},
]
# Microbatches and sparse activations save memory, and only add work on a GPU.
PEER_SETTINGS = [
    (name, settings)
    for name in ("sparsify", "SAELens")
    for settings in CONTENDERS[name][1]
    if settings.get("micro_acc_steps", 1) == 1 and not settings.get("use_sparse_activations")
]


def time_contenders(size: Size) -> list[dict[str, Any]]:
    contenders = [*(("sae-jax", settings) for settings in OUR_SETTINGS), *PEER_SETTINGS]
    workers = [Worker(name, size, settings) for name, settings in contenders]
    for worker in workers:
        worker.wait_until_ready()
    cases = [(worker, rates) for worker in workers for rates in FIRING_RATES]
    rounds = [[worker.seconds_per_step(rates) for worker, rates in cases] for _ in range(ROUNDS.value)]
    milliseconds = dict(
        zip(cases, (1e3 * statistics.median(times) for times in zip(*rounds, strict=True)), strict=True)
    )
    for worker in workers:
        worker.finish()
    return [
        {
            "trainer": worker.name,
            "settings": ", ".join(value for value in worker.settings.values() if isinstance(value, str)),
            **{f"{rates} ms": milliseconds[worker, rates] for rates in FIRING_RATES},
            **{
                f"{rates} / first row": milliseconds[worker, rates] / milliseconds[workers[0], rates]
                for rates in FIRING_RATES
            },
        }
        for worker in workers
    ]


def main(_: list[str]) -> None:
    for size in (Size(*map(int, text.split(","))) for text in SIZES.value):
        print(f"{size}\n\n{tabulate(time_contenders(size), 'keys', 'github', floatfmt='.2f')}\n", flush=True)


if __name__ == "__main__":
    app.run(main)
