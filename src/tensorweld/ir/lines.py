"""The kernel of a scan, a scatter or a sort: in order along each line, and in parallel across lines."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import xxhash

from tensorweld.ir.kernel import Kernel, Store
from tensorweld.ir.scalar import Lookup, Rewriter, Scalar, walk
from tensorweld.ir.symbolic import atoms_of


@dataclass(frozen=True)
class LineKernel(Kernel):
    """Each point of `axes` is a line of the one buffer that it writes. Each store has one inner axis, along the line.

    The stores run one after another, and so do the steps of each. `method` says what the last store does:

    - "scan" writes its value joined with those of all earlier steps, by the scan `joiner`.
    - "scatter" has an offset that is looked up. It joins its value with what is there by the reduction `joiner`, if it
      has one.
    - "sort" has a reduction named "ascending" or "descending" for its value. Step n writes the step of that
      reduction at which its operand comes n-th.
    """

    method: Literal["scan", "scatter", "sort"]
    joiner: str | None = None

    @cached_property
    def scalars(self) -> list[Scalar]:
        return walk(root for store in self.stores for root in evaluated_by(store))

    @cached_property
    def digest(self) -> str:
        return xxhash.xxh3_128_hexdigest(f"{self.method} {self.joiner} {super().digest}".encode())

    def rewritten(self, rewriter: Rewriter) -> LineKernel:
        plain = super().rewritten(rewriter)
        return replace(self, axes=plain.axes, stores=plain.stores)

    def assignment(self, store: Store) -> str:
        return " ".join(filter(None, ["=", self.method, self.joiner])) if store is self.stores[-1] else "="


def evaluated_by(store: Store) -> list[Scalar]:
    """Its value, and those that its offset looks up."""
    return [store.value, *(atom.value for atom in atoms_of(store.offset) if isinstance(atom, Lookup))]
