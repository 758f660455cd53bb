"""Reads an ONNX model, checks its structure, and imports its nodes through their adapters."""

from __future__ import annotations

import graphlib
import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import xxhash
from onnx import (
    AttributeProto,
    ModelProto,
    NodeProto,
    TensorProto,
    ValueInfoProto,
    helper,
    inliner,
)

from tensorweld.errors import Error, InputTypeError, ModelError, UnsupportedError
from tensorweld.frontends.adapters import Adapter
from tensorweld.frontends.onnx.files import ModelFile, parse_bytes, parse_file
from tensorweld.frontends.onnx.rows import NEWEST_OPSET, OLDEST_OPSET, REGISTRY
from tensorweld.frontends.onnx.tensors import StoredTensor, TensorStore, element_type
from tensorweld.frontends.values import KnownValues
from tensorweld.ir.builder import GraphBuilder
from tensorweld.ir.dtypes import Array
from tensorweld.ir.graph import Graph, Node, Origin
from tensorweld.ir.plan import TensorType
from tensorweld.ir.symbolic import Size, Symbol

_DEFAULT_DOMAINS = ("", "ai.onnx")
_UNNAMED = "the model"


def read_model(source: str | os.PathLike[str] | bytes | ModelProto) -> OnnxModel:
    """Raises for every fault that shows without knowing sizes. Weights are not read."""
    if isinstance(source, ModelProto):
        return OnnxModel(ModelFile(_UNNAMED, source))
    if isinstance(source, bytes | bytearray | memoryview):
        return OnnxModel(parse_bytes(_UNNAMED, bytes(source)))
    if not isinstance(source, str | os.PathLike):
        raise InputTypeError(f"A model is a path, ONNX bytes or a ModelProto, not {type(source).__name__}.")
    return OnnxModel(parse_file(os.fsdecode(source)))


@dataclass(frozen=True)
class _Step:
    """One of the user's nodes, ready for its adapter."""

    adapter: Adapter
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, object]


