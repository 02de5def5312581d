"""The output directory named by `--out`: its lock, config.json, results.json and report.html."""

import contextlib
import dataclasses
import platform
import re
from collections.abc import Callable, Iterator, Mapping
from importlib import metadata
from typing import Any

import jax
from etils import epath

from sae_jax.config.loading import build_config, flatten_keys, get_values, list_keys, with_defaults
from sae_jax.config.schema import REMOVED_KERNELS, Config
from sae_jax.errors import UserError
from sae_jax.runtime import files, hosts
from sae_jax.runtime.fingerprints import fingerprint_file
from sae_jax.runtime.hardware import keep_compiled_programs
from sae_jax.runtime.lock import lock_directory

CONFIG, RESULTS, REPORT = "config.json", "results.json", "report.html"
OUTPUTS = (
    RESULTS,
    REPORT,
    "saes",
    "checkpoints",
    "activations",
    "plan.json",
    "method.txt",
    "rows.csv",
    "features.csv",
)
COMMAND_OUTPUTS = {
    # `train/` is written before config.json, and is checked as a run of its own.
    "language_study": ("prompts.jsonl", "cross_lingual", "browse", "causal_test", "steer"),
    "attribute": ("picked_on",),
    "find": ("picked_on",),
    "cross_lingual": ("picked_on",),
    "control": ("interventions",),
    "layer_scan": ("generations", "layers"),
}
FIGURE_COMMANDS = ("causal_test", "layer_scan")
FIGURE_NAME = re.compile(r"figure_[1-9]\d*\.svg", re.IGNORECASE)
"""The figures of those commands, whose count depends on the results. A file system may ignore case."""
FREE_KEYS = (
    "mesh.data",
    "mesh.model",
    "model.shard",
    "train.microbatches",
    "train.kernels",
    "train.checkpoint_every",
    "judge.parallel",
    "judge.timeout",
    "judge.retries",
    "judge.key_variable",
)
"""These change where and when work is done, and the result only by rounding."""
PACKAGES = ("sae-jax", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "transformers", "grain", "numpy")
DATA_KEYS = ("data.train", "data.held_out")
JUDGE_KEY = "the judge function"

type Fingerprints = Callable[[int], Mapping[str, Any]]
"""From a format version to the fingerprint of each input, by its config key."""


@dataclasses.dataclass(frozen=True)
class Run:
    output_directory: epath.Path
    command: str
    stored_config: dict[str, Any] | None
    """The config.json of an earlier start in `output_directory`."""

    @property
    def format_version(self) -> int:
        """A run is checked by the fingerprints of the format that it was started in."""
        return self.stored_config.get("format_version", 1) if self.stored_config else files.FORMAT_VERSION

    def reconcile_config[C: Config](self, config: C, fingerprints: Fingerprints = lambda _: {}) -> C:
        """Reject a `config` that differs from the earlier start's, and apply the defaults resolved then.

        Keys that have a fingerprint are compared by it, so a corpus may move but not change.
        """
        if self.stored_config is None:
            return config
        stored_values = get_values(read_recorded_config(type(config), self.stored_config))
        inputs = hosts.run_on_first_host(lambda: fingerprints(self.format_version))
        for key in sorted(inputs.keys() | self.stored_config["inputs"].keys()):
            if not _is_same_input(key, self.stored_config["inputs"].get(key), inputs.get(key)):
                value = f" ({stored_values[key] or 'unset'})" if key in stored_values else ""
                raise self._make_mismatch_error(f"{key} is not what it was at the first start{value}")
        fixed_values = {key: stored_values[key] for key in stored_values.keys() - FREE_KEYS}
        for key, value in get_values(config).items():
            uses_default = value is None and key in self.stored_config["resolved"]
            if key in fixed_values and key not in inputs and value != fixed_values[key] and not uses_default:
                raise self._make_mismatch_error(
                    f"{key} was {fixed_values[key]}, and is now {'unset' if value is None else value}"
                )
        return with_defaults(config, fixed_values)

    def write_config(
        self,
        requested_config: Config,
        resolved_config: Config,
        fingerprints: Fingerprints = lambda _: {},
        **extra_fields: Any,
    ) -> None:
        """Write config.json on the first start. Call it before writing any other output."""
        if self.stored_config is not None:
            return
        record = {
            "format_version": files.FORMAT_VERSION,
            "command": self.command,
            **dataclasses.asdict(resolved_config),
            "resolved": [key for key, value in get_values(requested_config).items() if value is None],
            "inputs": hosts.run_on_first_host(lambda: fingerprints(files.FORMAT_VERSION)),
            **extra_fields,
            "versions": {
                "python": platform.python_version(),
                **{name: metadata.version(name) for name in PACKAGES},
            },
            "hardware": f"{jax.device_count()} x {jax.devices()[0].device_kind}",
        }
        hosts.run_on_first_host(lambda: files.write_json(self.output_directory / CONFIG, record))

    def read_results(self) -> dict[str, Any] | None:
        """Return the content of results.json, or None if the run has not finished."""
        path = self.output_directory / RESULTS
        return hosts.run_on_first_host(lambda: files.read_json(path) if path.exists() else None)

    def finish(self, results: dict[str, Any], report: str) -> None:
        def write_outputs() -> None:
            files.write_bytes(self.output_directory / REPORT, report.encode())
            files.write_json(self.output_directory / RESULTS, results)

        hosts.run_on_first_host(write_outputs)

    def _make_mismatch_error(self, difference: str) -> UserError:
        return UserError(
            f"{self.output_directory} holds another run: {difference}. Restore that, or choose another --out"
        )


