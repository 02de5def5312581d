import os
import shlex
import signal
import subprocess

import pytest
from launch_sandbox import SPECIAL_ARGUMENTS, TOKEN, create_sandbox, wait_for

TPU = ["launch/tpu.sh", "--project=p", "--zone", "z", "--type=v5p-16", "--poll=0.01"]
TRAIN = ["--", "train", "--out=gs://bucket/run"]
BLOCKING_JOB = 'touch "$FAKE_CLOUD/training"; sleep 60'


@pytest.fixture
def sandbox(tmp_path):
    with create_sandbox(tmp_path) as sandbox:
        subprocess.run(["git", "init", "-q"], cwd=sandbox.clone, env=sandbox.env, check=True)
        yield sandbox


def assert_cleaned_up(sandbox, slice_count=1):
    assert sandbox.list_names("slices") == []
    assert len(sandbox.list_names("deleted")) == slice_count
    assert list((sandbox.root / "tmp").iterdir()) == []


def test_life_cycle(sandbox):
    for name in ("edited.py", "removed.py", "un tracked.py", "secret.txt", "runs/old", ".venv/big"):
        sandbox.write_script(sandbox.clone / name, "old")
    (sandbox.clone / ".gitignore").write_text("secret.txt\n")
    sandbox.run("git", "add", "edited.py", "removed.py")
    (sandbox.clone / "edited.py").write_text("new")
    (sandbox.clone / "removed.py").unlink()
    sandbox.set_job('if [ "${HOME##*/}" = w1 ]; then echo step 1; sleep 0.3; printf "last words"; fi')

    result = sandbox.run(*TPU, "--create-flag=--labels=a=b", *TRAIN, *SPECIAL_ARGUMENTS)

    assert result.returncode == 0, result.stderr
    assert_cleaned_up(sandbox)
    (create,) = sandbox.get_calls("create")
    assert {"--spot", "--accelerator-type=v5p-16", "--runtime-version=v2-alpha-tpuv5", "--labels=a=b"} < {
        *create
    }
    assert sorted(result.stdout.splitlines()) == [
        "[w0] installing",
        "[w1] installing",
        "[w1] last words",
        "[w1] step 1",
    ]
    assert (sandbox.cloud / "uv.log").read_text().count(".[tpu,gcs,hub]") == 2
    for worker in ("w0", "w1"):
        assert sandbox.get_job_args(f"0-{worker}-train") == [*TRAIN[1:], *SPECIAL_ARGUMENTS, "--distributed"]
        uploaded_clone = sandbox.cloud / "deleted" / create[4] / worker / "sae-jax-job/clone"
        expected = {".gitignore", ".python-version", ".venv", "edited.py", "launch", "un tracked.py"}
        assert {*os.listdir(uploaded_clone)} == expected
        assert not (uploaded_clone / ".venv/big").exists()
        assert (uploaded_clone / "edited.py").read_text() == "new"


def test_token_is_exposed_only_to_job(sandbox):
    # The trace shows every command line that the script runs.
    result = sandbox.run("bash", "-x", *TPU, *TRAIN)

    assert result.returncode == 0
    assert sandbox.get_job_env("0-w1-train")["HF_TOKEN"] == TOKEN
    assert TOKEN not in result.stdout + result.stderr
    token_files = [
        path for path in sandbox.root.rglob("*") if path.is_file() and TOKEN.encode() in path.read_bytes()
    ]
    assert {path.name for path in token_files} == {"token", "env"}
    assert {path.stat().st_mode & 0o777 for path in token_files if path.name == "token"} == {0o600}


def test_preemption_resumes_on_a_new_slice(sandbox):
    del sandbox.env["HF_TOKEN"]
    sandbox.set_job(
        'case $call in */0-w1-*) touch "$FAKE_CLOUD/preempt"; sleep 60 ;; */1-*) echo resumed ;; esac'
    )

    result = sandbox.run(*TPU, *TRAIN)

    assert result.returncode == 0, result.stderr
    assert "[w0] resumed" in result.stdout
    assert sandbox.get_job_args("1-w1-train") == sandbox.get_job_args("0-w1-train")
    assert "HF_TOKEN" not in sandbox.get_job_env("1-w1-train")
    assert_cleaned_up(sandbox, slice_count=2)


