import os
import signal

import pytest
from launch_sandbox import LAUNCH, SPECIAL_ARGUMENTS, TOKEN, create_sandbox, wait_for

SBATCH = ["bash", "launch/slurm.sbatch", "train", "--out=runs/a"]

# Like srun, it starts one task per rank and returns their highest status.
SRUN = """
echo "$*" >"$FAKE_CLOUD/srun.log"
while [[ $1 == --* ]]; do
  case $1 in --ntasks=*) tasks=${1#*=} ;; esac
  shift
done
for ((rank = 0; rank < tasks; rank++)); do
  SLURM_PROCID=$rank "$@" &
  pids="$pids $!"
done
echo $pids >"$FAKE_CLOUD/tasks"
highest=0
for pid in $pids; do
  wait "$pid"
  status=$?
  [ $status -le $highest ] || highest=$status
done
exit $highest
"""

SCONTROL = """
case $* in
  'show hostnames gpu[7-9]') printf 'gpu%s\\n' 7 8 9 ;;
  'requeue 41234') touch "$FAKE_CLOUD/requeued" ;;
  *) exit 1 ;;
esac
"""


@pytest.fixture
def sandbox(tmp_path):
    with create_sandbox(tmp_path) as sandbox:
        sandbox.install_tool("srun", SRUN)
        sandbox.install_tool("scontrol", SCONTROL)
        sandbox.env |= {"SLURM_JOB_ID": "41234", "SLURM_JOB_NODELIST": "gpu[7-9]", "SLURM_JOB_NUM_NODES": "3"}
        assert sandbox.run("launch/install.sh", "cuda,hub").returncode == 0
        yield sandbox


def test_nodes_receive_rank_and_arguments(sandbox):
    result = sandbox.run(*SBATCH, *SPECIAL_ARGUMENTS)

    assert result.returncode == 0, result.stderr
    for rank in range(3):
        env = sandbox.get_job_env(f"0-home{rank}-train")
        assert env["JAX_COORDINATOR_ADDRESS"] == "gpu7:21234"
        assert (env["JAX_NUM_PROCESSES"], env["JAX_PROCESS_ID"], env["HF_TOKEN"]) == ("3", str(rank), TOKEN)
        assert sandbox.get_job_args(f"0-home{rank}-train") == [*SBATCH[2:], *SPECIAL_ARGUMENTS]
    assert TOKEN not in result.stdout + result.stderr + (sandbox.cloud / "srun.log").read_text()
    assert not (sandbox.cloud / "requeued").exists()


@pytest.mark.parametrize("cancelled", [False, True], ids=["time limit", "scancel"])
def test_sigterm_saves_and_only_the_time_limit_requeues(sandbox, cancelled):
    sandbox.set_job(
        """trap 'touch "$call/saved"; exit 143' TERM; touch "$call/ready"; while :; do sleep 0.02; done"""
    )
    process = sandbox.start(*SBATCH)
    wait_for(lambda: len([*sandbox.cloud.glob("jobs/*/ready")]) == 3)
    tasks = sandbox.cloud / "tasks"
    wait_for(lambda: tasks.exists() and tasks.read_text())
    if cancelled:
        process.terminate()
    for pid in tasks.read_text().split():
        os.kill(int(pid), signal.SIGTERM)

    assert sandbox.finish(process).returncode == 143
    assert len([*sandbox.cloud.glob("jobs/*/saved")]) == 3
    assert (sandbox.cloud / "requeued").exists() != cancelled


@pytest.mark.parametrize(("status", "restart_count"), [(1, 0), (2, 0), (143, 20)])
def test_failure_or_restart_limit_prevents_requeue(sandbox, status, restart_count):
    sandbox.set_job(f"exit {status}")
    sandbox.env["SLURM_RESTART_COUNT"] = str(restart_count)
    assert sandbox.run(*SBATCH).returncode == status
    assert not (sandbox.cloud / "requeued").exists()


def test_missing_install_is_reported(sandbox):
    (sandbox.clone / ".venv/bin/sae-jax").unlink()
    result = sandbox.run(*SBATCH)
    assert result.returncode == 2
    assert "launch/install.sh" in result.stderr


def test_directives_precede_first_command():
    # sbatch silently ignores any that come later.
    lines = (LAUNCH / "slurm.sbatch").read_text().splitlines()
    first_command = next(i for i, line in enumerate(lines) if line and not line.startswith("#"))
    assert not any(line.startswith("#SBATCH") for line in lines[first_command:])
    assert {"#SBATCH --requeue", "#SBATCH --signal=TERM@600"} < {*lines[:first_command]}
