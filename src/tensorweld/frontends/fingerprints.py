"""A digest of what a user's Python function does, for the model cache's key."""

from __future__ import annotations

import dis
import sys
import uuid
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType

import numpy as np
import xxhash

# What these define is taken to keep its meaning.
_LIBRARIES = frozenset(
    {"builtins", "functools", "itertools", "math", "operator", "numpy", "ml_dtypes", "onnx", "tensorweld"}
)
_PLAIN = (type(None), type(...), bool, int, float, complex, str, bytes, range)


def function_digest(function: Callable[..., object]) -> str:
    """It covers the code, and by their present values the defaults, variables and functions that the code names.

    Whatever cannot be described so makes the digest differ each time, so that no stale plan is ever found.
    """
    return xxhash.xxh3_128_hexdigest(ascii((sys.version, *_describe(function, {}))).encode())


def _is_library(module: object) -> bool:
    return isinstance(module, str) and module.partition(".")[0] in _LIBRARIES and "random" not in module


def _describe(value: object, seen: dict[int, int]) -> Iterator[object]:
    """`seen` numbers the functions and containers met so far, which may hold themselves."""
    yield type(value).__name__
    if type(value) in _PLAIN or isinstance(value, np.dtype | np.ufunc):
        yield repr(value)
    elif isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        yield str(value.dtype), value.shape, xxhash.xxh3_128_hexdigest(value.tobytes())
    elif isinstance(value, ModuleType) and _is_library(value.__name__):
        yield value.__name__
    elif _is_library_callable(value):
        yield value.__module__, getattr(value, "__qualname__", None)
    elif id(value) in seen:
        yield seen[id(value)]
    elif (parts := _parts(value)) is None:
        yield uuid.uuid4().hex
    else:
        if isinstance(value, FunctionType | list | dict):
            seen[id(value)] = len(seen)
        yield len(parts)
        for part in parts:
            yield from _describe(part, seen)


def _is_library_callable(value: object) -> bool:
    if isinstance(value, FunctionType):
        # A wrapper takes the module's name from what it wraps, but not its globals.
        return value.__closure__ is None and _is_library(value.__globals__.get("__name__"))
    return isinstance(value, type | BuiltinFunctionType) and _is_library(value.__module__)


def _parts(value: object) -> list[object] | None:
    if isinstance(value, tuple | list):
        return list(value)
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, CodeType):
        imported = [step.argval for step in dis.get_instructions(value) if step.opname == "IMPORT_NAME"]
        described = value.co_code, value.co_consts, value.co_names, value.co_varnames, value.co_exceptiontable
        return [*described, value.co_argcount, value.co_flags] if all(map(_is_library, imported)) else None
    if isinstance(value, FunctionType):
        try:
            cells = tuple(cell.cell_contents for cell in value.__closure__ or ())
        except ValueError:  # A variable that has no value yet.
            return None
        named = tuple(value.__globals__.get(name) for name in _global_names(value.__code__))
        defaults = tuple((value.__kwdefaults__ or {}).items())
        return [value.__code__, value.__defaults__, defaults, cells, named, tuple(vars(value).items())]
    return None


def _global_names(code: CodeType) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _global_names(constant)
