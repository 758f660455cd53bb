"""Finds the processor to compile for."""

from __future__ import annotations

import llvmlite.binding as llvm

from tensorweld.ir.target import Target

_V2 = ("sse2", "sse3", "ssse3", "sse4.1", "sse4.2", "popcnt")
_V3 = (*_V2, "avx", "avx2", "fma", "f16c", "bmi", "bmi2")
_X86_LEVELS = {
    "x86-64": ("sse2",),
    "x86-64-v2": _V2,
    "x86-64-v3": _V3,
    "x86-64-v4": (*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"),
}
NEON = Target("aarch64-unknown-linux-gnu", "generic", ("neon",))


def host_target() -> Target:
    features = tuple(sorted(name for name, present in llvm.get_host_cpu_features().items() if present))
    return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


def runnable_levels() -> dict[str, Target]:
    """The standard x86-64 levels that this processor can run; on another kind of processor, itself."""
    host = host_target()
    if not host.is_x86:
        return {host.processor: host}
    return {name: Target(host.triple, name, needs) for name, needs in _X86_LEVELS.items() if all(map(host.has, needs))}
