"""Writes plain records as JSON and reads them back: frozen dataclasses of tuples, sizes, dtypes and JSON's own values.

Equal parts are written once, in a table, so that equal layers cost little. Reading runs no code from the text.
"""

from __future__ import annotations

import base64
import json
from collections.abc import Iterable
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np

from tensorweld.ir.dtypes import ALL
from tensorweld.ir.symbolic import Binary, Expr, FloorDiv, Max, Min, Mod, Symbol, product, total

_DTYPES = {dtype.name: dtype for dtype in ALL}


def dumps(root: object) -> bytes:
    table: dict[tuple[Any, ...], int] = {}

    def encode(value: Any) -> Any:
        """A JSON value stands for itself, and a tuple of one number for that row of the table."""
        if value is None or isinstance(value, bool | int | str):
            return value
        if isinstance(value, tuple):
            kind, parts = "tuple", value
        elif isinstance(value, np.dtype):
            kind, parts = "dtype", (value.name,)
        elif isinstance(value, bytes):
            kind, parts = "bytes", (base64.b64encode(value).decode(),)
        elif isinstance(value, Expr):
            kind = type(value).__name__
            parts = (
                (value.name,)
                if isinstance(value, Symbol)
                else value.arguments
                if isinstance(value, Binary)
                else value.terms
            )
        else:
            assert is_dataclass(value), value
            kind, parts = type(value).__name__, tuple(getattr(value, field.name) for field in fields(value))
        return (table.setdefault((kind, *map(encode, parts)), len(table)),)

    encode(root)
    return json.dumps(list(table), separators=(",", ":")).encode()


def loads(text: bytes, classes: Iterable[type]) -> Any:
    """`classes` are the dataclasses that it may hold."""
    makers: dict[str, Any] = {kind.__name__: kind for kind in (*classes, Symbol, FloorDiv, Mod, Min, Max)}
    makers |= {"tuple": lambda *parts: parts, "dtype": _DTYPES.__getitem__, "bytes": base64.b64decode}
    makers["Expr"] = lambda *terms: total(product(atoms) * factor for atoms, factor in terms)
    rows: list[Any] = []
    for kind, *parts in json.loads(text):
        rows.append(makers[kind](*(rows[part[0]] if isinstance(part, list) else part for part in parts)))
    return rows[-1]
