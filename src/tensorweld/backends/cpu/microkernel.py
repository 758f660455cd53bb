"""The register tile that every matmul and convolution runs on. Kernels share it, as a function of its own."""

from __future__ import annotations

from dataclasses import dataclass

from tensorweld.ir.dtypes import INT64, DType
from tensorweld.ir.loop import INDEX, POINTER, VOID, Function, Type
from tensorweld.ir.loop_builder import LoopBuilder, Value
from tensorweld.ir.target import Target


@dataclass(frozen=True)
class Tile:
    """Up to `rows` rows by `vectors` registers, of panels whose rows are `pitch` registers long.

    Its function takes:
      rows         how many rows there are
      table        the address of each row of the left factor, for the first segment of the depth
      table_pitch  the words from one segment's addresses to the next's
      segments     how many segments to run over
      start, stop  the elements to use of each
      panel        the right factor: a row for each of those elements
      sums         the result, laid out like the panel
      accumulate   nonzero to add to what is in `sums`
      ahead, step  memory to prefetch: `prefetches` times for each element, `step` bytes further each time
    Reading through a table lets a convolution use its input in place, with padding as a row of zeros.
    """

    dtype: DType
    rows: int
    vectors: int
    pitch: int
    prefetches: int

    @property
    def name(self) -> str:
        return f"Tile_{self.dtype}_{self.rows}x{self.vectors}of{self.pitch}_{self.prefetches}"


def lower_tile(name: str, tile: Tile, target: Target) -> Function:
    parameters = [INDEX, POINTER, INDEX, INDEX, INDEX, INDEX, POINTER, POINTER, INDEX, POINTER, INDEX]
    builder = LoopBuilder(name, parameters, VOID, target)
    for rows in range(tile.rows, 0, -1):
        with builder.when(builder.parameters[0].equal(rows)):
            _multiply(builder, tile, rows)
            builder.leave()
    return builder.finish()


def _multiply(builder: LoopBuilder, tile: Tile, rows: int) -> None:
    _, table, table_pitch, segments, start, stop, panel, sums, accumulate, ahead, step = builder.parameters
    dtype, lanes = tile.dtype, builder.target.lanes(tile.dtype)
    vector = Type(dtype, lanes)
    totals = [[builder.variable(vector, 0) for _ in range(tile.vectors)] for _ in range(rows)]
    next_row, next_line = builder.variable(POINTER, panel), builder.variable(POINTER, ahead)
    with builder.loop(0, segments, nonempty=True) as segment:
        addresses = builder.offset(table, segment * table_pitch, INT64)
        lefts = [builder.load(builder.offset(addresses, row, INT64), POINTER) for row in range(rows)]
        with builder.loop(start, stop, nonempty=True) as depth:
            right = next_row.get()
            next_row.set(builder.offset(right, tile.pitch * lanes, dtype))
            rights = [builder.load(builder.offset(right, k * lanes, dtype), vector) for k in range(tile.vectors)]
            for _ in range(tile.prefetches):
                builder.prefetch(next_line.get(), level=2)
                next_line.set(builder.offset(next_line.get(), step))
            for left, line in zip(lefts, totals, strict=True):
                factor = builder.load(builder.offset(left, depth, dtype), Type(dtype))
                for total, other in zip(line, rights, strict=True):
                    total.set(builder.apply("multiply_add", factor, other, total.get()))

    def place(row: int, column: int) -> Value:
        return builder.offset(sums, (row * tile.pitch + column) * lanes, dtype)

    cells = [(place(row, k), total) for row, line in enumerate(totals) for k, total in enumerate(line)]
    with builder.when(accumulate.not_equal(0)):
        for address, total in cells:
            builder.store(address, total.get() + builder.load(address, vector))
    with builder.otherwise():
        for address, total in cells:
            builder.store(address, total.get())
