"""Answers that inference engines are known to get wrong, each in every setting that takes another path."""

import itertools
from dataclasses import dataclass, field

import numpy as np
import onnx
import pytest
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal
from text_models import floats, parse

import tensorweld

LARGE = 200_000


@dataclass
class Case:
    """`nodes` compute y. A list is float32. The harness stacks copies of each tensor along a new first axis.

    Scalars and `fixed` operands are not stacked. `stretches` says that the last axis may be repeated too.
    With no tolerance the answer is exact, down to the sign of a zero.
    """

    nodes: str
    operands: dict
    expected: object
    fixed: dict = field(default_factory=dict)
    stretches: bool = True
    rtol: float = 0
    atol: float = 0
    opset: int = 20


def rigid(*arguments, **options):
    return Case(*arguments, stretches=False, **options)


def i64(*values):
    return np.array(values, np.int64)


LAST = {"axes": i64(-1)}
GRID = np.linspace(-30, -10, 2001, dtype=np.float32)
SEVENS = np.float32([7 * (position in (3, 40, 99)) for position in range(100)])
EQUAL = np.float32([3, 7, 41, 47, 55, 1e-38, 1e-44, 3e38, -0.1])
FAR = [-100, -14, 12, 100]
DIVISION = {"x": np.int32([-7, 7, -7]), "d": np.int32([2, -2, -2])}
ATTEND = """keys = Transpose<perm = [0, 2, 1]>(x) scores = MatMul(x, keys) masked = Add(scores, mask)
    weights = Softmax(masked) y = MatMul(weights, values)"""


def attention(hidden, answer):
    operands = {"x": np.zeros((3, 4), np.float32), "mask": [[0] * 3, [hidden] * 3, [0] * 3], "values": [[1], [2], [3]]}
    return rigid(ATTEND, operands, [[2], [answer], [2]], rtol=1e-6)


def sliced(start, end, step, expected):
    fixed = {"start": i64(start), "end": i64(end), **LAST, "step": i64(step)}
    return rigid("y = Slice(x, start, end, axes, step)", {"x": [0, 1, 2, 3, 4, 5]}, expected, fixed)


def resized(mode, coordinates, expected, nearest="round_prefer_floor"):
    attributes = f'mode = "{mode}", coordinate_transformation_mode = "{coordinates}", nearest_mode = "{nearest}"'
    nodes = f"y = Resize<axes = [-1], {attributes}>(x, , , sizes)"
    return rigid(nodes, {"x": [10, 20, 30, 40]}, expected, {"sizes": i64(2)})


def hazardous_division(dtype, op, expected):
    lowest = np.iinfo(dtype).min
    operands = {"x": np.array([7, 0, lowest], dtype), "d": np.array([0, 0, -1], dtype)}
    return Case(f"y = {op}(x, d)", operands, np.array([0, 0, lowest * expected], dtype))


