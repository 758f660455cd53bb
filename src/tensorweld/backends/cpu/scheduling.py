"""The CPU back end's face: a kernel goes in, and comes out with its schedule, its launch geometry and its packings."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from tensorweld.backends.cpu.microkernel import Tile
from tensorweld.backends.cpu.nest_schedules import schedule_nest
from tensorweld.backends.cpu.packing import pack_panels, pack_strided
from tensorweld.backends.cpu.product_schedules import ProductSchedule, find_product, schedule_product
from tensorweld.backends.cpu.products import lower_product
from tensorweld.ir.axes import coalesced, renamed
from tensorweld.ir.kernel import Kernel
from tensorweld.ir.shapes import ShapeEnvironment
from tensorweld.ir.symbolic import Size, product
from tensorweld.ir.target import Target
from tensorweld.lower.frame import Lowered
from tensorweld.lower.nest import lower_nest, task_grid
from tensorweld.lower.schedule import NestSchedule


@dataclass(frozen=True, eq=False)
class Scheduled:
    """`packings` run once, at load; each writes the buffer of `kernel` that has the name of its own result."""

    kernel: Kernel
    schedule: NestSchedule | ProductSchedule
    tasks: Size
    work: Size
    packings: tuple[Scheduled, ...] = ()
    tiles: tuple[Tile, ...] = ()


def schedule(kernel: Kernel, shapes: ShapeEnvironment, target: Target, *, runs_once: bool = False) -> Scheduled:
    """`runs_once` says that packing its weights could not pay."""
    packings: list[Kernel] = []

    def packed() -> tuple[Scheduled, ...]:
        return tuple(schedule(renamed(coalesced(each)), shapes, target, runs_once=True) for each in packings)

    if found := find_product(kernel, shapes, target):
        chosen, work = schedule_product(kernel, found, shapes, target)
        if chosen.pack_right is None:
            kernel, packings = pack_panels(kernel, found, chosen.width)
        tiles = tuple(chosen.tiles(target.lanes(found.dtype)))
        return Scheduled(kernel, chosen, product(chosen.grid(found)), work, packed(), tiles)
    form, nest, work = schedule_nest(kernel, shapes, target, repacked=not runs_once)
    vector = nest.outer.vector or next((stage.vector for stage in nest.stages if stage.vector), None)
    if vector is not None and not runs_once:
        kernel, packings = pack_strided(kernel, vector)
        if packings:
            form, nest, work = schedule_nest(kernel, shapes, target)
    return Scheduled(form, nest, product(task_grid(nest)), work, packed())


def lower(name: str, scheduled: Scheduled, target: Target, tile_names: Mapping[Tile, str]) -> Lowered:
    if isinstance(scheduled.schedule, ProductSchedule):
        return lower_product(name, scheduled.kernel, scheduled.schedule, target, tile_names)
    return lower_nest(name, scheduled.kernel, scheduled.schedule, target)
