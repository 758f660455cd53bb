"""The ONNX ops on quantised and packed tensors."""

from __future__ import annotations

from onnx import TensorProto

from tensorweld.frontends.adapters import Attribute, Tensor
from tensorweld.frontends.onnx.attributes import choice, integer, optional_float_type, optional_type
from tensorweld.frontends.onnx.ports import (
    ANY,
    BYTES,
    CONVOLUTION,
    FLOAT,
    FLOAT8_ROUNDING,
    INTEGER,
    NUMBER,
    axis,
    composite,
    optional,
    row,
    size,
)
from tensorweld.frontends.onnx.tensors import element_type
from tensorweld.ir.dtypes import FLOAT32, INT32, UINT8, UINT32
from tensorweld.ops import packing, quantization

_LINEAR = [
    axis(1),
    Attribute("block_size", integer, 0, "block"),
    Attribute("output_dtype", optional_type, None, "dtype"),
]
_PACKED = [
    axis(-1),
    Attribute("bits", integer, None),
    Attribute("radix", integer, None),
    Attribute("group_size", integer, None, "group"),
]
_WORD = Attribute("output_type", choice(meaning={TensorProto.UINT8: UINT8, TensorProto.UINT32: UINT32}), UINT8, "dtype")
_FACTORS = [BYTES, BYTES, optional(BYTES), optional(BYTES)]
# Each factor with its scale and zero point, and then those of the result.
_SCALED_FACTORS = [BYTES, FLOAT, BYTES, BYTES, FLOAT, BYTES, FLOAT, BYTES]

QUANTIZATION_ROWS = [
    composite(
        "QuantizeLinear",
        quantization.quantize,
        [NUMBER, NUMBER, optional(INTEGER)],
        [*_LINEAR, Attribute("precision", optional_float_type, None)],
        inert=FLOAT8_ROUNDING,
    ),
    composite("DequantizeLinear", quantization.dequantize, [INTEGER, FLOAT, optional(INTEGER)], _LINEAR),
    composite("DynamicQuantizeLinear", quantization.quantize_dynamically, [Tensor(frozenset({FLOAT32}))]),
    composite("MatMulInteger", quantization.integer_matmul, _FACTORS),
    composite("ConvInteger", quantization.integer_convolution, _FACTORS, CONVOLUTION),
    composite("QLinearMatMul", quantization.quantized_matmul, _SCALED_FACTORS),
    composite(
        "QLinearConv",
        quantization.quantized_convolution,
        [*_SCALED_FACTORS, Tensor(frozenset({INT32}), "optional")],
        CONVOLUTION,
    ),
    composite("Pack", packing.pack, [Tensor(frozenset({UINT8}))], [*_PACKED, _WORD]),
    composite("Unpack", packing.unpack, [Tensor(frozenset({UINT8, UINT32})), size("count")], _PACKED),
    row("BitCast", packing.reinterpret, [ANY], [Attribute("to", element_type, to="dtype")]),
]
