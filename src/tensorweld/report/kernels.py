"""What users see of a program's kernels, and of why their ops did or did not fuse."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import xxhash

from tensorweld.fusion.kernels import FusedKernel, Tensor
from tensorweld.fusion.layout import row_major
from tensorweld.ir.build_info import BuildInfo, TensorInfo
from tensorweld.ir.graph import Contraction, Node
from tensorweld.link.objects import Code


@dataclass(frozen=True)
class KernelReport:
    """One kernel of a call. `ops` are the names of the user's nodes that it computes."""

    name: str
    ops: tuple[str, ...]
    build_info: BuildInfo


def _tensor_info(tensor: Tensor) -> TensorInfo:
    shape = tensor.node.shape
    return TensorInfo(tensor.dtype, shape, "plain" if tensor.layout == row_major(shape) else str(tensor.layout))


def build_info(fused: FusedKernel) -> BuildInfo:
    group, kernel = fused.group, fused.kernel
    if group.contraction is not None:
        fusion_type = "convolution" if group.contraction.origin.op.startswith("Conv") else "matmul"
    elif kernel.reductions:
        fusion_type = "reduce"
    else:
        fusion_type = "broadcast" if any(load.axes < set(kernel.axes) for load in kernel.loads) else "elementwise"
    return BuildInfo(
        "generated",
        "dynamic shape" if kernel.symbols else "static",
        "cpu",
        "matrix" if any(isinstance(node.op, Contraction) for node in group.members) else "vector",
        fusion_type,
        tuple(map(_tensor_info, fused.reads)),
        tuple(map(_tensor_info, fused.writes)),
    )


def report_step(step: Sequence[FusedKernel], codes: Mapping[FusedKernel, Code]) -> KernelReport:
    """Kernels that parallel fusion packed together count as one."""
    ops = tuple(dict.fromkeys(origin.name for fused in step for origin in fused.group.origins))
    infos = [build_info(fused) for fused in step]
    if len(step) == 1:
        return KernelReport(codes[step[0]].name, ops, infos[0])
    digest = xxhash.xxh3_64_hexdigest(" ".join(codes[fused].name for fused in step).encode())
    whole = replace(
        max(infos, key=lambda info: (info.core_type == "matrix", info.fusion_type == "reduce")),
        op_type=min(info.op_type for info in infos),
        inputs=tuple(tensor for info in infos for tensor in info.inputs),
        outputs=tuple(tensor for info in infos for tensor in info.outputs),
    )
    return KernelReport(f"Fused_Parallel{len(step)}_{digest}", ops, whole)


def explain(
    steps: Sequence[Sequence[FusedKernel]],
    setup: Sequence[FusedKernel],
    codes: Mapping[FusedKernel, Code],
    reasons: Mapping[Node, str],
) -> str:
    ops = {origin for step in steps for fused in step for origin in fused.group.origins}
    lines = [f"{_counted(len(ops), 'op')} in {_counted(len(steps), 'kernel')}."]

    def describe(fused: FusedKernel, indent: str) -> None:
        scheduled = codes[fused].scheduled
        lines.append(f"{indent}ops: {', '.join(map(str, fused.group.origins))}")
        lines.append(f"{indent}build: {build_info(fused)}")
        lines.append(f"{indent}schedule: {scheduled.schedule.family}; tasks: {scheduled.tasks}")
        lines.extend(f"{indent}stores the result of {node.origin}: {reasons[node]}" for node in fused.group.stores)

    for number, step in enumerate(steps, 1):
        lines += ["", f"Kernel {number}: {report_step(step, codes).name}"]
        for fused in step:
            if len(step) > 1:
                lines.append(f"  in parallel: {codes[fused].name}")
            describe(fused, "  " if len(step) == 1 else "    ")
    for fused in setup:
        lines += ["", f"Once, at load: {codes[fused].name}"]
        describe(fused, "  ")
    return "\n".join([*lines, ""])


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
