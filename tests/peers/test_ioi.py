import json
from pathlib import Path

import pytest
from tiny import run

from sae_jax.config.control import TaskConfig
from sae_jax.control.tasks import load_task
from sae_jax.control.tasks.batch import tokenise_task
from sae_jax.models.source import ModelSource

pytestmark = pytest.mark.peers
IOI_DIRECTORY = Path(__file__).parent.parent / "ioi"
GPT2, CHAT = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_selectors_match_pytorch_reference(tmp_path):
    expected = json.loads((IOI_DIRECTORY / "expected.json").read_text())
    names = ("driver_omp", "coverage_driver", "top_k")
    keys = {
        "model.name": GPT2,
        "task.name": "ioi",
        "task.pairs": IOI_DIRECTORY / "pairs.jsonl",
        "selectors": names,
    }
    keys |= {
        "task.off_target": IOI_DIRECTORY / "off_target.txt",
        "axes.targets": (-3, 0, 3),
        "axes.random_supports": 0,
    }
    report = run("control", keys, tmp_path)
    for key in ("source_mean", "target_mean", "doses"):
        assert report[key] == pytest.approx(expected[key], abs=1e-2)
    for name in names:
        actual, reference = report["selectors"][name], expected[name]
        assert actual["support"] == reference.pop("support")
        assert actual["off_target_kl"] == pytest.approx(reference.pop("off_target_kl"), rel=0.05)
        for expected_feedback, actual_feedback in zip(
            reference.pop("feedback"), actual["feedback"], strict=True
        ):
            assert {key: actual_feedback[key] for key in expected_feedback} == pytest.approx(
                expected_feedback, abs=1e-2
            )
        for key, value in reference.items():
            assert actual[key] == pytest.approx(value, abs=1e-2), (name, key)


@pytest.mark.parametrize("name", [GPT2, CHAT])
def test_ioi_positions_index_name_tokens(name):
    model = ModelSource(name)
    prompt_batch = tokenise_task(load_task(TaskConfig(name="ioi"), model), model)
    assert prompt_batch.position_names == ["END", "IO", "S1", "S2"]
    for source, target in (prompt_batch.fitting, prompt_batch.held_out):
        for source_row, target_row, positions, ((answer,), (foil,)) in zip(
            source.rows, target.rows, target.slot_positions, target.options, strict=True
        ):
            assert [target_row[position] for position in positions[1:]] == [answer, foil, foil]
            assert [source_row[position] for position in positions[1:]] == [foil, answer, answer]


@pytest.mark.parametrize(("task", "expected_token"), [("refusal", "I"), ("sentiment", " good")])
def test_answer_is_tokenised_as_prompt_continuation(task, expected_token):
    model = ModelSource(CHAT)
    options = tokenise_task(load_task(TaskConfig(name=task), model), model).fitting[0].options
    assert model.tokenizer.decode(options[0, 0, 0]) == expected_token
