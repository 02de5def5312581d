"""Times the contenders' train steps in interleaved rounds, each contender in a separate process."""

import dataclasses
import json
import statistics
import subprocess
import sys
from collections.abc import Sequence
from typing import Any, Self

from measuring import ENVIRONMENT, HERE, peak_gigabytes
from steppers import CONTENDERS, Size, torch_prefers_bfloat16


class Worker:
    """A contender's process, which compiles, warms up, and then runs steps on request."""

    def __init__(self, name: str, size: Size, settings: dict[str, Any]) -> None:
        self.name, self.settings = name, settings
        command = [
            sys.executable,
            str(HERE / "steppers.py"),
            json.dumps([name, dataclasses.asdict(size), settings]),
        ]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=ENVIRONMENT
        )

    def wait_until_ready(self) -> Self:
        if not self._process.stdout.readline():
            raise RuntimeError(f"{self.name} with {self.settings} exited with status {self._process.wait()}")
        return self

    def seconds_per_step(self, firing_rates: str = "uniform") -> float:
        print(firing_rates, file=self._process.stdin, flush=True)
        return float(self._process.stdout.readline())

    def finish(self) -> float:
        self._process.stdin.close()
        return peak_gigabytes(self._process)


def start_fastest(name: str, size: Size) -> Worker:
    """Time each of the contender's settings once, with at most two processes alive."""
    timed_workers: list[tuple[float, Worker]] = []
    for settings in CONTENDERS[name][1]:
        if settings.get("weight_dtype") == "bfloat16" and not torch_prefers_bfloat16():
            continue
        worker = Worker(name, size, settings).wait_until_ready()
        timed_workers = sorted(
            [*timed_workers, (worker.seconds_per_step(), worker)], key=lambda pair: pair[0]
        )
        if len(timed_workers) > 1:
            timed_workers.pop()[1].finish()
    return timed_workers[0][1]


def time_steps(size: Size, names: Sequence[str], rounds: int) -> dict[str, dict[str, Any]]:
    workers = {name: start_fastest(name, size) for name in names}
    timings = [{name: worker.seconds_per_step() for name, worker in workers.items()} for _ in range(rounds)]
    return {
        name: {
            "seconds": statistics.median(timing[name] for timing in timings),
            "turns": [timing[name] for timing in timings],
            "GB": worker.finish(),
            "settings": worker.settings,
        }
        for name, worker in workers.items()
    }


def product_rate() -> float:
    """Operations per second, in a large float32 product."""
    size = Size(1024, 4096, 1, 1024)
    worker = Worker("encoder product", size, {"dtype": "float32"}).wait_until_ready()
    seconds = statistics.median(worker.seconds_per_step() for _ in range(15))
    worker.finish()
    return 2 * size.width * size.latent_count * size.batch / seconds
