"""`sae-jax check_device`: compare this hardware's results with a CPU's, and measure its speed."""

from typing import Any

from etils import epath

from sae_jax.config.loading import with_defaults
from sae_jax.config.schema import ShardedConfig
from sae_jax.planning.device_check import check_device
from sae_jax.report.page import render_page
from sae_jax.runtime.hardware import get_fastest_dtype
from sae_jax.runtime.runs import open_run


def run(config: ShardedConfig, out: epath.PathLike) -> dict[str, Any]:
    with open_run(out, "check_device") as current_run:
        resolved_config = with_defaults(
            current_run.reconcile_config(config), {"model.dtype": get_fastest_dtype()}
        )
        results = check_device(resolved_config)
        current_run.write_config(config, resolved_config)
        current_run.finish(results, render_page("check_device", resolved_config, results))
        return results
