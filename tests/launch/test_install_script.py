import sys
import tomllib

import pytest
from launch_sandbox import LAUNCH, PYTHON_VERSION, UV, create_sandbox

# A fake of `python3 -m pip install ... --target DIRECTORY uv`.
PIP = """
echo "$PWD" >>"$FAKE_CLOUD/pip.log"
target=${*: -2:1}
mkdir -p "$target/bin" && cp "$FAKE_CLOUD/uv" "$target/bin/uv"
"""


@pytest.fixture
def sandbox(tmp_path):
    with create_sandbox(tmp_path) as sandbox:
        yield sandbox


def read_uv_log(sandbox):
    return (sandbox.cloud / "uv.log").read_text().splitlines()


def test_python_version_is_consistent():
    project = tomllib.loads((LAUNCH.parent / "pyproject.toml").read_text())
    assert f"{sys.version_info.major}.{sys.version_info.minor}" == PYTHON_VERSION
    assert project["project"]["requires-python"] == f"=={PYTHON_VERSION}.*"
    assert project["tool"]["mypy"]["python_version"] == PYTHON_VERSION
    assert project["tool"]["ruff"]["target-version"] == f"py{PYTHON_VERSION.replace('.', '')}"


@pytest.mark.parametrize("interpreter", ["echo 3.12", "echo 3.15", "exit 127"])
def test_stale_venv_is_rebuilt_once(sandbox, interpreter):
    sandbox.write_script(sandbox.clone / ".venv/bin/python", interpreter)

    first, second = (sandbox.run("launch/install.sh", "hub") for _ in range(2))

    assert (first.returncode, second.returncode) == (0, 0)
    assert "rebuilding .venv" in first.stderr
    assert second.stderr == ""
    calls = read_uv_log(sandbox)
    assert [call.split()[0] for call in calls] == ["venv", "pip", "pip"]
    assert "--clear" in calls[0]
    assert f"--python {PYTHON_VERSION} " in calls[0]


@pytest.mark.parametrize(("extras", "expected"), [("", "--editable ."), ("a,b", "--editable .[a,b]")])
def test_editable_install_passes_extras(sandbox, extras, expected):
    assert sandbox.run("launch/install.sh", "--editable", extras).returncode == 0
    assert read_uv_log(sandbox)[-1] == expected


@pytest.mark.parametrize("uv_on_path", ["exit 127", "echo uv 0.8.22"])
def test_missing_or_outdated_uv_is_installed_once(sandbox, uv_on_path):
    sandbox.install_tool("uv", uv_on_path)
    sandbox.install_tool("python3", PIP)
    sandbox.write_script(sandbox.cloud / "uv", UV)

    result = sandbox.run("launch/install.sh", "hub")

    assert result.returncode == 0, result.stderr
    assert (sandbox.clone / ".venv-uv/bin/uv").exists()
    assert (sandbox.clone / ".venv/bin/sae-jax").exists()
    # pip runs outside the clone, where .python-version does not redirect pyenv's python3.
    assert (sandbox.cloud / "pip.log").read_text() == "/\n"


def test_missing_uv_and_pip_prints_install_hint(sandbox):
    sandbox.install_tool("uv", "exit 127")
    result = sandbox.run("launch/install.sh", "hub")
    assert result.returncode == 1
    assert "put uv 0.9 or later on PATH" in result.stderr


@pytest.mark.parametrize("arguments", [[], ["--editable"], ["cuda", "hub"]])
def test_invalid_arguments_print_usage(sandbox, arguments):
    result = sandbox.run("launch/install.sh", *arguments)
    assert result.returncode == 2
    assert "usage:" in result.stderr
