"""The ops whose result has a length that depends on data, as function bodies.

Each computes the length as a tensor and hands it to a `Slice` or a `Range`, where it becomes a symbolic size.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

from onnx import FunctionProto, TensorProto, TypeProto, parser

from tensorweld.frontends.onnx.steps import Step
from tensorweld.frontends.onnx.tensors import NATIVE_TYPES
from tensorweld.frontends.onnx.value_types import dimensions
from tensorweld.frontends.values import KnownValues
from tensorweld.ir.dtypes import FLOAT32, FLOAT64, FLOATS, INT32, INT64
from tensorweld.ir.graph import Elementwise, Node, View
from tensorweld.ops.indexing import arithmetic_range

DATA_SIZED = ("Compress", "NonZero")

# Up to here, float32 holds every whole number.
_EXACT = 1 << 24

_CONSTANTS = """
    zero = Constant<value_int = 0>()
    one = Constant<value_int = 1>()
    first = Constant<value_ints = [0]>()
    all = Constant<value_ints = [-1]>()"""

# `positions` are those of the true elements of `mask`. The others move behind them, so no two go to one place.
_POSITIONS = """
    flat = Reshape(mask, all)
    marks = Cast<to = 7>(flat)
    count = ReduceSum(marks)
    before = CumSum<exclusive = 1>(marks, zero)
    length = Size(flat)
    own = Range(zero, length, one)
    skipped = Sub(own, before)
    behind = Add(count, skipped)
    places = Where(flat, before, behind)
    moved = ScatterElements(own, places, own)
    positions = Slice(moved, first, count)"""

_RANGE = """(start, limit, delta) => (y) {{ {constants}
    span = Sub(limit, start)
    wide_span = Cast<to = 11>(span)
    wide_delta = Cast<to = 11>(delta)
    steps = Div(wide_span, wide_delta)
    whole = Ceil(steps)
    count = Cast<to = 7>(whole)
    positions = Range(zero, count, one)
    counter = Cast<to = {precision}>(positions)
    step = Cast<to = {precision}>(delta)
    origin = Cast<to = {precision}>(start)
    offsets = Mul(counter, step)
    values = Add(offsets, origin)
    y = CastLike(values, start) }}"""


def own_function(step: Step, operands: Sequence[TypeProto]) -> FunctionProto | None:
    """The body for operands of these types, whose ranks are known."""
    if not operands:
        return None
    element = operands[0].tensor_type.elem_type
    if step.op == "NonZero":
        return _parsed(_non_zero(len(dimensions(operands[0]) or ())))
    if step.op == "Compress" and isinstance(axis := step.attributes.get("axis"), int | None):
        taken = f"Gather<axis = {axis}>(x, positions)" if axis is not None else "Gather(row, positions)"
        return _parsed(f"(x, mask) => (y) {{ {_CONSTANTS} {_POSITIONS} row = Reshape(x, all) y = {taken} }}")
    if step.op == "Range" and NATIVE_TYPES.get(element) in FLOATS:
        precision = TensorProto.DOUBLE if element == TensorProto.DOUBLE else TensorProto.FLOAT
        return _parsed(_RANGE.format(constants=_CONSTANTS, precision=precision))
    return None


def whole_range(known: KnownValues, start: Node, limit: Node, delta: Node) -> Node | None:
    """A range of floats that counts up to a size, as the range of integers that it is. The size stays symbolic."""
    source = limit
    while isinstance(source.op, View) and source.op.padding is None:
        source = source.inputs[0]
    if source.op != Elementwise("cast") or source.inputs[0].dtype not in (INT32, INT64):
        return None
    if limit.dtype not in (FLOAT32, FLOAT64) or any(
        n.size != 1 or n.dtype != limit.dtype for n in (start, source, limit, delta)
    ):
        return None
    (first,), (step,) = (known.elements(node, symbolic=False) for node in (start, delta))
    if not (first.is_integer() and step.is_integer() and 0 <= first <= _EXACT and 0 < step <= _EXACT):
        return None
    builder, (size,) = known.builder, known.elements(source.inputs[0], symbolic=True)
    if not builder.shapes.at_least(_EXACT, size):
        return None
    counter = arithmetic_range(builder, start=int(first), limit=size, delta=int(step), dtype=INT64)
    return builder.cast(counter, limit.dtype)


def _non_zero(rank: int) -> str:
    lines = [_CONSTANTS, "mask = Cast<to = 9>(x)", _POSITIONS, f"rest{max(rank, 1)} = Unsqueeze(positions, first)"]
    for axis in range(rank - 1, 0, -1):
        lines += [
            f"size{axis} = Shape<start = {axis}, end = {axis + 1}>(x)",
            f"row{axis} = Mod(rest{axis + 1}, size{axis})",
            f"rest{axis} = Div(rest{axis + 1}, size{axis})",
        ]
    rows = ", ".join(["rest1", *(f"row{axis}" for axis in range(1, rank))])
    # A scalar has no axis, and so its result has no row.
    lines.append(f"y = Concat<axis = 0>({rows})" if rank else "y = Slice(rest1, first, first)")
    return f"(x) => (y) {{ {' '.join(lines)} }}"


@cache
def _parsed(text: str) -> FunctionProto:
    return parser.parse_function(f'<domain: "tensorweld", opset_import: ["" : 18]> body {text}')
