"""What was selected for a kernel."""

from __future__ import annotations

from dataclasses import dataclass

from tensorweld.ir.dtypes import DType
from tensorweld.ir.symbolic import Shape


@dataclass(frozen=True)
class TensorInfo:
    """`layout` is "plain" for row-major, or else the offset of element (d0, d1, ...)."""

    dtype: DType
    shape: Shape
    layout: str

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}" + ("" if self.layout == "plain" else f"@({self.layout})")


@dataclass(frozen=True)
class BuildInfo:
    """It prints on one line, and `dataclasses.replace` copies it with changes."""

    kernel_type: str
    op_type: str
    processor: str
    core_type: str
    fusion_type: str
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]

    def __str__(self) -> str:
        kind = f"{self.kernel_type} {self.op_type} {self.fusion_type} on {self.processor} {self.core_type}"
        return f"{kind}: {', '.join(map(str, self.inputs)) or 'nothing'} -> {', '.join(map(str, self.outputs))}"
