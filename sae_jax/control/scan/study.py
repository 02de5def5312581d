"""The whole layer scan: calibrate the judge, scan each SAE, decide the verdicts, and run the defence."""

from collections.abc import Sequence

import numpy as np

from sae_jax.config.scan import LayerScanConfig
from sae_jax.control.judges.calibration import calibrate_judge
from sae_jax.control.judges.verdicts import CachedJudge
from sae_jax.control.responses import Writer
from sae_jax.control.scan.defence import evaluate_defence
from sae_jax.control.scan.findings import compute_effects, select_best_test, summarise_scan
from sae_jax.control.scan.inputs import ScanInputs
from sae_jax.control.scan.layer import (
    DIFFERENCE_OF_MEANS,
    Scanner,
    format_generations,
    format_sae_key,
    select_sae_keys,
)
from sae_jax.control.scan.plan import ScanPlan
from sae_jax.control.scan.store import Record, ScanStore
from sae_jax.errors import UserError
from sae_jax.features.alignment import Subspace, orthonormalise_rows
from sae_jax.loading.saved import SaeReference
from sae_jax.models.language_model import LanguageModel
from sae_jax.probing.encoded import EncodedBatch
from sae_jax.probing.lens import Lens
from sae_jax.runtime.progress import create_progress_bar


class LayerScan:
    """Validates the prompts and calibrates the judge when it is built. `run` loads one SAE at a time."""

    def __init__(
        self,
        model: LanguageModel,
        saes: Sequence[SaeReference],
        inputs: ScanInputs,
        judges: Sequence[CachedJudge],
        config: LayerScanConfig,
    ) -> None:
        self._model, self._saes, self._inputs, self._config = model, saes, inputs, config
        writer = Writer(model, inputs.prompts, config.scan.length, config.scan.chat)
        self._calibration = calibrate_judge(judges, inputs.calibration_rows, config.judge, config.seed)
        self._scanner = Scanner(writer, judges[0], config.groups, config.scan, config.seed)

    def run(self, plan: ScanPlan, store: ScanStore) -> Record:
        """Return the content of results.json. Layers that `store` already holds are not scanned again."""
        inputs, settings, unsteered = self._inputs, self._config.scan, self._scanner.unsteered
        plan_hash = store.save_plan(plan)
        store.save_generations("unsteered", format_generations({}, inputs.prompts, unsteered))
        layers = self._scan_layers(store)
        untested = [
            {**select_sae_keys(layer), "grouping": name, "reason": reason}
            for layer in layers
            for name, reason in layer["untested"].items()
        ]
        if all(cell["grouping"] == DIFFERENCE_OF_MEANS for layer in layers for cell in layer["cells"]):
            raise UserError(
                f"no group can be tested ({untested[0]['reason']}): give more texts, or lower groups.top"
            )
        unsteered_score, is_calibrated = (
            float(compute_effects(unsteered.scores)[0]),
            not self._calibration["failure"],
        )
        summary = summarise_scan(
            layers, settings, plan.first_late_layer, is_calibrated, plan.detectable_effect, unsteered_score
        )
        best_test = select_best_test(summary["tests"])
        results = {
            "plan_hash": plan_hash,
            "saes": [reference.path for reference in self._saes],
            "calibration": self._calibration,
            **summary,
            "defence": self._run_defence(layers, best_test, store),
            "untested": untested,
            "unsteered_score": unsteered_score,
            "aligned_tokens": {format_sae_key(layer): layer["tokens"] for layer in layers},
            "detectable": plan.detectable_effect,
            "alpha": settings.alpha,
            "counts": {
                "prompts": len(inputs.prompts),
                "texts": len(inputs.concept.labels),
                "dropped_rows": inputs.concept.dropped_count,
                "controls": settings.controls,
            },
        }
        if settings.show_generations:
            results["generations"] = self._load_group_generations(best_test, store)
        return results

    def _scan_layers(self, store: ScanStore) -> list[Record]:
        """Return one record per SAE. Encoding resumes from the previous SAE's layer where it can."""
        concept, layer_indices = self._inputs.concept, [sae.origin.layer or 0 for sae in self._saes]
        context = (
            self._config.data.context
            or self._saes[0].origin.context
            or self._model.source.architecture.default_context
        )
        has_repeats = len(set(layer_indices)) < len(layer_indices)
        encoded: EncodedBatch | None = None
        records = []
        with create_progress_bar("scanning", len(self._saes), "SAE") as bar:
            for sae_index, (reference, layer) in enumerate(zip(self._saes, layer_indices, strict=True)):
                sae_keys = {"layer": layer, **({"sae": sae_index} if has_repeats else {})}
                if not store.has_layer(key := format_sae_key(sae_keys)):
                    lens = Lens(self._model, reference.load(), context=context)
                    can_resume = encoded is not None and encoded.blocks_run <= layer
                    encoded = lens.encode(concept.texts, encoded if can_resume else None)
                    subspace = self._build_user_subspace(layer)
                    store.save_layer(
                        key,
                        *self._scanner.scan_sae(lens, sae_keys, encoded, np.array(concept.labels), subspace),
                    )
                    del lens
                records.append(store.load_layer(key))
                bar.update()
        return records

    def _build_user_subspace(self, layer: int) -> Subspace | None:
        if (vectors := self._inputs.vectors) is None:
            return None
        width, layer_count = self._model.source.architecture.width, self._model.source.architecture.layers
        if vectors.shape[-1:] != (width,) or vectors.shape[:-2] not in ((), (layer_count,)):
            raise UserError(
                f"groups.vectors has shape {vectors.shape}, and must be [{width}], [rank, {width}] "
                f"or [{layer_count}, rank, {width}]"
            )
        return orthonormalise_rows(vectors[layer] if vectors.ndim == 3 else np.atleast_2d(vectors))

    def _run_defence(self, layers: Sequence[Record], test: Record, store: ScanStore) -> Record:
        sae_keys = select_sae_keys(test)
        sae_index = list(map(select_sae_keys, layers)).index(sae_keys)
        cell = next(cell for cell in layers[sae_index]["cells"] if cell["grouping"] == test["grouping"])
        lens = Lens(self._model, self._saes[sae_index].load(), context=self._config.data.context)
        summary, generations = evaluate_defence(
            self._scanner, lens, sae_keys, cell["members"], self._inputs.neutral_texts
        )
        store.save_generations("defence", generations)
        return {"grouping": test["grouping"], "scan_verdict": test["verdict"], **summary}

    def _load_group_generations(self, test: Record, store: ScanStore) -> list[Record]:
        """Return the tested group's responses, each with the unsteered response to its prompt."""
        rows = (
            row
            for row in store.load_layer_generations(format_sae_key(test))
            if (row["grouping"], row["dose"], row["control"]) == (test["grouping"], test["dose"], 0)
        )
        unsteered_texts = self._scanner.unsteered.texts[0]
        return [{**row, "unsteered": text} for row, text in zip(rows, unsteered_texts, strict=True)]
