"""Lowers any kernel as a loop nest: maps, stencils, and row and column reductions."""

from __future__ import annotations

from collections.abc import Sequence

from tensorweld.ir.dtypes import compute_type
from tensorweld.ir.kernel import Kernel
from tensorweld.ir.scalar import Scalar
from tensorweld.ir.symbolic import Size, ceil_div, flatten, nonnegative, product, round_up, row_major_strides
from tensorweld.ir.target import Target
from tensorweld.lower.accumulators import LONGEST_CHAIN, Accumulator, loses_precision
from tensorweld.lower.emitter import Emitter
from tensorweld.lower.frame import Frame, Lowered
from tensorweld.lower.loops import points, traverse, vectors, whole
from tensorweld.lower.maps import emit_map
from tensorweld.lower.schedule import NestSchedule, Traversal
from tensorweld.lower.stages import Stage, stages_of, worth_keeping


def task_grid(schedule: NestSchedule) -> list[Size]:
    return [ceil_div(axis.extent, block) for axis, block in zip(schedule.outer.order, schedule.blocks, strict=True)]


def lower_nest(name: str, kernel: Kernel, schedule: NestSchedule, target: Target) -> Lowered:
    frame = Frame(name, kernel, target)
    emitter, stages = Emitter(frame), stages_of(kernel)
    with frame.tasks([emitter.index(count) for count in task_grid(schedule)]) as task:
        spans = {
            axis: whole(emitter, axis).block(number * block, block)
            for axis, block, number in zip(schedule.outer.order, schedule.blocks, task, strict=True)
        }
        if not stages:
            emit_map(emitter, kernel.stores, schedule.outer, spans, streaming=schedule.streaming)
        else:
            orders = [traversal.order for traversal in schedule.stages]
            kept = worth_keeping(stages, orders) if schedule.keep_rows else [[] for _ in stages]
            for row in traverse(emitter, schedule.outer, spans, [store.value for store in kernel.stores]):
                for stage, traversal, values in zip(stages, schedule.stages, kept, strict=True):
                    _emit_stage(row, stage, traversal, values, streaming=schedule.streaming)
    return frame.finish()


def _emit_stage(row: Emitter, stage: Stage, traversal: Traversal, kept: Sequence[Scalar], *, streaming: bool) -> None:
    """Run one stage for a row, and tell `row` its results and where it left the values in `kept`."""
    if not stage.axes:
        row.store_all(stage.stores, streaming=streaming)
        return
    builder, (*others, last) = row.builder, traversal.order
    across, width = traversal.vector is not None, traversal.lanes * traversal.unroll
    # Rows in scratch have room for a whole vector past their end, so that no access to them needs a mask.
    extents = [*(axis.extent for axis in others), round_up(last.extent, traversal.lanes) + traversal.lanes]
    offset = flatten(traversal.order, row_major_strides(extents))
    places = {}
    for scalar in kept:
        start = row.frame.reserve(product(extents) * compute_type(scalar.dtype).itemsize)
        places[scalar] = builder.offset(row.frame.scratch, row.index(start)), offset
    steps = product(extents[:-1]) * (last.extent // width + (traversal.unroll if across else 0))
    long = not nonnegative(LONGEST_CHAIN - steps) and any(map(loses_precision, stage.reductions))
    lanes = (width, traversal.lanes) if across else (row.width, row.width)
    accumulators = [Accumulator(builder, each, *lanes, across=across, long=long) for each in stage.reductions]
    for line in points(row, others, {}):
        span = whole(line, last)
        for block in span.blocks(LONGEST_CHAIN * width) if long else [span]:
            for body in vectors(line, traversal, block, stage.roots) if across else points(line, [last], {last: block}):
                for scalar, (pointer, _) in places.items():
                    value = body.value(scalar).spread(body.width)
                    builder.store(body.address(pointer, offset, value.dtype), value)
                for accumulator in accumulators:
                    accumulator.add(body)
                body.store_all(stage.stores, streaming=streaming)
            for accumulator in accumulators:
                accumulator.flush()
    row.known.update((accumulator.reduction, accumulator.result()) for accumulator in accumulators)
    row.staged = row.staged | places