CASES = {
    "min": Case("y = Min(x, five)", {"x": [nan, 2, 9], "five": 5}, [nan, 2, 5]),
    "min swapped": Case("y = Min(five, x)", {"x": [nan, 2, 9], "five": 5}, [nan, 2, 5]),
    "max": Case("y = Max(x, five)", {"x": [nan, 2, 9], "five": 5}, [nan, 5, 9]),
    "max swapped": Case("y = Max(five, x)", {"x": [nan, 2, 9], "five": 5}, [nan, 5, 9]),
    "relu": Case("y = Relu(x)", {"x": [nan, -2, 9]}, [nan, 0, 9]),
    "clip": Case("y = Clip(x, low, high)", {"x": [nan, 2, 9], "low": 3, "high": 5}, [nan, 3, 5]),
    "maximum with a NaN": Case(
        "y = ReduceMax<keepdims = 0>(x, axes)", {"x": np.where(np.eye(19), nan, 1).tolist()}, [nan] * 19, LAST, False
    ),
    "sigmoid's tail": Case("y = Sigmoid(x)", {"x": GRID}, (1 / (1 + np.exp(-GRID.astype(float)))).tolist(), rtol=5e-7),
    "gelu": Case("y = Gelu(x)", {"x": FAR}, [0, 0, 12, 100], atol=1e-40),
    "gelu by tanh": Case('y = Gelu<approximate = "tanh">(x)', {"x": FAR}, [0, 0, 12, 100], atol=1e-40),
    "times zero": Case("y = Mul(x, zero)", {"x": [inf, nan, -2], "zero": 0}, [nan, nan, -0.0]),
    "no contraction": Case(
        "left = Mul(x, b) right = Mul(c, d) y = Sub(left, right)", {name: [4097] * 2 for name in "xbcd"}, [0, 0]
    ),
    "softmax of huge scores": rigid("s = Mul(x, k) y = Softmax(s)", {"x": [3e10, 1e10, 2e10], "k": 0.3}, [1, 0, 0]),
    "equal quotient": Case("y = Div(x, d)", {"x": EQUAL, "d": EQUAL}, [1] * len(EQUAL)),
    "through float16": Case("h = Cast<to = 10>(x) y = Cast<to = 1>(h)", {"x": [1e-10, 70000, 1.0004]}, [0, inf, 1]),
    "through int32": Case("i = Cast<to = 6>(x) y = Cast<to = 1>(i)", {"x": [2.7, -2.7]}, [2, -2]),
    "layer norm far from zero": Case(
        "width = Shape<start = -1>(x) gain = Expand(one, width) y = LayerNormalization(x, gain)",
        {"x": [30000, 30001, 30002, 30003], "one": 1},
        [-1.3416, -0.4472, 0.4472, 1.3416],
        atol=1e-4,
    ),
    "float16 RMS norm": rigid(
        "y = RMSNormalization(x, gain)",
        {"x": np.full(64, 4000, np.float16)},
        np.ones(64, np.float16),
        {"gain": np.ones(64, np.float16)},
        opset=23,
    ),
    "query masked by -inf": attention(-inf, nan),
    "query masked by -1e9": attention(-1e9, 2),
    "over the row's maximum": Case("top = ReduceMax(x, axes) y = Div(x, top)", {"x": [1, 2, 4]}, [0.25, 0.5, 1], LAST),
    "over the whole maximum": Case("top = ReduceMax(x) y = Div(x, top)", {"x": [1, 2, 4]}, [0.25, 0.5, 1]),
    "first argmax": rigid("y = ArgMax<axis = -1>(x)", {"x": SEVENS}, i64(3)),
    "last argmax": rigid("y = ArgMax<axis = -1, select_last_index = 1>(x)", {"x": SEVENS}, i64(99)),
    "argmax of NaN": rigid("y = ArgMax<axis = -1>(x)", {"x": [1, nan, 9, nan]}, i64(1)),
    "floor division": Case("r = Mod(x, d) whole = Sub(x, r) y = Div(whole, d)", DIVISION, np.int32([-4, -4, 3])),
    "truncated division": Case("y = Div(x, d)", DIVISION, np.int32([-3, -3, 3])),
    "mod": Case("y = Mod(x, d)", DIVISION, np.int32([1, -1, -1])),
    "fmod": Case("y = Mod<fmod = 1>(x, d)", DIVISION, np.int32([-1, 1, -1])),
    "int32 division that traps": hazardous_division(np.int32, "Div", 1),
    "int64 division that traps": hazardous_division(np.int64, "Div", 1),
    "int32 mod that traps": hazardous_division(np.int32, "Mod", 0),
    "int64 fmod that traps": hazardous_division(np.int64, "Mod<fmod = 1>", 0),
    "integer power": Case("y = Pow(x, n)", {"x": i64(3, -3), "n": np.int64(39)}, i64(3**39, -(3**39))),
    "integer matmul": rigid(
        "y = MatMulInteger(x, w)",
        {"x": np.full((1, 64), 255, np.uint8)},
        np.int32([[2072640]]),
        {"w": np.full((64, 1), 127, np.int8)},
    ),
    "relu before quantising": Case(
        "r = Relu(x) q = QuantizeLinear(r, scale, zero) y = DequantizeLinear(q, scale, zero)",
        {"x": [-2, 1], "scale": 0.5, "zero": np.int8(0)},
        [0, 1],
    ),
    "gather from the end": rigid("y = Gather<axis = -1>(x, i)", {"x": [10, 20, 30]}, [30], {"i": i64(-1)}),
    "sum of nothing": rigid("y = ReduceSum<keepdims = 0>(x, axes)", {"x": [[], []]}, [0, 0], LAST),
    "product of nothing": rigid(
        "p = MatMul(x, w) y = Add(p, bias)",
        {"x": [[], []]},
        [[1, 2, 3]] * 2,
        {"w": np.zeros((0, 3), np.float32), "bias": [1, 2, 3]},
    ),
    "slice reversed": sliced(-1, -(2**63), -1, [5, 4, 3, 2, 1, 0]),
    "slice stepping back": sliced(4, 0, -2, [4, 2]),
    "slice back to -1": sliced(5, -1, -1, []),
    "resize preferring floor": resized("nearest", "half_pixel", [10, 30]),
    "resize preferring ceil": resized("nearest", "half_pixel", [20, 40], "round_prefer_ceil"),
    "resize by half pixels": resized("linear", "half_pixel", [15, 35]),
    "resize with aligned corners": resized("linear", "align_corners", [10, 40]),
    "resize asymmetric": resized("linear", "asymmetric", [10, 30]),
    "softmax at opset 11": rigid("y = Softmax(x)", {"x": [[0] * 3] * 2}, [[1 / 6] * 3] * 2, opset=11, rtol=1e-7),
    "softmax at opset 13": rigid("y = Softmax(x)", {"x": [[0] * 3] * 2}, [[1 / 3] * 3] * 2, opset=13, rtol=1e-7),
}

# Which operands are constants, how large they are, and whether the first comes from a matmul.
SETTINGS = list(itertools.product(("none", "later", "all"), ("tiny", "large"), ("alone", "epilogue")))


def as_array(value):
    return np.asarray(value, getattr(value, "dtype", np.float32))


