import json
import os
import shlex
import sys

import pytest
import yaml
from launch_sandbox import LAUNCH, SPECIAL_ARGUMENTS, TOKEN, create_sandbox

# Parses only. Validation against a cloud would download SkyPilot's catalog.
PARSE = """
import json, os, sys

def stay_offline(event, args):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto"):
        print("tried to use the network:", event, args, file=sys.stderr, flush=True)
        os._exit(1)

sys.addaudithook(stay_offline)
import sky, yaml

def parse(**overrides):
    with open("launch/skypilot.yaml") as file:
        return sky.Task.from_yaml_config(yaml.safe_load(file), **overrides)

try:
    parse()
    without_out = "accepted"
except ValueError as error:
    without_out = str(error)

task = parse(env_overrides=[("OUT", "gs://b/r")], secrets_overrides=[("HF_TOKEN", os.environ["HF_TOKEN"])])
(resources,) = task.resources
print(json.dumps({
    "without_out": without_out,
    "cloud": str(resources.cloud),
    "accelerators": resources.accelerators,
    "spot": resources.use_spot,
    "recovery": resources.job_recovery,
    "envs": task.envs,
    "secrets": list(task.secrets),
}))
"""


@pytest.fixture
def sandbox(tmp_path):
    with create_sandbox(tmp_path) as sandbox:
        yield sandbox


@pytest.fixture
def task():
    return yaml.safe_load((LAUNCH / "skypilot.yaml").read_text())


@pytest.mark.peers
def test_skypilot_parses_the_file(sandbox):
    sandbox.env |= {"SKYPILOT_DISABLE_USAGE_COLLECTION": "1", "SKYPILOT_DISABLE_LOCAL_API_SERVER": "1"}
    python = os.environ.get("SKYPILOT_PYTHON", sys.executable)

    # The parser runs in another directory, so a relative path would not be found.
    result = sandbox.run(os.path.abspath(python) if os.sep in python else python, "-c", PARSE)

    assert result.returncode == 0, result.stderr
    parsed = json.loads(result.stdout.splitlines()[-1])
    assert "OUT" in parsed["without_out"]
    assert (parsed["cloud"], parsed["accelerators"], parsed["spot"]) == ("GCP", {"tpu-v5p-128": 1}, True)
    assert parsed["recovery"]["recover_on_exit_codes"] == [143]
    assert parsed["secrets"] == ["HF_TOKEN"]
    assert TOKEN not in result.stdout + result.stderr
    assert sandbox.get_calls() == []


@pytest.mark.parametrize("args", [[], SPECIAL_ARGUMENTS])
def test_setup_and_run_invoke_sae_jax(sandbox, task, args):
    sandbox.env |= task["envs"] | {"OUT": "gs://b/my run", "ARGS": shlex.join(args)}
    sandbox.set_job("exit 143")

    assert sandbox.run("bash", "-c", task["setup"]).returncode == 0
    assert sandbox.run("bash", "-c", task["run"]).returncode == 143
    expected = ["train", "--config=llm_jp_3_1_8b", *args, "--out=gs://b/my run", "--distributed"]
    assert sandbox.get_job_args("0-home-train") == expected


def test_local_output_directory_is_rejected(sandbox, task):
    sandbox.env["OUT"] = "runs/a"
    result = sandbox.run("bash", "-c", task["setup"])
    assert result.returncode == 2
    assert "gs://" in result.stderr
