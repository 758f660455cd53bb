"""LLVM text for the instructions that the vector math uses on some targets only."""

from __future__ import annotations

from tensorweld.backends.cpu.llvm_text import FunctionPrinter


class MathPrinter(FunctionPrinter):
    """Adds a `print_<op>` method for each such instruction."""
