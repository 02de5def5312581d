import pytest
from launch_sandbox import PYTHON_VERSION, SPECIAL_ARGUMENTS, create_sandbox


@pytest.fixture
def sandbox(tmp_path):
    with create_sandbox(tmp_path) as sandbox:
        sandbox.install_tool("nvidia-smi", "echo GPU 0")
        yield sandbox


def test_installs_checks_and_trains_one_gpu_preset(sandbox):
    result = sandbox.run("launch/gpu.sh", *SPECIAL_ARGUMENTS)
    assert result.returncode == 0, result.stderr
    assert ".[cuda,hub]" in (sandbox.cloud / "uv.log").read_text()
    assert sandbox.get_job_args("0-home-check_device") == ["check_device", "--out=runs/check"]
    defaults = ["--config=llm_jp_3_1_8b_one_gpu", "--out=runs/one_gpu"]
    assert sandbox.get_job_args("0-home-train") == ["train", *defaults, *SPECIAL_ARGUMENTS]


def test_user_flags_and_venv_are_preserved(sandbox):
    sandbox.write_script(sandbox.clone / ".venv/bin/python", f"echo {PYTHON_VERSION}")
    args = ["--config=quickstart", "--out", "runs/my run"]
    assert sandbox.run("launch/gpu.sh", *args).returncode == 0
    assert sandbox.get_job_args("0-home-train") == ["train", *args]
    assert [line.split()[0] for line in (sandbox.cloud / "uv.log").read_text().splitlines()] == ["pip"]


def test_failed_device_check_prevents_training(sandbox):
    sandbox.set_job("exit 1")
    assert sandbox.run("launch/gpu.sh").returncode == 1
    assert sandbox.list_names("jobs") == ["0-home-check_device"]


def test_missing_gpu_is_rejected_before_install(sandbox):
    sandbox.install_tool("nvidia-smi", "exit 9")
    result = sandbox.run("launch/gpu.sh")
    assert result.returncode == 2
    assert "no GPU" in result.stderr
    assert not (sandbox.clone / ".venv").exists()


@pytest.mark.parametrize(("driver_version", "expected_status"), [("575.57.08", 2), ("580.65.06", 0)])
def test_driver_older_than_cuda_13_is_rejected(sandbox, driver_version, expected_status):
    sandbox.install_tool("nvidia-smi", f"echo {driver_version}; echo {driver_version}")
    result = sandbox.run("launch/gpu.sh")
    assert result.returncode == expected_status
    assert ("580 or later" in result.stderr) == bool(expected_status)
    assert (sandbox.clone / ".venv").exists() != bool(expected_status)
