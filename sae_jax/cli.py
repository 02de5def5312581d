"""The `sae-jax` command. Nothing heavy is imported until the arguments have been checked."""

import dataclasses
import gc
import importlib
import io
import logging
import os
import signal
import sys
import textwrap
from collections.abc import Callable, Sequence
from typing import NoReturn

from absl import flags

from sae_jax.config.control import ControlConfig
from sae_jax.config.loading import get_values, list_keys, list_presets, load_config
from sae_jax.config.scan import LayerScanConfig
from sae_jax.config.schema import Config, EvaluateConfig, PlanConfig, ShardedConfig, TrainConfig
from sae_jax.config.studies import (
    AttributeConfig,
    BrowseConfig,
    CausalTestConfig,
    CrossLingualConfig,
    FindConfig,
    LanguageStudyConfig,
    SteerConfig,
)
from sae_jax.errors import TrainingInterrupted, UserError, find_nearest, get_first_line


@dataclasses.dataclass(frozen=True)
class Command:
    config: type[Config]
    summary: str


COMMANDS = {
    "train": Command(TrainConfig, "Train SAEs, then evaluate them. Run it again to resume."),
    "harvest": Command(TrainConfig, "Save a model's activations as .npy files."),
    "evaluate": Command(EvaluateConfig, "Measure SAEs on held-out data."),
    "find": Command(FindConfig, "Rank all features for a text, or for labelled texts."),
    "browse": Command(BrowseConfig, "Build a page for browsing features."),
    "steer": Command(SteerConfig, "Generate under a feature edit, beside the unedited text."),
    "cross_lingual": Command(CrossLingualConfig, "Measure which features two languages share, by layer."),
    "attribute": Command(AttributeConfig, "Find the features that make a prediction."),
    "causal_test": Command(CausalTestConfig, "Ablate and steer features or a vector, against controls."),
    "control": Command(ControlConfig, "Select sparse interventions, and judge them on six axes."),
    "layer_scan": Command(LayerScanConfig, "Find the layers whose feature groups steer a behaviour."),
    "language_study": Command(
        LanguageStudyConfig, "Go from text and pairs to the cross-lingual study's reports."
    ),
    "plan": Command(PlanConfig, "Size a training run for a TPU slice or GPUs, without the hardware."),
    "check_device": Command(ShardedConfig, "Check an accelerator's numerics against the CPU, and time it."),
}


def main(arguments: Sequence[str], prepare: Callable[[Config], None] = lambda config: None) -> int:
    """Return the exit status: 0 success, 1 failed check, 2 user error, 128 + signal number.

    `prepare` is called after the arguments are validated and before the command is imported.
    """
    try:
        return _run_command(prepare, *(arguments or ["--help"]))
    except UserError as error:
        return _report_failure(str(error), 2)
    except OSError as error:
        return _report_failure(get_first_line(error), 2)
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return _report_failure(
            f"out of memory; `sae-jax plan` shows what a run needs ({get_first_line(error)})", 2
        )
    except TrainingInterrupted as stop:
        return _report_failure(str(stop), 128 + stop.signal)
    except KeyboardInterrupt:
        return _report_failure("interrupted", 128 + signal.SIGINT)


