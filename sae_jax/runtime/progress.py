"""Progress bars, drawn on a terminal or logged periodically."""

import sys

from tqdm import tqdm

from sae_jax.runtime import hosts

LOG_INTERVAL_SECONDS = 30
"""Interval between log lines. Shorter tasks log nothing."""


def create_progress_bar(name: str, total: int, unit: str, initial_count: int = 0) -> tqdm:
    interval_options = (
        {}
        if sys.stderr.isatty()
        else {
            "mininterval": LOG_INTERVAL_SECONDS,
            "maxinterval": LOG_INTERVAL_SECONDS,
            "delay": LOG_INTERVAL_SECONDS,
        }
    )
    return tqdm(
        desc=name,
        total=total,
        initial=initial_count,
        unit=unit,
        smoothing=0,
        disable=not hosts.is_first_host(),
        **interval_options,
    )
