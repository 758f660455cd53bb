"""Activation functions. Each passes a NaN on, unless its definition says otherwise."""

from __future__ import annotations

import math

from tensorweld.ir.builder import GraphBuilder, Operand
from tensorweld.ir.dtypes import FLOAT64, FLOATS
from tensorweld.ir.graph import Node
from tensorweld.ops.arithmetic import clip_to_numbers, square
from tensorweld.ops.common import scaled, widened


def _below_zero(builder: GraphBuilder, x: Node, negative: Node) -> Node:
    return builder.apply("select", builder.apply("less", x, 0), negative, x)


def relu(builder: GraphBuilder, x: Node) -> Node:
    return builder.apply("max", x, 0)


def parametric_relu(builder: GraphBuilder, x: Node, slope: Operand) -> Node:
    return _below_zero(builder, x, builder.apply("mul", x, slope))


@widened
def leaky_relu(builder: GraphBuilder, x: Node, *, alpha: float) -> Node:
    return parametric_relu(builder, x, alpha)


@widened
def thresholded_relu(builder: GraphBuilder, x: Node, *, alpha: float) -> Node:
    """A NaN is not above the threshold, and gives 0."""
    return builder.apply("select", builder.apply("less", alpha, x), x, 0)


@widened
def elu(builder: GraphBuilder, x: Node, *, alpha: float, gamma: float = 1.0) -> Node:
    """With `gamma`, this is SELU."""
    return scaled(builder, _below_zero(builder, x, scaled(builder, builder.apply("expm1", x), alpha)), gamma)


@widened
def celu(builder: GraphBuilder, x: Node, *, alpha: float) -> Node:
    return _below_zero(builder, x, scaled(builder, builder.apply("expm1", builder.apply("div", x, alpha)), alpha))


@widened
def gelu(builder: GraphBuilder, x: Node, *, approximate: str) -> Node:
    if approximate == "none":
        return builder.apply("mul", x, builder.apply("normal_cdf", x))
    # (1 + tanh(z)) / 2 is sigmoid(2 * z), which does not cancel.
    slope = 2 * math.sqrt(2 / math.pi)
    factor = builder.apply("add", builder.apply("mul", square(builder, x), slope * 0.044715), slope)
    return builder.apply("mul", x, builder.apply("sigmoid", builder.apply("mul", x, factor)))


@widened
def geglu(builder: GraphBuilder, gate: Node, value: Node, *, approximate: str) -> Node:
    return builder.apply("mul", gelu(builder, gate, approximate=approximate), value)


@widened
def swish(builder: GraphBuilder, x: Node, *, alpha: float) -> Node:
    return builder.apply("mul", x, builder.apply("sigmoid", scaled(builder, x, alpha)))


@widened
def swiglu(builder: GraphBuilder, gate: Node, value: Node, *, alpha: float) -> Node:
    return builder.apply("mul", swish(builder, gate, alpha=alpha), value)


@widened
def hard_sigmoid(builder: GraphBuilder, x: Node, *, alpha: float, beta: float) -> Node:
    return clip_to_numbers(builder, builder.apply("add", scaled(builder, x, alpha), beta), low=0, high=1)


@widened
def hard_swish(builder: GraphBuilder, x: Node) -> Node:
    return builder.apply("mul", x, hard_sigmoid(builder, x, alpha=1 / 6, beta=0.5))


@widened
def softplus(builder: GraphBuilder, x: Node) -> Node:
    decay = builder.apply("exp", builder.apply("neg", builder.apply("abs", x)))
    return builder.apply("add", relu(builder, x), builder.apply("log1p", decay))


@widened
def softsign(builder: GraphBuilder, x: Node) -> Node:
    return builder.apply("div", x, builder.apply("add", builder.apply("abs", x), 1))


@widened
def mish(builder: GraphBuilder, x: Node) -> Node:
    """tanh(log(1 + e)) is n / (n + 2) with n = e * (e + 2). From x = 20 on that is 1, in float64 too."""
    growth = builder.apply("exp", builder.apply("min", x, 20))
    rise = builder.apply("mul", growth, builder.apply("add", growth, 2))
    return builder.apply("mul", x, builder.apply("div", rise, builder.apply("add", rise, 2)))


@widened
def shrink(builder: GraphBuilder, x: Node, *, bias: float, threshold: float) -> Node:
    """A NaN is beyond neither threshold, and gives 0."""
    x = x if x.dtype in FLOATS else builder.cast(x, FLOAT64)
    upper = builder.apply("select", builder.apply("less", threshold, x), builder.apply("sub", x, bias), 0)
    return builder.apply("select", builder.apply("less", x, -threshold), builder.apply("add", x, bias), upper)
