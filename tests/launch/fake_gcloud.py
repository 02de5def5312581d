"""A fake `gcloud compute tpus` that runs remote commands in one home directory per worker.

$FAKE_CLOUD holds a directory per slice under slices/, every call in calls.jsonl, and faults.json: for each
verb, the fault injected in its first, second, ... call (null for nothing).
"""

import argparse
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

WORKER_COUNT = 2
NEXT_STATE = {"WAITING_FOR_RESOURCES": "PROVISIONING", "PROVISIONING": "ACTIVE", "SUSPENDING": "SUSPENDED"}


def parse_arguments(argv):
    assert argv[:2] == ["compute", "tpus"], argv
    verb = argv[3]
    assert argv[2] == ("tpu-vm" if verb in ("ssh", "scp") else "queued-resources"), argv
    positionals, required, optional, switches = {
        "list": ([], [], ["limit"], []),
        "create": (["name"], ["node-id", "accelerator-type", "runtime-version"], ["labels"], ["spot"]),
        "describe": (["name"], ["format"], [], []),
        "delete": (["name"], [], [], ["force"]),
        "scp": (["source", "name"], ["worker"], ["scp-flag"], ["recurse"]),
        "ssh": (["name"], ["worker", "command"], ["ssh-flag"], []),
    }[verb]
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for name in positionals:
        parser.add_argument(name)
    for name in ["project", "zone", *required, *optional]:
        parser.add_argument(f"--{name}", required=name not in optional)
    for name in ["quiet", *switches]:
        parser.add_argument(f"--{name}", action="store_true")
    return verb, parser.parse_args(argv[4:])


def list_home_directories(directory):
    return [directory / f"w{worker}" for worker in range(WORKER_COUNT)]


def kill_job(home):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError, ValueError):
        os.killpg(int((home / "sae-jax-job/pid").read_text()), signal.SIGKILL)


def run_ssh(cloud, directory, command):
    """Return the workers' stdout. Each login ends with SIGHUP, which only a detached job survives."""
    output = b""
    for home in list_home_directories(directory):
        env = {"HOME": str(home), "PATH": os.environ["PATH"], "FAKE_CLOUD": str(cloud)}
        login = subprocess.Popen(
            ["bash", "-c", command], cwd=home, env=env, stdout=subprocess.PIPE, start_new_session=True
        )
        output += login.communicate()[0]
        with contextlib.suppress(ProcessLookupError):
            os.killpg(login.pid, signal.SIGHUP)
        if login.returncode:
            sys.exit(login.returncode)
    return output


def record_call(cloud, verb, argv):
    """Logs the call and returns its planned fault."""
    log = cloud / "calls.jsonl"
    call_index = sum(json.loads(line)[3] == verb for line in log.read_text().splitlines())
    with log.open("a") as file:
        print(json.dumps(argv), file=file)
    faults = json.loads((cloud / "faults.json").read_text()).get(verb, [])
    return faults[call_index] if call_index < len(faults) else None


def main(argv):
    # Like gcloud, die on Ctrl-C even when started with the signal ignored.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    cloud = Path(os.environ["FAKE_CLOUD"])
    verb, args = parse_arguments(argv)
    fault = record_call(cloud, verb, argv)
    if fault == "error":
        sys.exit("ERROR: UNAVAILABLE: try again")
    if fault == "slow":
        (cloud / f"in-{verb}").touch()
        time.sleep(0.3)
    if verb == "list":
        return

    directory = cloud / "slices" / args.name.rstrip(":")
    state_file = directory / "state"
    if verb == "create":
        assert args.node_id == args.name
        for home in list_home_directories(directory):
            home.mkdir(parents=True)
        state_file.write_text("FAILED" if fault == "no capacity" else "WAITING_FOR_RESOURCES")
        sys.exit("ERROR: the connection was reset" if fault == "no reply" else 0)
    if not directory.exists():
        sys.exit(f"ERROR: NOT_FOUND: {args.name} was not found")

    if (cloud / "preempt").exists():
        (cloud / "preempt").unlink()
        state_file.write_text("SUSPENDING")
        for home in list_home_directories(directory):
            kill_job(home)
    state = state_file.read_text()

    if verb == "describe":
        fields = {
            "value(state.state)": state,
            "value(state.stateInitiator)": "USER" if (cloud / "by-hand").exists() else "SERVICE",
            "value(state.failedData.error.message)": "no capacity",
        }
        print(fields[args.format])
        state_file.write_text(NEXT_STATE.get(state, state))
    elif verb == "delete":
        if state in ("PROVISIONING", "SUSPENDING") or (state == "ACTIVE" and not args.force):
            sys.exit(f"ERROR: FAILED_PRECONDITION: cannot delete in state {state}")
        for home in list_home_directories(directory):
            kill_job(home)
        directory.rename(cloud / "deleted" / directory.name)
    elif state != "ACTIVE":
        sys.exit(255)
    elif verb == "scp":
        assert args.worker == "all"
        assert args.recurse
        for home in list_home_directories(directory):
            shutil.copytree(args.source, home / Path(args.source).name, dirs_exist_ok=True)
    else:
        assert args.worker == "all"
        output = run_ssh(cloud, directory, args.command)
        if fault == "no reply":
            sys.exit(255)
        sys.stdout.buffer.write(output)


if __name__ == "__main__":
    main(sys.argv[1:])
