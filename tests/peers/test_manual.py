"""Runs the manual's code, and that of release 0.3.0, on a shortened quickstart."""

import json
import re
import shlex
from pathlib import Path

import pytest
from tiny import results

import sae_jax
from sae_jax import cli
from sae_jax.api import training

pytestmark = pytest.mark.peers
ROOT = Path(__file__).parents[2]
SHORTER = {
    "train": [
        "--config.train.tokens=4096",
        "--config.eval.tokens=256",
        "--config.mesh.data=1",
        "--config.mesh.model=1",
    ],
    "control": ["--config.task.count=4", "--config.fit.budget=2", "--config.axes.random_supports=1"],
}


def read_blocks(name, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / name).read_text(), re.DOTALL)


def execute(code):
    names = {}
    exec(code, names)
    return names


def test_manual_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    quickstart = re.search(r"quickstart:.*\n(?:\t.*\n)*?\t\S*(sae-jax .*)", (ROOT / "Makefile").read_text())[
        1
    ]
    commands = [quickstart, *re.findall("^sae-jax .*", "".join(read_blocks("README.md", "sh")), re.MULTILINE)]
    for _, command, *words in map(shlex.split, commands):
        assert cli.main([command, *words, *SHORTER.get(command, [])]) == 0
    assert len(results("runs/browser")["features"]) == 100
    # Sampling text takes most of a run's time, so the tutorial gets the quickstart's SAE.
    monkeypatch.setattr(training, "train_sae", lambda *_, **__: sae_jax.load_sae("runs/quickstart"))

    assert execute("".join(read_blocks("README.md", "python")))["why"].results["features"][0][
        "ablation_effect"
    ]

    page = "".join(read_blocks("docs/python.md", "python"))
    assert {name for name in dir(sae_jax) if f"sj.{name}" not in page} == {"load_intervention"}
    assert execute(page)["result"].plan.features

    cells = json.loads((ROOT / "docs/first_study.ipynb").read_text())["cells"]
    code = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    assert re.findall(r"^(?:import|from) .*", code, re.MULTILINE) == ["import sae_jax as sj"]
    test = execute(code)["result"].results["tests"][0]
    unbeaten_count = (1 - test["controls_beaten"]) * test["control_count"]
    assert test["uncorrected_p"] == pytest.approx((1 + unbeaten_count) / (1 + test["control_count"]))

    names = execute((ROOT / "tests/stored/manual_0_3_0.txt").read_text())
    assert names["values"].shape[-1] == 32
    assert names["ranked"][0]["held_out_auc"] > 0.9