def launch(*command: str) -> NoReturn:
    """Run the CLI and exit. This is the entry point of `sae-jax` and of the scripts in `experiments/`."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Tables may contain characters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="replace")
    status = main([*command, *sys.argv[1:]], _prepare_process)
    if status == 2 and "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized():
        # The error may be local to this host, and a clean shutdown would wait minutes for the others.
        os._exit(status)
    sys.exit(status)


def _prepare_process(config: Config) -> None:
    """Apply process-wide settings, which the Python API must not impose on its caller."""
    # At Python's default, collecting garbage slows imports and tracing.
    gc.set_threshold(50_000)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    # A user-defined `judge.function` may need transformers with PyTorch.
    if "torch" not in sys.modules and not get_values(config).get("judge.function"):
        # transformers imports PyTorch if it finds it on its own import, which takes seconds for nothing.
        sys.modules["torch"] = None  # type: ignore[assignment]
        importlib.import_module("transformers")
        del sys.modules["torch"]

    # Orbax raises a failed save for us to report, but its threads also print a traceback each.
    def report_unraisable(failure: sys.UnraisableHookArgs) -> None:
        if str(failure.exc_value) != "Event loop is closed":
            sys.__unraisablehook__(failure)

    sys.unraisablehook = report_unraisable
    logging.getLogger("absl").setLevel(logging.CRITICAL)


def _run_command(prepare: Callable[[Config], None], name: str, *arguments: str) -> int:
    if name in ("-h", "--help"):
        lines = "".join(f"\n  {name:16}{command.summary}" for name, command in COMMANDS.items())
        print(f"usage: sae-jax COMMAND --out=FOLDER [--config=PRESET] [--config.KEY=VALUE ...]\n{lines}")
        print("\n`sae-jax COMMAND --help` lists its keys.")
        return 0
    if name not in COMMANDS:
        raise UserError(f"unknown command {name}; did you mean {find_nearest(name, COMMANDS)}?")
    command = COMMANDS[name]
    values = _define_flags(command)
    if {"-h", "--help"} & set(arguments):
        print(f"sae-jax {name}: {command.summary}\n")
        for flag in values:
            print(f"--{flag}\n{textwrap.indent(textwrap.fill(values[flag].help, 90), '    ')}")
        return 0
    overrides = _parse_overrides(values, arguments)
    config = load_config(command.config, values["config"].value, overrides)
    if not values["out"].value:
        raise UserError("set --out to a directory for the results")

    prepare(config)
    from sae_jax.report.page import render_text
    from sae_jax.runtime import hosts

    hosts.join_cluster(detect=bool(values["distributed"].value))
    results = importlib.import_module(f"sae_jax.commands.{name}").run(config, values["out"].value)
    if hosts.is_first_host():
        report_path = os.path.join(values["out"].value, "report.html")
        try:
            print(f"{render_text(name, results)}\n\nReport: {report_path}", flush=True)
        except BrokenPipeError:
            # The pipe's reader, such as `head`, exited. Avoid a second error when Python flushes at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0 if results.get("passed", True) else 1


def _define_flags(command: Command) -> flags.FlagValues:
    values = flags.FlagValues()
    flags.DEFINE_string("out", None, "The directory for the results: local, or gs://.", values)
    flags.DEFINE_string("config", None, f"A Python file, or a preset: {', '.join(list_presets())}.", values)
    flags.DEFINE_bool("distributed", False, "Find the other hosts of a Cloud TPU slice.", values)
    for key, field in list_keys(command.config).items():
        help_text = field.description or ""
        if not field.is_required() and field.default is not None:
            help_text += f" Default: {field.default}."
        define = flags.DEFINE_bool if field.annotation in (bool, bool | None) else flags.DEFINE_string
        define(f"config.{key}", None, help_text, values)
    return values


def _parse_overrides(values: flags.FlagValues, arguments: Sequence[str]) -> dict[str, object]:
    try:
        _, *positional = values(["sae-jax", *arguments])
    except flags.UnrecognizedFlagError as error:
        suggestion = find_nearest(error.flagname, values)
        raise UserError(f"unknown key --{error.flagname}; did you mean --{suggestion}?") from error
    except flags.Error as error:
        raise UserError(get_first_line(error)) from error
    if positional:
        raise UserError(f"unexpected argument {positional[0]!r}; keys are set as --config.KEY=VALUE")
    overrides = {
        flag: values[flag].value for flag in values if flag.startswith("config.") and values[flag].present
    }
    return {
        flag.removeprefix("config."): None if value == "None" else value for flag, value in overrides.items()
    }


def _report_failure(message: str, status: int) -> int:
    print(f"sae-jax: {' '.join(message.splitlines())}", file=sys.stderr, flush=True)
    return status
