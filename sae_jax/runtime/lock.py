"""An exclusive lock on an output directory. A dead process's lock does not block a resume."""

import contextlib
import threading
import time
import uuid
from collections.abc import Iterator

import filelock
from etils import epath

from sae_jax.errors import UserError
from sae_jax.runtime.files import is_remote

HEARTBEAT_SECONDS = 10.0


def lock_directory(directory: epath.Path) -> contextlib.AbstractContextManager[None]:
    directory.mkdir(parents=True, exist_ok=True)
    return (_hold_lease if is_remote(directory) else _hold_file_lock)(directory / ".lock")


@contextlib.contextmanager
def _hold_file_lock(path: epath.Path) -> Iterator[None]:
    """Hold a file lock, which the kernel releases if the process dies."""
    try:
        lock = filelock.FileLock(path).acquire(blocking=False)
    except filelock.Timeout:
        raise _make_in_use_error(path) from None
    with lock:
        yield


@contextlib.contextmanager
def _hold_lease(path: epath.Path) -> Iterator[None]:
    """Hold a lease by rewriting `path` periodically, since buckets have no locks. No clocks are compared."""

    def has_changed_after(seconds: float, token: str) -> bool:
        time.sleep(seconds)
        return path.exists() and path.read_text() != token

    def renew_lease() -> str:
        path.write_text(token := uuid.uuid4().hex)
        return token

    def run_heartbeat() -> None:
        while not released.wait(HEARTBEAT_SECONDS):
            # The lease lasts three heartbeats, so one failed write is tolerated.
            with contextlib.suppress(OSError):
                renew_lease()

    if path.exists() and has_changed_after(3 * HEARTBEAT_SECONDS, path.read_text()):
        raise _make_in_use_error(path)
    # If two runs start together, the last writer gets the lease.
    if has_changed_after(HEARTBEAT_SECONDS / 3, renew_lease()):
        raise _make_in_use_error(path)
    released = threading.Event()
    heartbeat = threading.Thread(target=run_heartbeat, daemon=True)
    heartbeat.start()
    try:
        yield
    finally:
        released.set()
        heartbeat.join()
        path.unlink(missing_ok=True)


def _make_in_use_error(path: epath.Path) -> UserError:
    return UserError(f"another run is using {path.parent} right now: wait for it, or choose another --out")
