"""Random graphs as compiled code, against the float64 oracle.

RANDOM_GRAPHS=5000 pytest tests/test_random_graphs.py  runs that many seeds of each test.
"""

import os

import pytest
from elf import undefined_symbols
from random_graphs import assert_close, random_flags, random_graph

from tensorweld.backends.cpu.targets import NEON, host_target, runnable_levels
from tensorweld.flags import Flags, resolve_flags
from tensorweld.link.driver import Executable
from tensorweld.ops.interpreter import interpret
from tensorweld.pipeline import compile_graph, run_passes

# A kernel that fails to compile is split with a warning, which would hide the fault here.
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def seeds(block, count):
    """Each test has graphs of its own."""
    return [block * 1_000_000 + seed for seed in range(int(os.environ.get("RANDOM_GRAPHS", count)))]


def check(seed, flags, target=None):
    builder, graph, calls = random_graph(seed)
    compiled = compile_graph(graph, builder, resolve_flags(flags), target or host_target(), 2)
    executable = Executable(compiled.plan, compiled.library, compiled.weights, threads=2, super_kernel=True)
    for arrays in calls:
        outputs = executable.run(arrays)
        assert outputs is not None, "the code refused its inputs"
        assert_close(graph, outputs, interpret(graph, arrays, widen=True))


@pytest.mark.parametrize("level", runnable_levels())
@pytest.mark.parametrize("seed", seeds(0, 40))
def test_each_processor_level(seed, level):
    check(seed, "", runnable_levels()[level])


@pytest.mark.parametrize("opt_level", range(4))
@pytest.mark.parametrize("seed", seeds(1, 25))
def test_each_opt_level(seed, opt_level):
    check(seed, f"--opt_level={opt_level}")


@pytest.mark.parametrize("seed", seeds(2, 100))
def test_random_flags(seed):
    check(seed, random_flags(seed, random_graph(seed)[1]))


@pytest.mark.parametrize("seed", seeds(3, 40))
def test_neon_code_calls_nothing_but_our_own(seed):
    builder, graph, _ = random_graph(seed)
    code = run_passes(graph, builder, Flags(), NEON).objects.code
    assert {name for each in code.values() for name in undefined_symbols(each)} <= set(code)
