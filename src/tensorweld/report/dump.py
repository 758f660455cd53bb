"""Writes the files of `--dump_as_text`."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from pathlib import Path

from tensorweld.backends.cpu import codegen
from tensorweld.errors import OptionError
from tensorweld.ir.loop import Function, format_function
from tensorweld.ir.target import Target


class Dump:
    """A new numbered folder under `graph_kernel_dump/`, so that no compilation overwrites another's files."""

    def __init__(self) -> None:
        for number in itertools.count():
            self.folder = Path("graph_kernel_dump", str(number)).absolute()
            try:
                self.folder.mkdir(parents=True)
            except FileExistsError:
                continue
            except OSError as failure:
                raise self._refusal(failure) from failure
            break

    def write(self, name: str, text: str) -> None:
        try:
            (self.folder / name).write_text(text, encoding="utf-8", errors="backslashreplace")
        except OSError as failure:
            raise self._refusal(failure) from failure

    def write_code(self, functions: Mapping[str, Function], target: Target) -> None:
        """The loops, LLVM text and assembly of each kernel, made afresh so that a warm cache gives them too."""
        for name, function in functions.items():
            self.write(f"{name}.loop", format_function(function))
            self.write(f"{name}.ll", codegen.module_text([function], target))
            self.write(f"{name}.s", codegen.assembly([function], target))

    def _refusal(self, failure: OSError) -> OptionError:
        return OptionError(f"--dump_as_text cannot write to {self.folder}: {failure.strerror}. Run in another folder.")
