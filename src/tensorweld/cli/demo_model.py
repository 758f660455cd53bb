"""The model of `tensorweld demo`: a transformer block, spelled out in ONNX as exporters write it."""

from __future__ import annotations

import numpy as np
import onnx
import onnx.numpy_helper
import onnx.parser

WIDTH, HEADS, HIDDEN = 384, 12, 1536

_TEXT = f"""
<ir_version: 9, opset_import: ["" : 17]>
transformer_block (float[batch, tokens, {WIDTH}] x) => (float[batch, tokens, {WIDTH}] y)
<
    int64[4] by_head = {{0, 0, {HEADS}, {WIDTH // HEADS}}}, int64[3] joined = {{0, 0, {WIDTH}}},
    float scale = {{{(WIDTH // HEADS) ** -0.5}}}, float root_two = {{{2**0.5}}}, float one = {{1}}, float half = {{0.5}}
>
{{
    normal = LayerNormalization(x, first_gain, first_shift)
    query_product = MatMul(normal, query_weight)
    query = Add(query_product, query_bias)
    query_split = Reshape(query, by_head)
    query_heads = Transpose<perm = [0, 2, 1, 3]>(query_split)
    key_product = MatMul(normal, key_weight)
    key = Add(key_product, key_bias)
    key_split = Reshape(key, by_head)
    key_heads = Transpose<perm = [0, 2, 3, 1]>(key_split)
    value_product = MatMul(normal, value_weight)
    value = Add(value_product, value_bias)
    value_split = Reshape(value, by_head)
    value_heads = Transpose<perm = [0, 2, 1, 3]>(value_split)
    scores = MatMul(query_heads, key_heads)
    scaled = Mul(scores, scale)
    attention = Softmax<axis = -1>(scaled)
    context_heads = MatMul(attention, value_heads)
    context_split = Transpose<perm = [0, 2, 1, 3]>(context_heads)
    context = Reshape(context_split, joined)
    mixed_product = MatMul(context, mixed_weight)
    mixed = Add(mixed_product, mixed_bias)
    attended = Add(x, mixed)

    renormal = LayerNormalization(attended, second_gain, second_shift)
    up_product = MatMul(renormal, up_weight)
    up = Add(up_product, up_bias)
    narrowed = Div(up, root_two)
    odd = Erf(narrowed)
    gate = Add(odd, one)
    gated = Mul(up, gate)
    activated = Mul(gated, half)
    down_product = MatMul(activated, down_weight)
    down = Add(down_product, down_bias)
    y = Add(attended, down)
}}
"""


def transformer_block() -> onnx.ModelProto:
    """One encoder layer of MiniLM's size, with seeded random weights and a symbolic batch and length."""
    model = onnx.parser.parse_model(_TEXT)
    generator = np.random.default_rng(0)

    def add(name: str, shape: tuple[int, ...], spread: float, centre: float = 0) -> None:
        array = generator.normal(centre, spread, shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))

    for norm in ("first", "second"):
        add(f"{norm}_gain", (WIDTH,), 0.1, centre=1)
        add(f"{norm}_shift", (WIDTH,), 0.1)
    layers = dict.fromkeys(("query", "key", "value", "mixed"), (WIDTH, WIDTH))
    for layer, (rows, columns) in (layers | {"up": (WIDTH, HIDDEN), "down": (HIDDEN, WIDTH)}).items():
        add(f"{layer}_weight", (rows, columns), rows**-0.5)
        add(f"{layer}_bias", (columns,), 0.1)
    for node in model.graph.node:
        node.name = node.output[0]
    return model
