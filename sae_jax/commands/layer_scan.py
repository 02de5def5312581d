"""`sae-jax layer_scan`: at which layers do a concept's feature groups steer beyond their controls?"""

import sys
from typing import Any

from etils import epath

from sae_jax.commands.study import Study
from sae_jax.config.scan import LayerScanConfig
from sae_jax.control.judges import NO_JUDGE_MESSAGE, make_judges
from sae_jax.control.judges.function import JudgeFunction, resolve_function
from sae_jax.control.scan.inputs import load_scan_inputs
from sae_jax.control.scan.plan import make_scan_plan
from sae_jax.control.scan.store import ScanStore
from sae_jax.control.scan.study import LayerScan
from sae_jax.errors import UserError
from sae_jax.report.layer_scan import draw_figures
from sae_jax.report.page import render_page
from sae_jax.runtime import files


def run(config: LayerScanConfig, out: epath.PathLike, judge: JudgeFunction | None = None) -> dict[str, Any]:
    """`judge` overrides `config.judge`."""
    if not (judge or config.judge.is_configured):
        raise UserError(NO_JUDGE_MESSAGE)
    judge, inputs, study = resolve_function(config.judge, judge), load_scan_inputs(config), Study(config)
    tables = {"concept": config.concept, "prompts": config.prompts, "judge.labelled": config.judge.labelled}
    tables |= {"groups.vectors": config.groups.vectors, "scan.neutral": config.scan.neutral}
    with study.open_run("layer_scan", out, tables, judge) as current_run:
        if stored_results := current_run.read_results():
            return stored_results
        output_directory = current_run.output_directory
        store = ScanStore(output_directory)
        # A stored plan fixes the prompts, even if this release would sample others.
        if planned_prompts := store.load_planned_prompts():
            inputs = load_scan_inputs(config, planned_prompts)
        judges = make_judges(config.judge, inputs.concept, output_directory, judge, study.load_other_model)
        sae_fingerprints = study.saved.compute_fingerprints(current_run.format_version)
        plan = make_scan_plan(config, sae_fingerprints, study.model.decoder.depth, inputs.prompts)
        print(
            f"Detectable effect at 80% power: {plan.detectable_effect:.1f} control deviations.",
            file=sys.stderr,
        )
        scan = LayerScan(study.model, study.references, inputs, judges, config)
        current_run.start()
        results = scan.run(plan, store)
        for index, figure in enumerate(draw_figures(results), start=1):
            files.write_bytes(output_directory / f"figure_{index}.svg", figure.svg)
        current_run.finish(results, render_page("layer_scan", study.config, results))
        return results
