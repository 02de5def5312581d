"""A run's model card."""

import os

from tabulate import tabulate

from sae_jax.config.schema import TrainConfig
from sae_jax.report import evaluate
from sae_jax.report.page import TEMPLATES
from sae_jax.report.parts import Results


def render_card(config: TrainConfig, model: str | None, results: Results) -> str:
    metrics, is_local_path = evaluate.build_tables(results)[0], os.path.isabs(model or "")
    card = TEMPLATES.get_template("card.md").render(
        model=os.path.basename(model or "") if is_local_path else model or "stored activations",
        on_hub=model and not is_local_path,
        tokens=sum(results["train_tokens"].values()),
        passes=config.train.passes,
        table=tabulate(metrics.rows, metrics.header, "github", disable_numparse=True),
        first=results["saes"][0]["name"],
    )
    return f"{card}\n"