@contextlib.contextmanager
def open_run(output_path: epath.PathLike, command: str) -> Iterator[Run]:
    """Hold the output directory's lock while the command runs."""
    output_directory = files.resolve_path(output_path)
    keep_compiled_programs()
    with contextlib.ExitStack() as stack:

        def acquire_directory() -> dict[str, Any] | None:
            if output_directory.exists() and not output_directory.is_dir():
                raise UserError(f"--out must be a directory, and {output_directory} is a file")
            _read_earlier_config(output_directory, command)
            stack.enter_context(lock_directory(output_directory))
            # Read again, since another run may have begun and ended before we got the lock.
            return _read_earlier_config(output_directory, command)

        yield Run(output_directory, command, hosts.run_on_first_host(acquire_directory))


@dataclasses.dataclass(frozen=True)
class ResolvedRun(Run):
    """A run whose defaults are all known before it starts."""

    start: Callable[[], None]


@contextlib.contextmanager
def open_resolved_run(
    output_path: epath.PathLike,
    command: str,
    requested_config: Config,
    resolved_config: Config,
    tables: Mapping[str, str | None],
    get_other_fingerprints: Fingerprints,
) -> Iterator[ResolvedRun]:
    """`tables` maps config keys to the paths of input files, which are fingerprinted."""

    def compute_fingerprints(version: int) -> dict[str, Any]:
        hashes = {key: fingerprint_file(name, version) for key, name in tables.items() if name}
        return {**hashes, **get_other_fingerprints(version)}

    with open_run(output_path, command) as run:
        run.reconcile_config(requested_config, compute_fingerprints)
        yield ResolvedRun(
            run.output_directory,
            command,
            run.stored_config,
            lambda: run.write_config(requested_config, resolved_config, compute_fingerprints),
        )


def read_recorded_config[C: Config](config_class: type[C], record: Mapping[str, Any]) -> C:
    """Build the config from a config.json `record`. Keys that it lacks take their defaults."""
    values = flatten_keys(record)
    if values.get("train.kernels") in REMOVED_KERNELS:
        values["train.kernels"] = None
    return build_config(config_class, {key: values[key] for key in list_keys(config_class) if key in values})


def _is_same_input(key: str, stored_fingerprint: Any, current_fingerprint: Any) -> bool:
    if stored_fingerprint is None or current_fingerprint is None:
        return stored_fingerprint is current_fingerprint
    if key in DATA_KEYS:
        # After a corpus's fingerprint and weight comes the path of a .npy file, which may move.
        return [corpus[:2] for corpus in stored_fingerprint] == [corpus[:2] for corpus in current_fingerprint]
    # A judge's caches were empty at the first start, and so not recorded.
    return (
        stored_fingerprint.items() <= current_fingerprint.items()
        if key == JUDGE_KEY
        else stored_fingerprint == current_fingerprint
    )


def _find_existing_outputs(output_directory: epath.Path, command: str) -> list[str]:
    """Return the names in `output_directory` that `command` would overwrite."""
    names = [
        name for name in OUTPUTS + COMMAND_OUTPUTS.get(command, ()) if (output_directory / name).exists()
    ]
    if command in FIGURE_COMMANDS and output_directory.exists():
        names += sorted(path.name for path in output_directory.iterdir() if FIGURE_NAME.fullmatch(path.name))
    return names


def _read_earlier_config(output_directory: epath.Path, command: str) -> dict[str, Any] | None:
    if not (output_directory / CONFIG).exists():
        if existing_names := _find_existing_outputs(output_directory, command):
            raise UserError(
                f"{output_directory} already holds {existing_names[0]}, which is not this run's: "
                "choose another --out"
            )
        return None
    record = files.read_json(output_directory / CONFIG)
    if not isinstance(record, dict) or record.get("command") != command or "inputs" not in record:
        raise UserError(
            f"{output_directory} holds the {CONFIG} of something other than `{command}`: choose another --out"
        )
    return record
