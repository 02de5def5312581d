"""`sae-jax steer`: generate with a feature added at several doses, beside the unedited text."""

from typing import Any

from etils import epath

from sae_jax.commands.study import Study
from sae_jax.config.studies import SteerConfig
from sae_jax.data.prompts import read_prompts
from sae_jax.errors import UserError
from sae_jax.features.dose_sweep import generate_by_dose
from sae_jax.report.page import render_page


def run(config: SteerConfig, out: epath.PathLike) -> dict[str, Any]:
    prompts, study = list(read_prompts(config.prompts, config.data)), Study(config)
    if not prompts:
        raise UserError(f"{config.prompts} has no prompts")
    if not study.identifies_saes(config.feature):
        study.saved.check_single()
    # An attribution's best feature is the one that supports the answer most.
    selection = study.select_features(config.feature, max_count=1, ablation_sign=-1)
    if selection.command is None and len(selection.features) > 1:
        raise UserError(f"steer takes one feature, and `feature` has {len(selection.features)} indices")
    sae_index, feature = selection.features[0]
    with study.open_run("steer", out, {"prompts": config.prompts}) as current_run:
        texts, lens = study.load_held_out_texts(config.eval.tokens), study.build_lens([sae_index])
        results = generate_by_dose(lens, feature, prompts, lens.stream(texts), config)
        current_run.start()
        current_run.finish(results, render_page("steer", study.config, results))
        return results
