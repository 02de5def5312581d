"""From a preset or file, and overrides by dotted key, to a validated config."""

import dataclasses
import itertools
import os
import runpy
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Any

import pydantic
from pydantic.fields import FieldInfo

from sae_jax.config.schema import Config
from sae_jax.errors import UserError, find_nearest, get_first_line


def list_keys(config_class: type) -> dict[str, FieldInfo]:
    """Every key of a config class, in dotted form."""
    keys: dict[str, FieldInfo] = {}
    fields: dict[str, Any] = {}
    # Only the class that declares a field has its docstring.
    for declaring_class in reversed(config_class.__mro__[:-1]):
        fields = {**vars(declaring_class)["__pydantic_fields__"], **fields}
    for name, field in fields.items():
        if isinstance(field.annotation, type) and dataclasses.is_dataclass(field.annotation):
            keys |= {f"{name}.{key}": inner for key, inner in list_keys(field.annotation).items()}
        else:
            keys[name] = field
    return keys


def flatten_keys(tree: Mapping[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        if isinstance(value, Mapping):
            flat |= {f"{name}.{key}": inner for key, inner in flatten_keys(value).items()}
        else:
            flat[name] = value
    return flat


def get_values(config: Config) -> dict[str, Any]:
    return flatten_keys(dataclasses.asdict(config))


def build_config[C: Config](config_class: type[C], values: Mapping[str, Any]) -> C:
    valid_keys = list_keys(config_class)
    tree: dict[str, Any] = {key.partition(".")[0]: {} for key in valid_keys if "." in key}
    for key, value in values.items():
        if key not in valid_keys:
            raise UserError(f"unknown key {key}; did you mean {find_nearest(key, valid_keys)}?")
        group, _, name = key.rpartition(".")
        parent = tree[group] if group else tree
        parent[name] = os.fspath(value) if isinstance(value, os.PathLike) else value
    try:
        return pydantic.TypeAdapter(config_class).validate_python(tree)
    except pydantic.ValidationError as error:
        raise UserError(_format_validation_error(error.errors()[0])) from error


def update_config[C: Config](config: C, values: Mapping[str, Any]) -> C:
    return build_config(type(config), {**get_values(config), **values})


def convert_config[C: Config](config_class: type[C], config: Config, values: Mapping[str, Any]) -> C:
    """Build a `config_class` from the keys that it shares with `config`, overridden by `values`."""
    valid_keys = list_keys(config_class)
    return build_config(
        config_class,
        {**{key: value for key, value in get_values(config).items() if key in valid_keys}, **values},
    )


def with_defaults[C: Config](config: C, defaults: Mapping[str, Any]) -> C:
    """Apply `defaults` to the keys whose value is None."""
    current = get_values(config)
    return update_config(config, {key: value for key, value in defaults.items() if current[key] is None})


def require_resolved[T](value: T | None) -> T:
    """Assert that a config value's default has been resolved, and return the value."""
    assert value is not None
    return value


def list_presets() -> dict[str, Path]:
    directory = Path(str(resources.files("sae_jax.presets")))
    return {path.stem: path for path in sorted(directory.glob("[!_]*.py"))}


def load_config[C: Config](
    config_class: type[C], source: str | None = None, overrides: Mapping[str, Any] | None = None
) -> C:
    """`source` is a preset's name, or a Python file whose `get_config()` returns a ConfigDict or a dict."""
    values = _read_config_file(source) if source else {}
    # One file serves several commands, so ignore the keys that belong to other commands.
    other_keys = {key for other in _list_config_classes(Config) for key in list_keys(other)} - list_keys(
        config_class
    ).keys()
    return build_config(
        config_class, {**{key: values[key] for key in values if key not in other_keys}, **(overrides or {})}
    )


def _list_config_classes(base: type) -> list[type]:
    children: list[type] = base.__subclasses__()
    return [base, *(config_class for child in children for config_class in _list_config_classes(child))]


def _read_config_file(source: str) -> dict[str, Any]:
    path = Path(source) if os.path.isfile(source) else list_presets().get(source)
    if path is None:
        raise UserError(f"--config={source} is neither a file nor a preset ({', '.join(list_presets())})")
    try:
        config = runpy.run_path(str(path))["get_config"]()
        return flatten_keys(config if isinstance(config, Mapping) else config.to_dict())
    except Exception as error:
        cause = f"{type(error).__name__}: {get_first_line(error)}"
        raise UserError(f"{path} must be Python whose get_config() returns a ConfigDict ({cause})") from error


def _is_key(part: str) -> bool:
    return part.isidentifier() and part not in ("int", "str", "float")


def _format_validation_error(error: Any) -> str:
    # The rest of the location names the branch of a union that was tried.
    key = ".".join(itertools.takewhile(_is_key, map(str, error["loc"][:2])))
    if error["type"] == "missing":
        return f"set --config.{key}"
    if error["type"] == "value_error":
        return str(error["ctx"]["error"])
    return f"{key} is {error['input']!r}: {error['msg'][0].lower()}{error['msg'][1:]}"
