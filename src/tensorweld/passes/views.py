"""Recognises the plain kinds of view in an index map."""

from __future__ import annotations

from functools import lru_cache

from tensorweld.ir.graph import Node, View, coordinates
from tensorweld.ir.symbolic import Shape


def axis_map(node: Node) -> tuple[int | None, ...] | None:
    """For a view that only permutes, adds or repeats axes: where each axis of its operand goes.

    An axis of size 1 goes nowhere. Any other node gives None.
    """
    if not isinstance(node.op, View) or node.op.padding is not None:
        return None
    return _axis_map(node.op.index, node.shape, node.inputs[0].shape)


@lru_cache(maxsize=1 << 12)
def _axis_map(index: Shape, shape: Shape, source: Shape) -> tuple[int | None, ...] | None:
    positions = {axis: position for position, axis in enumerate(coordinates(shape)) if axis != 0}
    targets: list[int | None] = []
    for place, extent in zip(index, source, strict=True):
        target = positions.pop(place, None)
        if extent != 1 and (target is None or shape[target] != extent):
            return None
        targets.append(None if extent == 1 else target)
    return tuple(targets)


def is_broadcast(node: Node) -> bool:
    """Whether it is a view that keeps its operand's axes in order, and at most repeats it along new ones."""
    targets = axis_map(node)
    if targets is None:
        return False
    placed = [target for target in targets if target is not None]
    return placed == sorted(placed)
