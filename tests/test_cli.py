import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from tensorboardX.proto.event_pb2 import Event
from tiny import arguments, read_file_contents, results

from sae_jax import cli
from sae_jax.config.loading import list_keys, list_presets, load_config
from sae_jax.config.schema import TrainConfig

ROOT = Path(__file__).parent.parent


@pytest.fixture
def run_expecting_error(capsys):
    """Return a function that runs the CLI, asserts exit status 2, and returns the stderr line."""

    def run_command(argv):
        assert cli.main(argv) == 2
        (line,) = capsys.readouterr().err.splitlines()
        return line

    return run_command


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"sae.widht": 3}, "did you mean --config.sae.width?"),
        ({"sae.k": 137}, "above sae.width"),
        ({"sae.k": 600, "sae.width": None}, "above sae.width, 512"),
        ({"sae.k": "many"}, "sae.k is 'many'"),
        ({"sae.layers": (1, 3)}, "layers 0 to 2"),
        ({"sae.layers": (-1,)}, "sae.layers"),
        ({"sae.layers": (1, 1)}, "twice"),
        ({"train.batch": 0}, "train.batch"),
        ({"train.learning_rate": "nan"}, "finite"),
        ({"model.dtype": "int8"}, "model.dtype"),
        ({"model.name": "/no/such/model"}, "cannot read the model"),
        ({"data.train": "/no/such.txt"}, "no data file at /no/such.txt"),
        ({"data.train": None}, "set --config.data.train"),
        ({"data.context": 65}, "longer than this model's 64"),
        ({"train.tokens": 10**9}, "train.tokens needs 700,000,000 tokens"),
        ({"eval.tokens": 10**6}, "eval.tokens needs"),
        ({"mesh.data": 3, "mesh.model": 4}, "on 8 device"),
        ({"mesh.model": 3}, "not a multiple of mesh.model"),
    ],
)
def test_invalid_config_prints_one_line_and_writes_nothing(
    text_keys, tmp_path, run_expecting_error, overrides, expected_message
):
    assert expected_message in run_expecting_error(arguments("train", {**text_keys, **overrides}, tmp_path))
    assert not read_file_contents(tmp_path)


@pytest.mark.parametrize(
    ("file", "corrupt", "expected_message"),
    [
        ("config.json", lambda text: text.replace(b'"llama"', b'"mamba"'), "family 'mamba' is not supported"),
        (
            "config.json",
            lambda text: text.replace(b'"rope_type": "default"', b'"rope_type": "dynamic", "factor": 2.0'),
            "RoPE type",
        ),
        (
            "config.json",
            lambda text: text.replace(b'"intermediate_size": 48', b'"intermediate_size": 40'),
            "its config says",
        ),
        ("model.safetensors", lambda text: text[:5000], "not a whole safetensors"),
        ("model.safetensors", None, "has no model.safetensors"),
        ("tokenizer.json", None, "tokenizer"),
    ],
)
def test_invalid_model_prints_one_line(
    text_keys, model, tmp_path, run_expecting_error, file, corrupt, expected_message
):
    path = shutil.copytree(model, tmp_path / "model") / file
    path.write_bytes(corrupt(path.read_bytes())) if corrupt else path.unlink()
    assert expected_message in run_expecting_error(
        arguments("train", {**text_keys, "model.name": path.parent}, tmp_path / "out")
    )
    assert not (tmp_path / "out/config.json").exists()


@pytest.mark.parametrize(
    ("array", "expected_message"),
    [
        (np.zeros((9000, 4, 8), np.float32), "not floats of shape"),
        (np.ones((9000, 32), np.float32), "zero variance"),
        (np.where(np.arange(9000)[:, None] == 77, np.nan, np.eye(9000, 32)), "row 77"),
    ],
)
def test_invalid_activations_print_one_line(
    array_keys, tmp_path, run_expecting_error, array, expected_message
):
    np.save(tmp_path / "x.npy", array)
    keys = {**array_keys, "data.train": tmp_path / "x.npy", "train.shuffle": 9000}
    assert expected_message in run_expecting_error(arguments("train", keys, tmp_path / "out"))


def test_nan_loss_saves_nothing(array_keys, tmp_path, run_expecting_error):
    keys = {**array_keys, "train.learning_rate": 1e30, "train.checkpoint_every": 8}
    assert "turned NaN" in run_expecting_error(arguments("train", keys, tmp_path))
    assert not [name for name in ("saes", "checkpoints", "results.json") if (tmp_path / name).exists()]


