"""Turns loop-level functions into object code or assembly, through LLVM."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

import llvmlite.binding as llvm

from tensorweld.backends.cpu.math_instructions import MathPrinter
from tensorweld.backends.cpu.system_instructions import SystemPrinter
from tensorweld.errors import CompileError
from tensorweld.ir.loop import Function, verify_function
from tensorweld.ir.target import Target


class _Printer(MathPrinter, SystemPrinter):
    """Knows every instruction."""


def module_text(functions: Sequence[Function], target: Target) -> str:
    declarations: dict[str, str] = {}
    bodies = []
    for function in functions:
        verify_function(function)
        bodies.append(_Printer(target, declarations).text(function))
    defined = {function.name for function in functions}
    # Without the widths, LLVM splits 512-bit vectors on processors that it tunes for 256.
    widths = '"min-legal-vector-width"="512" "prefer-vector-width"="512"'
    attributes = f'attributes #0 = {{ nounwind {widths} "tune-cpu"="{target.processor}" }}'
    declared = [text for name, text in declarations.items() if name not in defined]
    return "\n".join([f'target triple = "{target.triple}"', *bodies, *declared, attributes, ""])


@cache
def _machine(target: Target) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    features = ",".join(f"+{feature}" for feature in target.features)
    # A processor's name would switch on all that it usually has, so the name only tunes.
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu="x86-64" if target.is_x86 else "generic", features=features, opt=2, reloc="pic", codemodel="small"
    )


def _module(functions: Sequence[Function], target: Target) -> llvm.ModuleRef:
    machine = _machine(target)
    try:
        module = llvm.parse_assembly(module_text(functions, target))
        # LLVM aborts the process on an invalid module.
        module.verify()
    except RuntimeError as failure:
        raise CompileError(f"LLVM rejected {functions[0].name}: {failure}") from failure
    module.data_layout = str(machine.target_data)
    # The loop builder has already shared and hoisted values, so that LLVM's long pipelines gain nothing.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_dead_code_elimination_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=2)))
    return module


def object_code(functions: Sequence[Function], target: Target) -> bytes:
    code: bytes = _machine(target).emit_object(_module(functions, target))
    return code


def assembly(functions: Sequence[Function], target: Target) -> str:
    text: str = _machine(target).emit_assembly(_module(functions, target))
    return text
