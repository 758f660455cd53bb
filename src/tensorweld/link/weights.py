"""Prepares the weights, by running once the kernels that depend on nothing else."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from tensorweld.errors import BadIndexError
from tensorweld.ir.dtypes import Array
from tensorweld.ir.graph import Constant
from tensorweld.ir.plan import ALIGNMENT
from tensorweld.ir.symbolic import Size
from tensorweld.link.bindings import Bound, Data, Packed
from tensorweld.link.driver import run_kernel
from tensorweld.runtime.loader import Library
from tensorweld.runtime.memory import allocate


def prepare_weights(
    wanted: Sequence[Data], setup: Sequence[Bound], library: Library, threads: int | None
) -> list[Array]:
    """The bytes of each of `wanted`, end to end in one block in the order of their use.

    A model's own tensors are read one kernel at a time and dropped, so that no weight is held twice.
    """
    starts = [0, *itertools.accumulate(-(-_size_bytes(data) // ALIGNMENT) * ALIGNMENT for data in wanted)]
    block = allocate(starts[-1])
    weights = {data: block[start : start + _size_bytes(data)] for data, start in zip(wanted, starts, strict=False)}
    for data, weight in weights.items():
        if (source := _source(data)) is not None:
            weight[:] = source
    last_reader = {data: kernel for kernel in setup for data in kernel.reads}
    held = dict(weights)
    for kernel in setup:
        for data in kernel.buffers:
            if data not in held:
                source = _source(data)
                held[data] = allocate(_size_bytes(data)) if source is None else source
        scheduled = kernel.code.scheduled
        tasks, scratch_bytes, work = map(_number, (scheduled.tasks, kernel.code.scratch_bytes, scheduled.work))
        buffers = [held[data] for data in kernel.buffers]
        if run_kernel(library.address(kernel.code.name), buffers, tasks, scratch_bytes, work, threads):
            raise BadIndexError(f"An index in the model's constants is out of range, in {kernel.ops}.")
        for data in kernel.reads:
            if last_reader[data] is kernel:
                held.pop(data, None)
    return list(weights.values())


def _number(size: Size) -> int:
    assert isinstance(size, int), "a weight's size is never symbolic"
    return size


def _size_bytes(data: Data) -> int:
    return data.size_bytes if isinstance(data, Packed) else _number(data.node.size) * data.dtype.itemsize


def _source(data: Data) -> Array | None:
    """The bytes of a constant of the model; None for what a kernel computes."""
    if isinstance(data, Packed) or not isinstance(data.node.op, Constant):
        return None
    return np.require(data.node.op.read(), requirements=["C", "A"]).reshape(-1).view(np.uint8)
