"""Targets with the register files of other processors, whose code runs on this one: LLVM splits their vectors.

They test the schedules that such a processor would get, though not its instructions.
"""

from dataclasses import astuple

import pytest

from tensorweld.backends.cpu.math_instructions import MathPrinter
from tensorweld.backends.cpu.targets import host_target, runnable_levels
from tensorweld.ir.target import Target


class Wide(Target):
    vector_bytes, vector_registers = 64, 32


class ArmLike(Target):
    vector_bytes, vector_registers = 16, 32


class WideWithBfloat16(Wide):
    multiplies_bfloat16 = True


def simulated(kind):
    return kind(*astuple(runnable_levels().get("x86-64-v3", host_target())))


def _print_add_pair_products(self, value):
    total, *words = value.operands
    floats, integers = (f"<{value.type.lanes} x {element}>" for element in ("float", "i32"))
    result = self.name(total)
    for opcode, operand in (("and", -1 << 16), ("shl", 16)):
        bits = [self.assign(f"{opcode} {self.typed(word)}, splat (i32 {operand})") for word in words]
        left, right = (self.assign(f"bitcast {integers} {each} to {floats}") for each in bits)
        result = self.assign(f"fadd {floats} {result}, {self.assign(f'fmul {floats} {left}, {right}')}")
    return result


def use(monkeypatch: pytest.MonkeyPatch, kind):
    """Have `tensorweld.compile` compile for it."""
    monkeypatch.setattr("tensorweld.program.current_target", lambda: simulated(kind))
    monkeypatch.setattr(MathPrinter, "print_add_pair_products", _print_add_pair_products)
