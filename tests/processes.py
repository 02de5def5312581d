"""Subprocesses for the resume and multi-host tests. They connect over loopback."""

import contextlib
import multiprocessing
import os
import resource
import socket
import sys
import time
from pathlib import Path

# Forked from a server that has done the imports, a process starts in a fraction of the time.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["sae_jax.cli", "sae_jax.commands.train"])
TIMEOUT_SECONDS = 240


def _run_cli(argv, environment, log, max_file_bytes):
    import jax

    from sae_jax import cli

    os.environ.update(environment)
    jax.config.update("jax_num_cpu_devices", int(environment["DEVICES"]))
    with open(log, "w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    if max_file_bytes:
        jax.config.update("jax_enable_compilation_cache", False)
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))
    sys.argv[1:] = argv
    try:
        cli.launch()
    finally:
        Path(log).with_suffix(".peak").write_text(str(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss))
        # A forked process skips the exit handlers.
        jax.distributed.shutdown()


class Host:
    def __init__(self, argv, environment, log, max_file_bytes):
        self._log = log
        self.process = _CONTEXT.Process(target=_run_cli, args=(argv, environment, log, max_file_bytes))
        self.process.start()

    def status(self):
        self.process.join(TIMEOUT_SECONDS)
        return self.process.exitcode

    def output(self):
        return Path(self._log).read_text()


@contextlib.contextmanager
def hosts(argv, directory, count=1, devices=1, max_file_bytes=None):
    """Starts the command on each host. Any process still running on exit is killed with SIGKILL."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
    started_hosts = []
    for index in range(count):
        environment = {"DEVICES": str(devices)}
        if count > 1:
            environment |= {
                "JAX_COORDINATOR_ADDRESS": address,
                "JAX_NUM_PROCESSES": str(count),
                "JAX_PROCESS_ID": str(index),
            }
        started_hosts.append(Host(argv, environment, directory / f"host{index}.log", max_file_bytes))
    try:
        yield started_hosts
    finally:
        for host in started_hosts:
            host.process.kill()
            host.process.join()


def finish(argv, directory, **host_options):
    """Run the command to completion, and return each host's output."""
    with hosts(argv, directory, **host_options) as running_hosts:
        for host in running_hosts:
            assert host.status() == 0, host.output()
        return [host.output() for host in running_hosts]


def wait_for(condition, host):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert host.process.is_alive(), host.output()
        assert time.monotonic() < deadline
        time.sleep(0.002)


def checkpoint_names(output_directory):
    return os.listdir(output_directory / "checkpoints") if (output_directory / "checkpoints").exists() else []


def last_checkpoint(output_directory):
    return max((int(name) for name in checkpoint_names(output_directory) if name.isdigit()), default=0)
