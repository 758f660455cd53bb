"""exp, expm1 and sigmoid.

Intel processors take over a hundred cycles to produce a subnormal number, and a masked softmax is full of
hugely negative arguments, so results far below the normal range become zero without being computed.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from tensorweld.ir.dtypes import FLOAT32
from tensorweld.ir.loop_builder import Value
from tensorweld.lower.math import coefficients
from tensorweld.lower.math.floats import (
    at_least,
    at_most,
    bits_of,
    copysign,
    format_of,
    lookup,
    multiply_add,
    polynomial,
)

_LN2 = math.log(2)
# The lowest float32 whose exponential is normal.
_LOWEST_NORMAL_ARGUMENT = -87.33654


def exp(x: Value) -> Value:
    if not _has_tables(x):
        return exp_of_sum(x, None, coefficients.EXP[x.dtype.name])
    # No clamp is needed: the quadratic is positive everywhere, and "scale" turns even a NaN into infinity
    # when its exponent is infinite.
    exponent, entry, rest = _tabulated(x, 1)
    return x.builder.select(x < _LOWEST_NORMAL_ARGUMENT, 0.0, _scale(entry * rest, exponent))


def exp_of_sum(x: Value, correction: Value | None, terms: Sequence[float]) -> Value:
    """exp(x + correction), where the correction is tiny. `terms` approximate (exp(r) - 1) / r."""
    remainder, power, excess = _reduce(x, -format_of(x).bias * _LN2)
    if correction is not None:
        remainder = remainder + correction
    mantissa = polynomial(remainder, (1.0, *terms))
    return multiply_add(mantissa, excess, mantissa) * power


def expm1(x: Value) -> Value:
    result, excess = _expm1_and_excess(x)
    return copysign(multiply_add(result, excess, result), x)


def moderate_expm1(x: Value) -> Value:
    """expm1 of an argument that is nowhere near overflow. A zero may lose its sign."""
    return _expm1_and_excess(x)[0]


def sigmoid(x: Value) -> Value:
    builder = x.builder
    if not _has_tables(x):
        return 1.0 / (exp(-x) + 1.0)
    # From 18 on the result is 1.
    exponent, entry, rest = _tabulated(at_most(x, 18.0), -1)
    divisor = multiply_add(_scale(entry, exponent), rest, 1.0)
    vanishes = x < _LOWEST_NORMAL_ARGUMENT
    # One Newton step takes the estimate from 14 bits to 28.
    estimate = builder.select(vanishes, 0.0, builder.emit("reciprocal_estimate", [divisor], x.type))
    return builder.select(vanishes, 0.0, multiply_add(multiply_add(-divisor, estimate, 1.0), estimate, estimate))


def _expm1_and_excess(x: Value) -> tuple[Value, Value]:
    remainder, power, excess = _reduce(x, -(format_of(x).mantissa_bits + 3) * _LN2)
    curve = remainder * polynomial(remainder, coefficients.EXPM1[x.dtype.name])
    return multiply_add(power, multiply_add(curve, remainder, remainder), power - 1.0), excess


def _reduce(x: Value, lowest: float) -> tuple[Value, Value, Value]:
    """Split x, or `lowest` if that is more, so that exp(x) = exp(remainder) * power * (1 + excess).

    The excess is 0, or 1 where the whole power of two would overflow though the result may not.
    """
    layout = format_of(x)
    x = at_least(at_most(x, (layout.bias + 1.25) * _LN2), lowest)
    shifter = layout.shifter + layout.bias
    shifted = multiply_add(x, 1 / _LN2, shifter)
    exponent = shifted - shifter
    high, low = coefficients.LN2[x.dtype.name]
    remainder = multiply_add(exponent, -low, multiply_add(exponent, -high, x))
    limited = at_most(shifted, shifter + layout.bias)
    return remainder, (bits_of(limited) << layout.mantissa_bits).bitcast(x.dtype), shifted - limited


def _has_tables(x: Value) -> bool:
    return x.dtype == FLOAT32 and x.builder.target.has_avx512


def _tabulated(x: Value, sign: int) -> tuple[Value, Value, Value]:
    """Split so that exp(sign * x) = 2 ** floor(exponent) * entry * rest."""
    shifter = format_of(x).shifter / len(coefficients.EXP_TABLE)
    shifted = multiply_add(x, sign / _LN2, shifter)
    exponent = shifted - shifter
    high, low = coefficients.LN2["float32"]
    remainder = multiply_add(exponent, -sign * low, multiply_add(exponent, -sign * high, x))
    linear, quadratic = coefficients.EXP_BETWEEN_ENTRIES
    rest = polynomial(remainder, (1.0, sign * linear, quadratic))
    return exponent, lookup(coefficients.EXP_TABLE, bits_of(shifted)), rest


def _scale(x: Value, exponent: Value) -> Value:
    return x.builder.emit("scale", [x, exponent], x.type)
