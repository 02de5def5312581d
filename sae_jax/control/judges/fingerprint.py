"""Fingerprints a judge's function: its code, and the code and constants that it refers to."""

import contextlib
import functools
import inspect
import os
import re
import site
import sysconfig
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

import sae_jax
from sae_jax.runtime.fingerprints import fingerprint_arrays, fingerprint_file, fingerprint_values

_LIBRARY_PREFIXES = (
    *site.getsitepackages(),
    site.getusersitepackages(),
    sysconfig.get_path("stdlib"),
    *(path + os.sep for path in sae_jax.__path__),
)
_CLASS_METADATA = ("__firstlineno__", "__module__", "__doc__")


def fingerprint_function(function: Any) -> dict[str, str]:
    """Return a hash of each of the user's functions and values that `function` reaches, by its path.

    An empty container is left out: it is a cache or a log, whose later content is no input.
    """
    return {path: fingerprint_values(value) for path, value in _walk_references("judge", function, set())}


def _walk_references(path: str, value: Any, visited: set[int]) -> Iterator[tuple[str, Any]]:
    if isinstance(value, str | bytes | int | float | tuple | list | dict | set | frozenset | None):
        if value or not isinstance(value, list | dict | set):
            yield path, _describe_data(value)
    elif isinstance(value, re.Pattern | np.ndarray | np.generic):
        yield path, _describe_data(value)
    elif id(value) not in visited:
        visited.add(id(value))
        code, references = _describe_object(value)
        yield path, code
        for name, reference in references.items():
            yield from _walk_references(f"{path}.{name}", reference, visited)


def _describe_data(value: Any) -> Any:
    """Convert to JSON that is the same in every process, which rules out a set's order and an address."""
    match value:
        case str() | int() | float() | None:
            return value
        case dict():
            return sorted(fingerprint_values(_describe_data(item)) for item in value.items())
        case set() | frozenset():
            return sorted(fingerprint_values(_describe_data(item)) for item in value)
        case tuple() | list():
            return [_describe_data(item) for item in value]
        case re.Pattern():
            return [value.pattern, value.flags]
        case bytes() | np.ndarray() | np.generic():
            array = np.asarray(value)
            return _describe_data(array.tolist()) if array.dtype.hasobject else fingerprint_arrays([array])
        case types.CodeType():
            return _describe_data([value.co_code, value.co_names, value.co_consts])
    return _describe_object(value)[0]


def _describe_object(value: Any) -> tuple[Any, Mapping[str, Any]]:
    """Return the object's identity and its references. Library objects are identified by name."""
    match value:
        case functools.partial():
            return "partial", {"func": value.func, "args": value.args, **value.keywords}
        case types.MethodType():
            return "method", {"func": value.__func__, "self": value.__self__}
        case types.FunctionType() if _is_user_file(value.__code__.co_filename):
            return _read_source(value.__code__), _get_references(value)
        case types.ModuleType():
            file = getattr(value, "__file__", None)
            return fingerprint_file(file) if file and _is_user_file(file) else value.__name__, {}
        case type():
            members = {name: member for name, member in vars(value).items() if name not in _CLASS_METADATA}
            return value.__qualname__, members if _is_user_class(value) else {}
    if _is_user_class(type(value)):
        return "instance", {"class": type(value), **getattr(value, "__dict__", {})}
    name = getattr(value, "__qualname__", type(value).__qualname__)
    return name, {"wrapped": value.__wrapped__} if hasattr(value, "__wrapped__") else {}


def _read_source(code: types.CodeType) -> Any:
    """Return the source if it is available, since bytecode changes with the Python version."""
    try:
        source = inspect.getsource(code)
    except OSError:
        return _describe_data(code)
    # Several lambdas may share a line.
    return [source, _describe_data(code)] if code.co_name == "<lambda>" else source


def _get_references(function: types.FunctionType) -> dict[str, Any]:
    references = {"defaults": function.__defaults__, **(function.__kwdefaults__ or {})}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            references[name] = cell.cell_contents
    names = sorted(_list_names(function.__code__) & function.__globals__.keys())
    return references | {name: function.__globals__[name] for name in names}


def _list_names(code: types.CodeType) -> set[str]:
    nested = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    return set(code.co_names).union(*map(_list_names, nested))


def _is_user_class(cls: type) -> bool:
    methods = (member for member in vars(cls).values() if isinstance(member, types.FunctionType))
    # A dataclass's generated methods have no file.
    files = {method.__code__.co_filename for method in methods} - {"<string>"}
    return any(map(_is_user_file, files))


def _is_user_file(name: str) -> bool:
    return not name.startswith((*_LIBRARY_PREFIXES, "<frozen"))