@pytest.mark.parametrize(
    "overrides", [{"sae.k": 5}, {"seed": 1}, {"train.batch": None}, {"sae.layers": (0,)}]
)
def test_config_mismatch_error_names_key(text_keys, text_run, run_expecting_error, overrides):
    expected_files = read_file_contents(text_run)
    assert f"holds another run: {next(iter(overrides))} was" in run_expecting_error(
        arguments("train", {**text_keys, **overrides}, text_run)
    )
    assert read_file_contents(text_run) == expected_files


def test_moved_corpus_is_accepted_and_modified_corpus_rejected(
    text_keys, text_run, corpora, tmp_path, run_expecting_error
):
    first, second = (Path(shutil.copy(path, tmp_path)) for path in corpora)
    argv = arguments("train", {**text_keys, "data.train": f"{first}:0.7,{second}:0.3"}, text_run)
    assert cli.main(argv) == 0
    second.write_text(second.read_text().replace("s", "t"))
    assert "data.train is not what it was" in run_expecting_error(argv)


@pytest.mark.parametrize("name", ["results.json", "config.json"])
def test_existing_files_are_not_overwritten(text_keys, tmp_path, run_expecting_error, name):
    (tmp_path / name).write_text("{}")
    assert "choose another --out" in run_expecting_error(arguments("train", text_keys, tmp_path))
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_finished_run_prints_results_without_training(text_keys, text_run, capsys):
    expected_files = read_file_contents(text_run)
    assert cli.main(arguments("train", {**text_keys, "mesh.data": 2}, text_run)) == 0
    assert f"{results(text_run)['saes'][0]['fvu']:.4f}" in capsys.readouterr().out
    assert read_file_contents(text_run) == expected_files


def test_run_saves_defaults_and_tensorboard_events(text_run):
    config = json.loads((text_run / "config.json").read_text())
    assert config["train"]["learning_rate"] > 0
    assert config["versions"]["jax"]
    (log,) = (text_run / "tensorboard").iterdir()
    data, events = log.read_bytes(), []
    while data:
        length = int.from_bytes(data[:8], "little")
        events.append(Event.FromString(data[12 : 12 + length]))
        data = data[16 + length :]
    assert events[-1].step == results(text_run)["steps"]
    assert "layer_1/fvu" in [value.tag for value in events[-1].summary.value]


@pytest.mark.slow
def test_report_is_self_contained_and_escapes_names(text_keys, corpora, tmp_path):
    markup_path = shutil.copy(corpora[1], tmp_path / "<img src=x>.txt")
    assert (
        cli.main(
            arguments("train", {**text_keys, "data.train": f"{corpora[0]},{markup_path}"}, tmp_path / "out")
        )
        == 0
    )
    page = (tmp_path / "out/report.html").read_text()
    assert page.count("<img") == page.count('<img src="data:image/svg+xml') == 4
    assert "&lt;img src=x&gt;.txt" in page
    assert "http" not in page.replace("base64,", " ").split('<div class="figures">')[0]


PRESET_COMMANDS = dict.fromkeys(("ioi", "sentiment", "multiple_choice_qwen3", "refusal_qwen3"), "control")
PRESET_COMMANDS |= {"gemma_2_2b_scan": "layer_scan"}


@pytest.mark.parametrize("preset", list_presets())
def test_every_preset_loads_by_name_and_by_file(preset):
    config_class = cli.COMMANDS[PRESET_COMMANDS.get(preset, "train")].config
    required_keys = {
        "seed": "7",
        **{key: "given" for key in ("concept", "judge.model") if preset.endswith("scan")},
    }
    config = load_config(config_class, preset, required_keys)
    assert config == load_config(
        config_class, str(ROOT / "configs" / f"{preset}.py"), {**required_keys, "seed": 7}
    )
    assert config.seed == 7
    assert config.model.name
    assert config_class is not TrainConfig or config.data.train


def test_config_file_typo_suggests_nearest_key(tmp_path, run_expecting_error):
    (tmp_path / "c.py").write_text("def get_config():\n    return {'train': {'tokns': 5}}\n")
    assert "did you mean train.tokens?" in run_expecting_error(
        ["train", f"--config={tmp_path / 'c.py'}", f"--out={tmp_path}"]
    )


@pytest.mark.parametrize("command", cli.COMMANDS)
def test_help_lists_every_key_without_importing_jax(command):
    script = [sys.executable, "-X", "importtime", ROOT / "experiments" / f"{command}.py", "--help"]
    process = subprocess.run(script, capture_output=True, text=True, check=True)
    for key, field in list_keys(cli.COMMANDS[command].config).items():
        assert f"--config.{key}\n" in process.stdout
        assert field.description
    imported = {line.split("|")[-1].strip() for line in process.stderr.splitlines()}
    assert not imported & {"jax", "transformers", "numpy"}
