"""Conversions of ONNX attributes. `TypeError` means a malformed value, and `ValueError` an unsupported one."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from tensorweld.frontends.onnx.tensors import StoredTensor, element_type
from tensorweld.ir.dtypes import FLOATS, DType

integer = operator.index


def real(value: Any) -> float:
    if not isinstance(value, int | float):
        raise TypeError("a number is needed")
    return float(value)


def flag(value: Any) -> bool:
    return integer(value) != 0


def integers(value: Any) -> tuple[int, ...]:
    return tuple(map(integer, value))


def reals(value: Any) -> tuple[float, ...]:
    return tuple(map(real, value))


def texts(value: Any) -> tuple[str, ...]:
    if not isinstance(value, list | tuple) or not all(isinstance(text, bytes | str) for text in value):
        raise TypeError("a list of strings is needed")
    return tuple(text.decode(errors="replace") if isinstance(text, bytes) else text for text in value)


def choice(*values: Hashable, meaning: Mapping[Any, Hashable] | None = None) -> Callable[[Any], Hashable]:
    """Takes one of `values` as it is, or a key of `meaning` for what that gives."""
    table = {**{value: value for value in values}, **(meaning or {})}

    def convert(value: Any) -> Hashable:
        if value not in table:
            raise ValueError(f"it must be one of {list(table)}")
        return table[value]

    return convert


def optional_type(code: int) -> DType | None:
    return element_type(code) if code else None


def float_type(code: int) -> DType:
    if element_type(code) not in FLOATS:
        raise ValueError("a floating-point type is needed")
    return element_type(code)


def optional_float_type(code: int) -> DType | None:
    return float_type(code) if code else None


def stored(value: Any) -> StoredTensor:
    if not isinstance(value, StoredTensor):
        raise TypeError("a tensor is needed")
    return value


def literal(dtype: DType) -> Callable[[Any], StoredTensor]:
    def convert(value: Any) -> StoredTensor:
        array = np.array(value, dtype)
        return StoredTensor(lambda: array, dtype, array.shape)

    return convert
