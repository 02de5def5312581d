"""One call of a command's `run`, or of a baseline, in a process of its own. It writes where the time went."""

import importlib
import json
import pkgutil
import sys
import time
from pathlib import Path
from typing import Any


def time_command(command: str, keys: dict[str, Any], output_directory: str) -> dict[str, float]:
    started = time.perf_counter()
    # As in an install without the peers, where transformers has no PyTorch to import.
    sys.modules["torch"] = None
    importlib.import_module("transformers")
    del sys.modules["torch"]
    import jax

    from sae_jax.cli import COMMANDS
    from sae_jax.config.loading import build_config

    run, spans = importlib.import_module(f"sae_jax.commands.{command}").run, []
    jax.monitoring.register_event_time_span_listener(lambda name, *span, **_: spans.append(span))
    imported = time.perf_counter()
    run(build_config(COMMANDS[command].config, keys), output_directory)
    seconds, compiling, covered_until = time.perf_counter() - imported, 0.0, 0.0
    # The spans are of tracing, lowering and compiling, and they nest.
    for start, end in sorted(spans):
        compiling += max(end - max(start, covered_until), 0)
        covered_until = max(covered_until, end)
    return {"imports": imported - started, "call": seconds, "compiling": compiling}


def time_baseline(name: str, keys: dict[str, Any], output_directory: str) -> dict[str, float | None]:
    import torch

    function = pkgutil.resolve_name(f"baselines.{name}")
    if torch.cuda.is_available() and not name.startswith("training"):
        torch.set_default_device("cuda")
    started = time.perf_counter()
    difference = function(keys, Path(output_directory))
    return {"call": time.perf_counter() - started, "difference": difference}


if __name__ == "__main__":
    name, keys, output_directory, record = json.loads(sys.argv[1])
    Path(record).write_text(
        json.dumps((time_baseline if ":" in name else time_command)(name, keys, output_directory))
    )
