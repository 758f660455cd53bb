"""A graph-kernel fusion compiler: ONNX models as generated vector code in one native call."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tensorweld.errors import Error
    from tensorweld.program import Program, compile
    from tensorweld.runtime.cache import stats
    from tensorweld.session import (
        ExecutionMode,
        GraphOptimizationLevel,
        InferenceSession,
        SessionOptions,
        get_available_providers,
    )

__version__ = "0.1.0"

__all__ = [
    "Error",
    "ExecutionMode",
    "GraphOptimizationLevel",
    "InferenceSession",
    "Program",
    "SessionOptions",
    "__version__",
    "compile",
    "get_available_providers",
    "stats",
]


def __getattr__(name: str) -> object:
    """Public names load on first use, so that a lower layer can be imported without those above it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    homes = {"Error": "errors", "Program": "program", "compile": "program", "stats": "runtime.cache"}
    return getattr(import_module(f"{__name__}.{homes.get(name, 'session')}"), name)
