"""A `control` and a `layer_scan` run that release 0.3.0 stored, on the model and SAE of version_2_text."""

import json
import shutil
from pathlib import Path

import pytest
from tiny import results

import sae_jax
from sae_jax.commands import layer_scan
from sae_jax.config.loading import build_config, get_values
from sae_jax.config.scan import LayerScanConfig
from sae_jax.control.scan import plan
from sae_jax.errors import UserError
from sae_jax.report.page import render_text
from sae_jax.runtime.files import FORMAT_VERSION

STORED = Path(__file__).parent / "stored"
STUDIES, INTERVENTION = STORED / "version_2_studies", "control/interventions/top_k.json"
SCAN_KEYS = {"model.dtype": "float32", "scan.prompts": 2, "scan.length": 2, "scan.controls": 19}
SCAN_KEYS |= {"scan.groupings": "cluster", "groups.top": 1}


def test_intervention_is_saved_with_its_stored_keys(tmp_path):
    sae_jax.load_intervention(STUDIES / INTERVENTION).save(tmp_path / "copy.json")
    expected = json.loads((STUDIES / INTERVENTION).read_text()) | {"format_version": FORMAT_VERSION}
    assert json.loads((tmp_path / "copy.json").read_text()) == expected
    with pytest.raises(UserError, match="is not an intervention"):
        sae_jax.load_intervention(STUDIES / "control/results.json")


@pytest.mark.slow
def test_intervention_generates_as_in_its_release():
    model = sae_jax.load_model(STORED / "version_2_text/model", "float32")
    intervention = sae_jax.load_intervention(STUDIES / INTERVENTION)
    texts = [intervention.generate(model, ["abc", "defg"], dose=dose, length=4) for dose in (0, 1, 30)]
    assert texts == [["\ufffd{", "&>2"], ["\ufffd{\ufffd6", "&>2"], ["\x06" * 4] * 2]


def test_scan_plan_keeps_its_hash():
    stored = json.loads((STUDIES / "layer_scan/plan.json").read_text())
    config = build_config(LayerScanConfig, {**SCAN_KEYS, "saes": "given", "concept": "given"})
    record = plan.make_scan_plan(config, stored["saes"], 3, stored["prompts"]).build_record()
    assert json.loads(json.dumps({"format_version": 2, **record})) == stored


def test_scan_plan_schema_covers_every_config_key():
    keys = get_values(build_config(LayerScanConfig, {"saes": "given", "concept": "given"}))
    expected = {f"groups.{key}" for key in plan.GROUPS_KEYS}
    expected |= {f"scan.{key}" for key in plan.SCAN_KEYS + plan.OPTIONAL_SCAN_KEYS}
    assert {key for key in keys if key.startswith(("groups.", "scan."))} == expected


@pytest.mark.slow
def test_interrupted_scan_resumes_with_its_plan_and_layer(tmp_path):
    for name in ("version_2_text", "version_2_studies"):
        shutil.copytree(STORED / name, tmp_path, dirs_exist_ok=True)
    for path in tmp_path.rglob("*.json"):
        path.write_text(path.read_text().replace("HERE", str(tmp_path)))
    expected = results(output_directory := tmp_path / "layer_scan")
    (output_directory / "results.json").unlink()
    keys = {**SCAN_KEYS, "saes": tmp_path / "run", "concept": tmp_path / "concept.jsonl"}
    actual = layer_scan.run(
        build_config(LayerScanConfig, keys),
        output_directory,
        lambda _, responses: [1 + sum(map(ord, text)) % 5 for text in responses],
    )
    assert actual["plan_hash"] == expected["plan_hash"]
    for key in ("features", "effect", "interval"):
        assert actual["tests"][0][key] == pytest.approx(expected["tests"][0][key])
    # The defence is not stored, and its chat prompts no longer get the BOS of format 2.
    assert actual["defence"]["features"] == expected["defence"]["features"]


@pytest.mark.parametrize(("command", "expected_text"), [("control", "1.86"), ("layer_scan", "+1.39")])
def test_stored_results_print(command, expected_text):
    assert expected_text in render_text(command, results(STUDIES / command))
