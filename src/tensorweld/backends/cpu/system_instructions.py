"""LLVM text for what the thread pool needs: atomics, pauses and the floating-point mode."""

from __future__ import annotations

from tensorweld.backends.cpu.llvm_text import FunctionPrinter


class SystemPrinter(FunctionPrinter):
    """Adds a `print_<op>` method for each such instruction."""
