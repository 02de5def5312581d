"""Running on several hosts. Each runs the same code, and the first one writes."""

import json
import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jaxtyping import PyTree

from sae_jax.errors import UserError, get_first_line


def join_cluster(detect: bool) -> None:
    """Initialise `jax.distributed` from the environment or, with `detect`, by JAX's cluster detection."""
    address, count, index = (
        os.getenv(f"JAX_{name}") for name in ("COORDINATOR_ADDRESS", "NUM_PROCESSES", "PROCESS_ID")
    )
    if jax.distributed.is_initialized() or not (detect or address):
        return
    # JAX's preemption service would intercept SIGTERM. Training handles it, and other phases exit.
    jax.config.update("jax_enable_preemption_service", False)
    if detect:
        jax.distributed.initialize()
    elif count and index and count.isdigit() and index.isdigit() and int(index) < int(count):
        jax.distributed.initialize(address, int(count), int(index), cluster_detection_method="deactivate")
    else:
        raise UserError("JAX_COORDINATOR_ADDRESS needs JAX_NUM_PROCESSES, and a JAX_PROCESS_ID below that")


def is_first_host() -> bool:
    return jax.process_index() == 0


def run_on_first_host[T](function: Callable[[], T]) -> T:
    """Call `function` on the first host, and broadcast its JSON-serialisable result or its error."""
    if jax.process_count() == 1:
        return function()
    outcome: dict[str, Any] = {}
    if is_first_host():
        try:
            outcome = {"result": function()}
        except (UserError, OSError) as error:
            outcome = {"error": get_first_line(error)}
    message = np.frombuffer(json.dumps(outcome).encode(), np.uint8)
    length = int(multihost_utils.broadcast_one_to_all(np.int32(len(message))))
    received = multihost_utils.broadcast_one_to_all(np.resize(message, length))
    outcome = json.loads(np.asarray(received, np.uint8).tobytes())
    if "error" in outcome:
        raise UserError(outcome["error"])
    return outcome["result"]


def all_reduce_max(*values: int) -> list[int]:
    """Return the maximum of each value over the hosts, so that all take the same branch."""
    if jax.process_count() == 1:
        return list(values)
    return multihost_utils.process_allgather(np.array(values, np.int32)).max(axis=0).tolist()


def fetch_arrays(tree: PyTree) -> PyTree:
    """Gather `tree` into NumPy arrays on every host. All hosts must call it."""

    def fetch_array(array: jax.Array) -> np.ndarray:
        is_local = array.is_fully_addressable or array.is_fully_replicated
        return np.asarray(array) if is_local else multihost_utils.process_allgather(array, tiled=True)

    return jax.tree.map(fetch_array, tree)
