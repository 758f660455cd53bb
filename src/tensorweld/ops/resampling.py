"""Resizing, one axis after another. Tables of positions and weights are worked out at import.

They need the size of each resized axis as a number. Only repeating elements leaves that size symbolic.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from tensorweld.ir.builder import GraphBuilder
from tensorweld.ir.dtypes import FLOAT64, FLOATS, Array
from tensorweld.ir.graph import Node
from tensorweld.ir.symbolic import Shape, Size
from tensorweld.ops.arithmetic import fold
from tensorweld.ops.common import along, distinct_axes, require, widen
from tensorweld.ops.indexing import gather

ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda places: np.ceil(places - 0.5),
    "round_prefer_ceil": lambda places: np.floor(places + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}

# Where in an axis of `size` elements the new elements `i` lie. The exact new size, `size * scale`, may be a fraction.
ALIGNMENTS: dict[str, Callable[[Array, int, float], Array]] = {
    "half_pixel": lambda i, size, scale: (i + 0.5) / scale - 0.5,
    "half_pixel_symmetric": lambda i, size, scale: (size - len(i) / scale) / 2 + (i + 0.5) / scale - 0.5,
    "pytorch_half_pixel": lambda i, size, scale: (i + 0.5) / scale - 0.5 if len(i) > 1 else i,
    "align_corners": lambda i, size, scale: i * (size - 1) / (len(i) - 1) if len(i) > 1 else i,
    "asymmetric": lambda i, size, scale: i / scale,
    "tf_half_pixel_for_nn": lambda i, size, scale: (i + 0.5) / scale,
}
# This one spreads the new elements over a region of the axis.
CROPPING = "tf_crop_and_resize"

# With these, a whole scale repeats each element.
_REPEATING = {("asymmetric", "floor")} | {
    (alignment, rounding)
    for alignment in ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")
    for rounding in ("round_prefer_floor", "round_prefer_ceil")
}


def resize(
    builder: GraphBuilder,
    x: Node,
    *,
    region: Sequence[float] | None,
    scales: Sequence[float] | None,
    sizes: Shape | None,
    axes: Sequence[int] | None,
    mode: str,
    alignment: str,
    rounding: str,
    aspect: str,
    antialias: bool,
    exclude_outside: bool,
    cubic_coefficient: float,
    outside: float,
) -> Node:
    """By `scales` or to `sizes`.

    Only cropping reads `region`, the starts and then the ends as fractions, and gives `outside` beyond the input.
    The rounding "away" is down where an axis grows, and up where it shrinks.
    """
    chosen = distinct_axes(builder, range(x.rank) if axes is None else axes, x.rank)
    require(builder, bool(scales) != bool(sizes), "it takes either scales or sizes")
    require(builder, len(scales or sizes or ()) == len(chosen), "it needs a scale or a size for each axis")
    result = x if mode == "nearest" else widen(builder, x) if x.dtype in FLOATS else builder.cast(x, FLOAT64)
    targets = _targets(builder, [x.shape[axis] for axis in chosen], scales, sizes, aspect)
    if alignment != CROPPING or not region:
        region = [0] * len(chosen) + [1] * len(chosen)
    fitting = len(region) == 2 * len(chosen) and all(map(math.isfinite, region))
    require(builder, fitting, "its region needs a finite start and end for each axis")
    beyond = []
    for axis, (count, scale), start, end in zip(chosen, targets, region, region[len(chosen) :], strict=False):
        if scale == 1 and (start, end) == (0, 1):
            continue
        nearest = rounding if rounding != "away" else "floor" if scale > 1 else "ceil"
        if mode == "nearest" and scale.is_integer() and (alignment, nearest) in _REPEATING:
            result = _repeat(builder, result, axis, int(scale))
            continue
        size = builder.shapes.specialize(x.shape[axis])
        numbers = np.arange(builder.shapes.specialize(count), dtype=FLOAT64)
        if alignment == CROPPING:
            share = numbers / (len(numbers) - 1) if len(numbers) > 1 else numbers + 0.5
            places = (start + share * (end - start)) * (size - 1)
            beyond.append(along(builder, builder.constant((places < 0) | (places > size - 1)), axis, x.rank))
            places = places.clip(0, size - 1)
        else:
            places = ALIGNMENTS[alignment](numbers, size, scale)
        if mode == "nearest":
            result = _take(builder, result, axis, ROUNDINGS[nearest](places).clip(0, size - 1))
            continue
        radius, kernel = (1, _triangle) if mode == "linear" else (2, partial(_cubic, a=cubic_coefficient))
        narrowing = min(scale, 1) if antialias else 1
        reach = math.ceil(radius / narrowing)
        taps = np.floor(places) + np.arange(1 - reach, reach + 1)[:, None]
        weights = kernel(np.abs(taps - places) * narrowing)
        if exclude_outside:
            weights *= (taps >= 0) & (taps < size)
        result = _blend(builder, result, axis, taps.clip(0, size - 1), weights / weights.sum(0))
    if beyond:
        result = builder.apply("select", fold(builder, *beyond, name="or"), outside, result)
    if result.dtype != x.dtype and x.dtype not in FLOATS:
        result = builder.apply("round", result)
    return builder.cast(result, x.dtype)


def upsample(builder: GraphBuilder, x: Node, *, scales: Sequence[float], mode: str) -> Node:
    """Resizing as it was before it had options."""
    return resize(
        builder,
        x,
        region=None,
        scales=scales,
        sizes=None,
        axes=None,
        mode=mode,
        alignment="asymmetric",
        rounding="away",
        aspect="stretch",
        antialias=False,
        exclude_outside=False,
        cubic_coefficient=0,
        outside=0,
    )


def _targets(
    builder: GraphBuilder, old: Sequence[Size], scales: Sequence[float] | None, sizes: Shape | None, aspect: str
) -> list[tuple[Size, float]]:
    """The new size and the scale of each axis."""
    fixed = builder.shapes.specialize
    if scales:
        require(builder, all(0 < scale < math.inf for scale in scales), f"the scales {list(scales)} must be positive")
        return [
            (size * int(scale) if scale.is_integer() else math.floor(fixed(size) * scale), scale)
            for size, scale in zip(old, scales, strict=True)
        ]
    assert sizes is not None
    pairs = list(zip(sizes, old, strict=True))
    possible = all(new == size or (size != 0 and builder.shapes.at_least(new, 1)) for new, size in pairs)
    require(builder, possible, "an axis cannot be resized to or from no elements")
    ratios = [_ratio(builder, new, size) for new, size in pairs]
    if aspect == "stretch":
        return list(zip(sizes, ratios, strict=True))
    common = min(ratios) if aspect == "not_larger" else max(ratios)
    return [(math.floor(fixed(size) * common + 0.5), common) for size in old]


def _ratio(builder: GraphBuilder, new: Size, old: Size) -> float:
    whole = 1 if new == old else new // old
    if isinstance(whole, int) and new == old * whole:
        return float(whole)
    return builder.shapes.specialize(new) / builder.shapes.specialize(old)


def _triangle(distance: Array) -> Array:
    return np.where(distance < 1, 1 - distance, 0)


def _cubic(distance: Array, *, a: float) -> Array:
    """Keys' cubic convolution kernel."""
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    return np.where(distance <= 1, near, np.where(distance < 2, a * (distance - 1) * (distance - 2) ** 2, 0))


def _repeat(builder: GraphBuilder, x: Node, axis: int, times: int) -> Node:
    shape = (*x.shape[:axis], x.shape[axis] * times, *x.shape[axis + 1 :])
    return builder.view(x, shape, lambda i: (*i[:axis], i[axis] // times, *i[axis + 1 :]), covers=True)


def _take(builder: GraphBuilder, x: Node, axis: int, places: Array) -> Node:
    return gather(builder, x, builder.constant(places.astype(np.int64)), axis=axis)


def _blend(builder: GraphBuilder, x: Node, axis: int, taps: Array, weights: Array) -> Node:
    """The sum, over the rows of the tables, of the elements at `taps` times `weights`."""
    taken = [_take(builder, x, axis, places) for places in taps]
    factors = [along(builder, builder.constant(shares.astype(x.dtype)), axis, x.rank) for shares in weights]
    return fold(builder, *map(partial(builder.apply, "mul"), taken, factors), name="add")
