"""Training curves as TensorBoard event files."""

import time
from collections.abc import Mapping

from etils import epath
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.summary_pb2 import Summary

from sae_jax.runtime import files, hosts


class EventLog:
    """Writes on the first host, in the caller's thread, so that a full disk raises instead of hanging."""

    def __init__(self, directory: epath.Path) -> None:
        self._directory = directory
        self._local_directory = files.create_scratch_directory() if files.is_remote(directory) else directory
        self._writer: EventsWriter | None = None

    def write(self, step: int, scalars: Mapping[str, float]) -> None:
        if not hosts.is_first_host():
            return
        if self._writer is None:
            self._local_directory.mkdir(parents=True, exist_ok=True)
            self._writer = EventsWriter(str(self._local_directory / "events"))
        summary = Summary(
            value=[Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
        )
        self._writer.write_event(Event(wall_time=time.time(), step=step, summary=summary))
        self._writer.flush()

    def upload(self) -> None:
        """Upload each event file in full, because bucket objects cannot be appended to."""
        if self._local_directory != self._directory:
            for path in self._local_directory.iterdir():
                files.copy_file(path, self._directory / path.name)