class OnnxModel:
    """A checked model. `name` is what errors call it, and `inputs` leaves the initializers out.

    `proto` is for its structure and metadata: it may lack the data of large initializers.
    """

    def __init__(self, file: ModelFile) -> None:
        self.name = name = file.name
        self.proto = proto = file.proto
        if not proto.graph.output or not proto.opset_import:
            lacking = "opset" if proto.graph.output else "graph with outputs"
            raise ModelError(f"{name}: it has no {lacking}, so it is truncated or not an ONNX model; export it again.")
        graph = self._without_functions(proto).graph
        if graph.sparse_initializer:
            raise UnsupportedError(f"{name}: sparse initializers are not supported; store them as dense ones.")
        self._store = TensorStore(name, file.path)
        self._outputs = tuple(output.name for output in graph.output)
        initializers = {tensor.name: tensor for tensor in graph.initializer}
        declared = [value for value in graph.input if value.name not in initializers]
        nodes = self._needed_nodes(graph.node, [*initializers, *(value.name for value in declared)])
        self._steps = [self._step(node, adapter) for node, adapter in zip(nodes, self._adapters(nodes), strict=True)]
        used = {*self._outputs, *(operand for step in self._steps for operand in step.inputs)}
        self._weights = {
            key: self._store.open(tensor, file.raw_data.get(key)) for key, tensor in initializers.items() if key in used
        }
        names = {dim.dim_param for value in declared for dim in value.type.tensor_type.shape.dim}
        self.inputs = tuple(self._input_type(value, names) for value in declared)

    @property
    def readers(self) -> dict[str, Callable[[], Array]]:
        """What reads each initializer that is used."""
        return {name: weight.read for name, weight in self._weights.items()}

    def digest(self) -> str:
        """A hash of all that decides its graph. It reads every weight, external ones too."""
        digest = xxhash.xxh3_128(ascii(self._outputs).encode())
        tensors = list(self._weights.items())
        for step in self._steps:
            tensors += [(name, value) for name, value in step.attributes.items() if isinstance(value, StoredTensor)]
            adapter = step.adapter.fingerprint
            digest.update(ascii((adapter, step.name, step.inputs, step.outputs, step.attributes)).encode())
        for name, tensor in tensors:
            digest.update(ascii((name, tensor)).encode())
            digest.update(np.ascontiguousarray(tensor.read()).reshape(-1).view(np.uint8).data)
        return digest.hexdigest()

    def to_graph(self, builder: GraphBuilder, inputs: Sequence[TensorType], values: Mapping[str, Array]) -> Graph:
        """The graph for inputs of those types.

        Raises `ValueNeeded` if the value of an input decides a shape or axes, and `values` lacks it.
        """
        known = KnownValues(builder, values)
        nodes: dict[str, Node] = {}
        try:
            for tensor in inputs:
                builder.origin = Origin(tensor.name, "Input")
                nodes[tensor.name] = builder.input(tensor.name, tensor.dtype, tensor.shape)
            for name, weight in self._weights.items():
                builder.origin = Origin(name, "Constant")
                nodes[name] = builder.weight(weight.read, weight.dtype, weight.shape)
            for step in self._steps:
                builder.origin = Origin(step.name, step.adapter.op)
                operands = [nodes[name] if name else None for name in step.inputs]
                results = step.adapter.apply(known, operands, step.attributes, len(step.outputs))
                nodes.update(zip(step.outputs, results, strict=False))
        except Error as error:
            if not str(error).startswith(f"{self.name}: "):
                error.args = (f"{self.name}: {error}",)
            raise
        parameters = tuple(nodes[tensor.name] for tensor in inputs)
        return Graph(parameters, tuple(nodes[name] for name in self._outputs), self._outputs)

    def _without_functions(self, proto: ModelProto) -> ModelProto:
        try:
            return inliner.inline_local_functions(proto) if proto.functions else proto
        except Exception as error:  # The inliner's C++ exceptions have no common base.
            raise ModelError(f"{self.name}: its functions cannot be inlined: {error}") from error

    def _needed_nodes(self, nodes: Sequence[NodeProto], sources: Sequence[str]) -> list[NodeProto]:
        """The nodes that the outputs depend on, each after those that it reads."""
        made = [(name, number) for number, node in enumerate(nodes) for name in node.output if name]
        if repeated := [name for name, count in Counter([*sources, *(n for n, _ in made)]).items() if count > 1]:
            raise ModelError(f"{self.name}: the names {repeated} are defined more than once.")
        producers, given = dict(made), set(sources)

        def producers_of(names: Sequence[str], reader: object) -> list[int]:
            if dangling := [name for name in names if name not in producers and name not in given]:
                raise ModelError(f"{self.name}: {reader} reads {dangling}, which no node, input or initializer gives.")
            return [producers[name] for name in names if name in producers]

        needs: dict[int, list[int]] = {}
        pending = producers_of(self._outputs, "the list of outputs")
        while pending:
            if (number := pending.pop()) not in needs:
                node = nodes[number]
                needs[number] = producers_of([name for name in node.input if name], Origin(_name(node), node.op_type))
                pending += needs[number]
        try:
            return [nodes[number] for number in graphlib.TopologicalSorter(needs).static_order()]
        except graphlib.CycleError as error:
            cycle = [_name(nodes[number]) for number in error.args[1][1:]]
            raise ModelError(f"{self.name}: the nodes {cycle} depend on each other in a cycle.") from error

    def _adapters(self, nodes: Sequence[NodeProto]) -> list[Adapter]:
        versions = {"" if o.domain in _DEFAULT_DOMAINS else o.domain: o.version for o in self.proto.opset_import}
        opset = versions.get("", 0)
        advice = (
            f"opsets {OLDEST_OPSET} to {NEWEST_OPSET} are; export it at one of those, or use onnx.version_converter"
        )
        adapters, unsupported = [], Counter[str]()
        for node in nodes:
            domain = "" if node.domain in _DEFAULT_DOMAINS else node.domain
            op = f"{domain}.{node.op_type}" if domain else str(node.op_type)
            adapter = REGISTRY.find(op, versions.get(domain, 0))
            if not domain and (opset > NEWEST_OPSET or (opset < OLDEST_OPSET and adapter is None)):
                raise UnsupportedError(f"{self.name}: opset {opset} is not supported, but {advice}.")
            if adapter is None:
                unsupported[op] += 1
            else:
                adapters.append(adapter)
        if unsupported:
            listed = ", ".join(f"{op} ({n} node{'s' * (n > 1)})" for op, n in sorted(unsupported.items()))
            raise UnsupportedError(
                f"{self.name}: these ops are not supported at opset {opset}: {listed}. Export the model without them."
            )
        return adapters

    def _step(self, node: NodeProto, adapter: Adapter) -> _Step:
        outputs = list(node.output)
        while not outputs[-1]:
            outputs.pop()
        attributes = {attribute.name: self._attribute_value(node, attribute) for attribute in node.attribute}
        return _Step(adapter, _name(node), tuple(node.input), tuple(outputs), attributes)

    def _attribute_value(self, node: NodeProto, attribute: AttributeProto) -> object:
        try:
            value = helper.get_attribute_value(attribute)
        except ValueError as error:
            raise ModelError(
                f"{self.name}: the attribute {attribute.name!r} of {_name(node)!r} has no value."
            ) from error
        if isinstance(value, TensorProto):
            return self._store.open(value)
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def _input_type(self, value: ValueInfoProto, taken: set[str]) -> TensorType:
        """`taken` holds the names of all symbols, and gains those made up for unnamed sizes."""
        subject, tensor = f"{self.name}: the input {value.name!r}", value.type.tensor_type
        if not value.type.HasField("tensor_type"):
            raise UnsupportedError(f"{subject} is not a tensor; sequences, maps and optionals are not supported.")
        if not tensor.HasField("shape"):
            raise UnsupportedError(f"{subject} has no rank; declare its shape, with a name for each size that varies.")
        try:
            dtype = element_type(tensor.elem_type)
        except ValueError as error:
            raise UnsupportedError(f"{subject} cannot be used: {error}.") from error
        shape: list[Size] = []
        for axis, dim in enumerate(tensor.shape.dim):
            if dim.HasField("dim_value") and dim.dim_value >= 0:
                shape.append(dim.dim_value)
            elif dim.dim_param not in ("", "?"):
                shape.append(Symbol(dim.dim_param))
            else:
                name = f"{value.name}_{axis}"
                while name in taken:
                    name += "_"
                taken.add(name)
                shape.append(Symbol(name))
        return TensorType(value.name, dtype, tuple(shape))


def _name(node: NodeProto) -> str:
    return str(node.name or next(filter(None, node.output), ""))
