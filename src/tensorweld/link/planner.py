"""Plans memory and dependencies together, because reusing a slot makes its new writer wait for its old readers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from tensorweld.fusion.cluster import under_reshapes
from tensorweld.ir.graph import Graph, Input, Node
from tensorweld.ir.plan import ALIGNMENT, Launch, Place, Plan, Step, TensorType, verify_plan
from tensorweld.ir.shapes import ShapeEnvironment
from tensorweld.ir.symbolic import Size, maximum, nonnegative, round_up
from tensorweld.link.bindings import Bound, Data, Packed

# A slot is not spent on a tensor this many times smaller, which would leave the next large one without.
_MOST_WASTE = 4


def make_plan(graph: Graph, steps: Sequence[Sequence[Bound]], shapes: ShapeEnvironment) -> tuple[Plan, list[Data]]:
    """The plan, and what each of its weights must hold."""
    ends: dict[Node, Place] = {node: Place("input", k) for k, node in enumerate(graph.inputs)}
    ends |= {under_reshapes(node): Place("output", k) for k, node in enumerate(graph.outputs)}
    last_use = {data: number for number, step in enumerate(steps) for kernel in step for data in kernel.buffers}
    slots = _Slots(shapes)
    weights: list[Data] = []
    places: dict[Data, Place] = {}
    writer: dict[Data, int] = {}
    users: dict[Place, set[int]] = defaultdict(set)
    planned = []
    for number, step in enumerate(steps):
        used = dict.fromkeys(data for kernel in step for data in kernel.buffers)
        after = {writer[data] for data in used if data in writer}
        for data in (data for data in used if data not in places):
            if isinstance(data, Packed) or data.constant:
                places[data] = Place("weight", len(weights))
                weights.append(data)
            elif data.node in ends:
                places[data] = ends[data.node]
            else:
                places[data] = Place("slot", slots.take(data.node.size * data.dtype.itemsize))
                after |= users.pop(places[data], set())
        writer.update((data, number) for kernel in step for data in kernel.writes)
        for data in used:
            users[places[data]].add(number)
            if places[data].space == "slot" and last_use[data] == number:
                slots.free.append(places[data].position)
        planned.append(Step(tuple(_launch(kernel, places) for kernel in step), tuple(sorted(after))))
    plan = Plan(
        tuple(TensorType(node.op.name, node.dtype, node.shape) for node in graph.inputs if isinstance(node.op, Input)),
        tuple(TensorType(name, n.dtype, n.shape) for name, n in zip(graph.output_names, graph.outputs, strict=True)),
        shapes.guards,
        tuple(round_up(size, ALIGNMENT) for size in slots.sizes),
        tuple(planned),
    )
    verify_plan(plan, len(weights))
    return plan, weights


def _launch(kernel: Bound, places: dict[Data, Place]) -> Launch:
    code, scheduled = kernel.code, kernel.code.scheduled
    buffers = tuple(places[data] for data in kernel.buffers)
    return Launch(
        code.name, buffers, scheduled.kernel.symbols, scheduled.tasks, code.scratch_bytes, scheduled.work, kernel.ops
    )


class _Slots:
    def __init__(self, shapes: ShapeEnvironment) -> None:
        self._shapes = shapes
        self.sizes: list[Size] = []
        self.free: list[int] = []

    def take(self, size: Size) -> int:
        """The latest freed slot that fits, since it is likeliest to be in the cache; else one that can grow."""
        likely = self._shapes.hint(size)
        latest = self.free[::-1]
        fits = (k for k in latest if nonnegative(self.sizes[k] - size) and self._hint(k) <= _MOST_WASTE * likely)
        grows = (k for k in sorted(latest, key=self._hint, reverse=True) if nonnegative(size - self.sizes[k]))
        slot = next(fits, None)
        slot = next(grows, None) if slot is None else slot
        if slot is None:
            self.sizes.append(size)
            return len(self.sizes) - 1
        self.free.remove(slot)
        self.sizes[slot] = maximum(self.sizes[slot], size)
        return slot

    def _hint(self, slot: int) -> int:
        return self._shapes.hint(self.sizes[slot])