@pytest.mark.slow
@pytest.mark.parametrize("exit_command", ["exit 143", "kill -KILL 0"], ids=["saved on SIGTERM", "restarted"])
def test_stopped_worker_retries_despite_peer_crash(sandbox, exit_command):
    sandbox.set_job(f"case $call in */0-w0-*) exit 1 ;; */0-w1-*) {exit_command} ;; esac")
    result = sandbox.run(*TPU, *TRAIN)
    assert result.returncode == 0, result.stderr
    assert_cleaned_up(sandbox, slice_count=2)


@pytest.mark.slow
def test_manually_deleted_slice_is_not_replaced(sandbox):
    (sandbox.cloud / "by-hand").touch()
    sandbox.set_job('case $call in *-w1-*) touch "$FAKE_CLOUD/preempt" ;; esac; sleep 60')
    result = sandbox.run(*TPU, *TRAIN)
    assert result.returncode == 1
    assert "not replaced" in result.stderr
    assert_cleaned_up(sandbox)


@pytest.mark.slow
def test_retries_are_bounded(sandbox):
    sandbox.set_faults(create=["no capacity"] * 9)
    result = sandbox.run(*TPU, "--retries=2", *TRAIN)
    assert result.returncode == 1
    assert "no capacity" in result.stderr
    assert_cleaned_up(sandbox, slice_count=3)


@pytest.mark.parametrize("status", [2, 7])
def test_failed_job_is_not_retried(sandbox, status):
    sandbox.set_job(f"case $call in *-w1-*) echo broken >&2; exit {status} ;; *) sleep 60 ;; esac")
    result = sandbox.run(*TPU, *TRAIN)
    assert result.returncode == status
    assert "[w1] broken" in result.stdout
    assert_cleaned_up(sandbox)


def test_install_failure_is_reported(sandbox):
    sandbox.install_tool("uv", '[ "$1" != --version ] || exec echo uv 0.14.1; echo no such wheel >&2; exit 2')
    result = sandbox.run(*TPU, *TRAIN)
    assert result.returncode == 1
    assert "no such wheel" in result.stdout
    assert_cleaned_up(sandbox)


def test_dropped_connection_preserves_log_and_single_job(sandbox):
    sandbox.set_faults(scp=["error"], ssh=["no reply", None, "no reply", "no reply"])
    result = sandbox.run(*TPU, *TRAIN)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("installing") == result.stdout.count("trained") == 2
    assert_cleaned_up(sandbox)


@pytest.mark.slow
def test_client_outage_does_not_stop_job(sandbox):
    sandbox.set_faults(ssh=[None] + ["error"] * 10, describe=[None] * 3 + ["error"] * 10)
    result = sandbox.run(*TPU, "--retries=0", *TRAIN)
    assert result.returncode == 0, result.stderr
    assert "may be running" in result.stderr
    assert_cleaned_up(sandbox)


@pytest.mark.slow
def test_unresponsive_slice_is_deleted(sandbox):
    sandbox.set_faults(ssh=[None] + ["error"] * 10)
    result = sandbox.run(*TPU, "--retries=0", *TRAIN)
    assert result.returncode == 1
    assert "stopped answering" in result.stderr
    assert_cleaned_up(sandbox)


@pytest.mark.slow
def test_unreachable_slice_is_not_recreated(sandbox):
    sandbox.set_faults(scp=["error"] * 9)
    result = sandbox.run(*TPU, *TRAIN)
    assert result.returncode == 1
    assert "cannot reach the workers" in result.stderr
    assert_cleaned_up(sandbox)


@pytest.mark.slow
@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_repeated_signal_with_closed_pipes_deletes_slice(sandbox, signum):
    sandbox.set_job(BLOCKING_JOB)
    sandbox.set_faults(delete=["slow"])
    process = sandbox.start(*TPU, *TRAIN)
    wait_for((sandbox.cloud / "training").exists)
    process.stdout.close()
    process.stderr.close()
    os.killpg(process.pid, signum)
    wait_for((sandbox.cloud / "in-delete").exists)
    os.killpg(process.pid, signum)

    assert process.wait(timeout=60) in (128 + signum, 128 + signal.SIGPIPE)
    assert len(sandbox.get_calls("delete")) == 1
    assert_cleaned_up(sandbox)


def test_ctrl_c_during_creation(sandbox):
    sandbox.set_faults(create=["slow"])
    process = sandbox.start(*TPU, *TRAIN)
    wait_for((sandbox.cloud / "in-create").exists)
    os.killpg(process.pid, signal.SIGINT)
    assert sandbox.finish(process).returncode == 130
    assert_cleaned_up(sandbox)


