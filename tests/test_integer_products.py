"""Products of 8-bit tensors run on integer dot-product instructions, and their sums are exact."""

import numpy as np
import pytest
import simulated_targets
from onnx_models import import_graph, run_reference
from text_models import floats, parse

import tensorweld
from tensorweld.backends.cpu import codegen
from tensorweld.backends.cpu.targets import NEON, X86_PROCESSORS, runnable_levels
from tensorweld.flags import Flags
from tensorweld.ir.target import Target
from tensorweld.link.options import LinkOptions
from tensorweld.pipeline import run_passes


def extremes(dtype, *shape, seed=0):
    """Mostly the ends of the range, where an instruction that saturates would."""
    info = np.iinfo(dtype)
    return np.random.default_rng(seed).choice([info.min, info.max, info.max, 3], shape).astype(dtype)


def product(rows, depth, left, w, w_zero):
    graph = f"({np.dtype(left)}[{rows},{depth}] x, {np.dtype(left)} zero) => (y) {{ y = MatMulInteger(x, w, zero, z) }}"
    return parse(graph, w=w, z=np.asarray(w_zero, w.dtype))


@pytest.mark.parametrize("level", [*runnable_levels(), "Wide"])
@pytest.mark.parametrize(
    ("rows", "depth", "left", "right", "w_zero", "stored"),
    [
        (1, 600, np.uint8, np.int8, 0, "int8"),
        (43, 530, np.uint8, np.int8, [0] * 83, "int8"),
        ("n", 64, np.int8, np.uint8, 0, "uint8"),
        (20, 1000, np.uint8, np.uint8, range(83), "int16"),
    ],
)
def test_matmul(rows, depth, left, right, w_zero, stored, level, monkeypatch):
    if level == "Wide":
        simulated_targets.use(monkeypatch, simulated_targets.Wide)
    else:
        monkeypatch.setenv("TENSORWELD_CPU", level)
    x, w = extremes(left, 17 if rows == "n" else rows, depth), extremes(right, depth, 83, seed=1)
    program = tensorweld.compile(product(rows, depth, left, w, w_zero))
    np.testing.assert_array_equal(program(x, left(5))[0], (x.astype(int) - 5) @ (w.astype(int) - w_zero))
    assert {str(t.dtype) for t in program.kernels[-1].build_info.inputs if t.layout == "packed"} == {stored}


@pytest.mark.parametrize("channels", [3, 4, 32])
def test_convolution(channels):
    model = parse(
        f"(uint8[1,{channels},13,14] x) => (y) {{ y = ConvInteger<pads=[1,1,1,1]>(x, w, zero) }}",
        w=extremes(np.int8, 20, channels, 3, 3),
        zero=np.uint8(7),
    )
    x, program = extremes(np.uint8, 1, channels, 13, 14, seed=1), tensorweld.compile(model)
    np.testing.assert_array_equal(program(x)[0], run_reference(model, {"x": x}, widen=True)[0])
    assert program.kernels[-1].build_info.core_type == ("vector" if channels % 2 else "matrix")


def test_a_dynamically_quantised_layer_passes_16_bits_to_its_product():
    model = parse(
        """(float[40,96] x) => (y) { q, scale, zero = DynamicQuantizeLinear(x) m = MatMulInteger(q, w, zero)
            f = Cast<to=1>(m) y = Mul(f, scale) }""",
        w=extremes(np.int8, 96, 50),
    )
    x, program = floats(40, 96), tensorweld.compile(model)
    np.testing.assert_array_equal(program(x)[0], run_reference(model, {"x": x}, widen=False)[0])
    assert {"int16", "int8"} <= {str(tensor.dtype) for tensor in program.kernels[-1].build_info.inputs}


@pytest.mark.parametrize(
    ("processor", "instruction"), [("haswell", "vpmaddwd"), ("znver5", "vpdpwssd"), (None, "smull")]
)
def test_the_instruction(processor, instruction):
    target = Target("x86_64-unknown-linux-gnu", processor, X86_PROCESSORS[processor]) if processor else NEON
    graph = import_graph(product(64, 256, np.uint8, extremes(np.int8, 256, 64), 0))
    functions = run_passes(*graph, Flags(), LinkOptions(), target).objects.functions
    assert instruction in codegen.assembly([f for name, f in functions.items() if name.startswith("Tile")], target)
