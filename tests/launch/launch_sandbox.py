"""A temporary clone of launch/, and a PATH on which every external tool that it calls is a fake."""

import contextlib
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

TEST_DIRECTORY = Path(__file__).parent
LAUNCH = TEST_DIRECTORY.parents[1] / "launch"
PYTHON_VERSION = (LAUNCH.parent / ".python-version").read_text().strip()
TOKEN = "hf_madeUpForTheseTests"
SPECIAL_ARGUMENTS = [
    "--config.sae.layers=(4, 12)",
    '--config.text=it\'s  a "test"',
    "--config.text=$HOME `id` $(id) \\ * ; & 東京",
    "two\nlines",
    "",
]

# Records each call in a separate directory, then sources the test's job.sh.
SAE_JAX = """
call=$FAKE_CLOUD/jobs/$(ls "$FAKE_CLOUD/deleted" | wc -l | tr -d ' ')-${HOME##*/}${SLURM_PROCID:-}-$1
mkdir "$call" || exit 99
printf '%s\\0' "$@" >"$call/args"
env -0 >"$call/env"
. "$FAKE_CLOUD/job.sh"
"""

UV = """
[ "$1" != --version ] || exec echo "uv 0.14.1"
echo "$*" >>"$FAKE_CLOUD/uv.log"
[[ $* != *"--requirements -" ]] || cat >>"$FAKE_CLOUD/uv.log"
case $1 in
  venv) mkdir -p .venv/bin && cp "$FAKE_CLOUD/python" .venv/bin/python ;;
  pip) cp "$FAKE_CLOUD/sae-jax" .venv/bin/sae-jax ;;
esac
"""


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)


def read_null_separated(path):
    return path.read_text(encoding="utf-8").split("\0")[:-1]


class Sandbox:
    def __init__(self, root):
        self.root = root
        self.clone = root / "my clone"
        self.cloud = root / "cloud"
        self.processes = []
        for name in ("bin", "home", "tmp", "cloud/slices", "cloud/deleted", "cloud/jobs"):
            (root / name).mkdir(parents=True)
        shutil.copytree(LAUNCH, self.clone / "launch")
        shutil.copy(LAUNCH.parent / ".python-version", self.clone)
        self.env = {
            "PATH": f"{root / 'bin'}{os.pathsep}{os.environ['PATH']}",
            "HOME": str(root / "home"),
            "TMPDIR": str(root / "tmp"),
            "FAKE_CLOUD": str(self.cloud),
            "HF_TOKEN": TOKEN,
        }
        (self.cloud / "calls.jsonl").touch()
        self.set_faults()
        self.set_job("echo trained")
        self.write_script(self.cloud / "sae-jax", SAE_JAX)
        self.install_tool(
            "gcloud",
            f'exec {shlex.join([sys.executable, "-IS", str(TEST_DIRECTORY / "fake_gcloud.py")])} "$@"',
        )
        self.write_script(self.cloud / "python", f"echo {PYTHON_VERSION}")
        self.install_tool("uv", UV)
        self.install_tool("python3", "echo No module named pip >&2; exit 1")
        self.install_tool("hostname", 'echo "${HOME##*/}"')
        self.install_tool("sudo", "exit 1")
        self.install_tool("ssh-add", "exit 2")

    @staticmethod
    def write_script(path, body):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#!/usr/bin/env bash\n{body}\n")
        path.chmod(0o755)

    def install_tool(self, name, body):
        self.write_script(self.root / "bin" / name, body)

    def set_job(self, body):
        """Sets what the fake sae-jax does. $call is like .../0-w1-train: slices deleted, host, command."""
        (self.cloud / "job.sh").write_text(body)

    def set_faults(self, **by_verb):
        (self.cloud / "faults.json").write_text(json.dumps(by_verb))

    def start(self, *command):
        process = subprocess.Popen(
            command,
            cwd=self.clone,
            env=self.env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            start_new_session=True,
        )
        self.processes.append(process)
        return process

    @staticmethod
    def finish(process):
        stdout, stderr = process.communicate(timeout=60)
        return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)

    def run(self, *command):
        return self.finish(self.start(*command))

    def close(self):
        groups = [process.pid for process in self.processes if process.poll() is None]
        groups += [int(pid.read_text()) for pid in self.cloud.glob("slices/*/*/sae-jax-job/pid")]
        for group in groups:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(group, signal.SIGKILL)

    def list_names(self, directory):
        return sorted(path.name for path in (self.cloud / directory).iterdir())

    def get_calls(self, verb=None):
        calls = map(json.loads, (self.cloud / "calls.jsonl").read_text().splitlines())
        return [call for call in calls if verb in (None, call[3])]

    def get_job_args(self, call):
        return read_null_separated(self.cloud / "jobs" / call / "args")

    def get_job_env(self, call):
        return dict(entry.split("=", 1) for entry in read_null_separated(self.cloud / "jobs" / call / "env"))


@contextlib.contextmanager
def create_sandbox(root):
    sandbox = Sandbox(root)
    # A shell cannot trap a signal that it inherits as ignored, as under nohup or `&`. A handled one can be.
    ignored_signals = [s for s in (signal.SIGINT, signal.SIGHUP) if signal.getsignal(s) == signal.SIG_IGN]
    for signum in ignored_signals:
        signal.signal(signum, lambda *_: None)
    try:
        yield sandbox
    finally:
        sandbox.close()
        for signum in ignored_signals:
            signal.signal(signum, signal.SIG_IGN)