def declared(name, array):
    dtype = onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(array.dtype)).lower()
    return f"{dtype}{list(array.shape) if array.ndim else ''} {name}"


def build(case, constants, size, place):
    """The case's model in one setting, its inputs and the right answer."""
    stretch = 9 if size == "large" and case.stretches else 1
    copies = LARGE // (max(as_array(case.operands["x"]).size, 1) * stretch) + 1 if size == "large" else 1

    def stacked(value):
        array = as_array(value)
        return np.tile(array, (copies, *[1] * (array.ndim - 1), stretch)) if array.ndim else array

    operands = {name: stacked(value) for name, value in case.operands.items()}
    operands |= {name: as_array(value) for name, value in case.fixed.items()}
    variable = {"none": list(operands), "later": ["x"], "all": []}[constants]
    feeds = {name: operands.pop(name) for name in variable}
    nodes = case.nodes
    if place == "epilogue":
        # x becomes itself times a product that is exactly 1, which keeps NaNs, infinities and signs in place.
        home = feeds if "x" in feeds else operands
        x = home["plain"] = home.pop("x")
        feeds["halves"] = np.full((*x.shape[:-1], 2), 0.5, np.float32)
        operands["ones"] = np.ones((2, x.shape[-1]), np.float32)
        element = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
        nodes = f"product = MatMul(halves, ones) unit = Cast<to = {element}>(product) x = Mul(unit, plain) {nodes}"
    expected = stacked(case.expected)
    inputs = ", ".join(declared(name, array) for name, array in feeds.items())
    return parse(f"({inputs}) => ({declared('y', expected)}) {{ {nodes} }}", case.opset, **operands), feeds, expected


@pytest.mark.parametrize("setting", SETTINGS, ids="-".join)
@pytest.mark.parametrize("name", CASES)
def test_case(name, setting):
    case = CASES[name]
    model, feeds, expected = build(case, *setting)
    (found,) = tensorweld.compile(model, threads=1)(**feeds)
    assert_allclose(found, expected, rtol=case.rtol, atol=case.atol, strict=True)
    if not case.rtol and not case.atol:
        assert_array_equal(np.signbit(found[expected == 0]), np.signbit(expected[expected == 0]))
    if "large" in setting:
        assert tensorweld.compile(model, threads=3)(**feeds)[0].tobytes() == found.tobytes()


@pytest.mark.parametrize("axis", [0, 1])
def test_a_nan_in_any_position_of_any_length_is_the_maximum(axis):
    graph = "(float[a, b] x) => (float[c] y) { y = ReduceMax<keepdims = 0>(x, axes) }"
    program = tensorweld.compile(parse(graph, axes=i64(axis)))
    for length in range(1, 71):
        x = np.where(np.eye(length + 1, length), np.float32(nan), np.float32(1))
        assert_array_equal(program(x if axis else x.T)[0], [nan] * length + [1])


@pytest.mark.parametrize("constant", [False, True])
def test_an_index_past_the_end_is_an_error(constant):
    operands = {"table": np.float32([10, 20, 30]), "i": i64(3)}
    inputs = "" if constant else "float[3] table, int64[1] i"
    model = parse(f"({inputs}) => (float[1] y) {{ y = Gather(table, i) }}", **operands if constant else {})
    with pytest.raises(tensorweld.Error, match="Gather"):
        tensorweld.compile(model)(**{} if constant else operands)


@pytest.mark.parametrize("side", [2, 20])
@pytest.mark.parametrize("permutation", list(itertools.permutations(range(3))), ids=str)
def test_a_scaled_transpose_before_a_matmul(permutation, side):
    x, w = floats(side, side, side), floats(side, side, side, seed=1)
    cube = f"float[{side}, {side}, {side}]"
    graph = f"""({cube} x, {cube} w) => ({cube} left, {cube} right, {cube} packed) {{
        turned = Transpose<perm = {list(permutation)}>(x) scaled = Mul(turned, k)
        left = MatMul(scaled, w) right = MatMul(w, scaled) packed = MatMul(scaled, constant) }}"""
    outputs = tensorweld.compile(parse(graph, k=np.float32(0.3), constant=w))(x, w)
    scaled = x.transpose(permutation).astype(float) * np.float32(0.3)
    for found, expected in zip(outputs, (scaled @ w, w @ scaled, scaled @ w), strict=True):
        assert_allclose(found, expected, atol=5e-6)


def test_long_sums_and_dot_products_stay_accurate():
    x = np.random.default_rng(0).random(1 << 24, np.float32)
    graph = "(float[n] x) => (float sum, float dot) { sum = ReduceSum<keepdims = 0>(x) dot = MatMul(x, x) }"
    expected = [x.sum(dtype=float), np.square(x, dtype=float).sum()]
    for model in (parse(graph), parse(graph.replace("[n]", f"[{x.size}]"))):
        one, several = (tensorweld.compile(model, threads=threads)(x) for threads in (1, 3))
        assert_allclose(one, expected, rtol=1e-5)
        assert_array_equal(one, several)
