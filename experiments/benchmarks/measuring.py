"""Measures a child process from outside."""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent
# JAX would otherwise take most of a GPU's memory from the processes beside it.
ENVIRONMENT = {**os.environ, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
if not shutil.which("nvidia-smi"):
    # sparsify uses Triton whenever it is installed, and Triton needs a GPU.
    ENVIRONMENT["SPARSIFY_DISABLE_TRITON"] = "1"


def peak_gigabytes(process: subprocess.Popen) -> float:
    """Wait for `process`, and return its peak resident memory in GB."""
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def timed(arguments: Sequence[str | Path], cache: Path | None = None) -> dict[str, float]:
    """Run a command, and return its seconds and peak GB. `cache` is its compilation cache directory."""
    environment = {**ENVIRONMENT, **({"JAX_COMPILATION_CACHE_DIR": str(cache)} if cache else {})}
    started = time.perf_counter()
    peak = peak_gigabytes(subprocess.Popen(arguments, stdout=sys.stderr, env=environment))
    return {"seconds": time.perf_counter() - started, "GB": peak}


def run_command(
    command: str,
    keys: dict[str, Any],
    output_directory: Path,
    cache: Path | None = None,
    preset: str | None = None,
) -> dict[str, float]:
    overrides = [f"--config={preset}"] if preset else []
    overrides += [f"--config.{key}={value}" for key, value in keys.items()]
    return timed([sys.executable, "-m", "sae_jax", command, *overrides, f"--out={output_directory}"], cache)