@pytest.mark.parametrize(("fault", "created_count"), [("error", 0), ("no reply", 1)])
def test_failed_creation_preserves_other_slices(sandbox, fault, created_count):
    other_slices = ["sae-jax", "sae-jax-0", "sae-jax-0123456789ab-0"]
    for name in other_slices:
        (sandbox.cloud / "slices" / name).mkdir()
    sandbox.set_faults(create=[fault])

    result = sandbox.run(*TPU, *TRAIN)

    assert result.returncode == 1
    assert "COULD NOT DELETE" not in result.stderr
    assert sandbox.list_names("slices") == other_slices
    assert len(sandbox.list_names("deleted")) == created_count
    assert {call[4] for call in sandbox.get_calls("delete")} == {sandbox.get_calls("create")[0][4]}


@pytest.mark.slow
@pytest.mark.parametrize("create_fault", [None, "no capacity"], ids=["at the end", "before a retry"])
def test_failed_deletion_prints_cleanup_command(sandbox, create_fault):
    sandbox.set_faults(create=[create_fault], delete=["error"] * 5)

    result = sandbox.run(*TPU, *TRAIN)

    assert result.returncode == 3
    (name,) = sandbox.list_names("slices")
    warning, command = result.stderr.splitlines()[-2:]
    assert f"COULD NOT DELETE {name}" in warning
    assert sandbox.run("bash", "-c", command[command.index("gcloud") :]).returncode == 0
    assert_cleaned_up(sandbox)


@pytest.mark.parametrize(
    ("accelerator_type", "runtime"),
    [("v4-8", "tpu-ubuntu2204-base"), ("v5litepod-8", "v2-alpha-tpuv5-lite"), ("v6e-8", "v2-alpha-tpuv6e")],
)
def test_dry_run(sandbox, accelerator_type, runtime):
    result = sandbox.run(*TPU, f"--type={accelerator_type}", "--on-demand", "--dry-run", *TRAIN, "a b")

    assert result.returncode == 0, result.stderr
    job, *commands = map(shlex.split, result.stdout.splitlines())
    assert job[-5:] == ["sae-jax", *TRAIN[1:], "a b", "--distributed"]
    assert [command[4] for command in commands] == [
        "list",
        "create",
        "describe",
        "scp",
        "ssh",
        "ssh",
        "delete",
    ]
    assert f"--runtime-version={runtime}" in commands[1]
    assert "--spot" not in commands[1]
    assert TOKEN not in result.stdout + result.stderr
    assert sandbox.get_calls() == []
    assert_cleaned_up(sandbox, slice_count=0)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--", "train"], "gs://"),
        (["--", "train", "--out=runs/a"], "gs://"),
        ([*TRAIN, "--out", "runs/a"], "gs://"),
        (["--", "--out=gs://b/r"], "must start with a command"),
        ([], "after --"),
        (["--zone"], "needs a value"),
        (["--project=", *TRAIN], "--project is required"),
        ([f"--token={TOKEN}", *TRAIN], "unknown option --token"),
        (["--type=v5e-8", *TRAIN], "v5litepod-8"),
        (["--type=v9-8", *TRAIN], "--runtime"),
        (["--retries=many", *TRAIN], "--retries"),
        (["--name=My Run", *TRAIN], "--name"),
        (["--dry-run", *TRAIN, f"--config.token={TOKEN}"], "HF_TOKEN"),
    ],
)
def test_invalid_arguments_print_one_line_and_create_nothing(sandbox, args, message):
    result = sandbox.run(*TPU, *args)
    assert result.returncode == 2
    (line,) = result.stderr.splitlines()
    assert message in line
    assert TOKEN not in result.stdout + line
    assert sandbox.get_calls() == []


@pytest.mark.parametrize(
    ("agent_key", "message"), [("SHA256:other", "ssh-add"), ("SHA256:ours", "cannot list")]
)
def test_ssh_agent_and_credentials_are_checked_before_queueing(sandbox, agent_key, message):
    sandbox.write_script(sandbox.root / "home/.ssh/google_compute_engine", "")
    sandbox.install_tool("ssh-keygen", "echo 3072 SHA256:ours me")
    sandbox.install_tool("ssh-add", f"echo 3072 {agent_key} me")
    sandbox.set_faults(list=["error"])
    result = sandbox.run(*TPU, *TRAIN)
    assert result.returncode == 2
    assert message in result.stderr
    assert sandbox.get_calls("create") == []
