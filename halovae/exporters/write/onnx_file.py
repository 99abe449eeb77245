"""Serialises a stage's operators as an ONNX model, in which each fused operator is a local function."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from halovae.bundle.graphs import DATA_TYPES
from halovae.bundle.manifest import input_port, output_port
from halovae.bundle.operators import DOMAIN, Operator
from halovae.exporters.ir.fused import Parameter, signature
from halovae.exporters.ir.graph import Body, Node, Value

OPSET = 22  # the first with bfloat16 convolutions
IR_VERSION = 10


def serialised(nodes: Sequence[Node], inputs: Sequence[Value], outputs: Sequence[Value]) -> bytes:
    names = {value: input_port(index) for index, value in enumerate(inputs)}
    names |= {value: output_port(index) for index, value in enumerate(outputs)}
    writer = _Writer(names, in_function=False)
    graph = writer.graph(nodes, inputs, outputs)
    if writer.functions:
        graph.opset_imports[DOMAIN] = 1
    model = ir.to_proto(ir.Model(graph, ir_version=IR_VERSION, producer_name="halovae"))
    model.functions.extend(writer.functions.values())
    return bytes(model.SerializeToString())


class _Writer:
    """Writes one graph. A function's body states no shapes, and holds its constants as nodes."""

    def __init__(self, names: dict[Value, str], in_function: bool) -> None:
        self.in_function = in_function
        self.values = {value: self._declared(value, name) for value, name in names.items()}
        self.constants: dict[object, ir.Value] = {}
        self.functions: dict[tuple[Operator, tuple[Parameter, ...]], onnx.FunctionProto] = {}
        self.nodes: list[ir.Node] = []

    def graph(self, nodes: Sequence[Node], inputs: Sequence[Value], outputs: Sequence[Value]) -> ir.Graph:
        for index, node in enumerate(nodes):
            self._append(node, index)
        return ir.Graph(
            [self.values[value] for value in inputs],
            [self.values[value] for value in outputs],
            nodes=self.nodes,
            initializers=[] if self.in_function else list(self.constants.values()),
            opset_imports={"": OPSET},
            name="stage",
        )

    def _append(self, node: Node, index: int) -> None:
        inputs = [self.values[value] if value.weight is None else self._constant(value) for value in node.inputs]
        for value in node.outputs:
            if value not in self.values:
                self.values[value] = self._declared(value, f"t{len(self.values)}")
        outputs = [self.values[value] for value in node.outputs]
        name = f"{node.op}_{index}" if self.in_function else f"{node.layer}/{node.op}_{index}"
        if node.operator is None or node.body is None:
            self.nodes.append(ir.node(node.op, inputs, _typed(node.attributes), outputs=outputs, name=name))
            return
        attributes = _typed(node.operator.attributes())
        key = (node.operator, signature(node.body.inputs))  # calls that agree in these share one function
        if key not in self.functions:
            self.functions[key] = _function(f"{node.op}_{len(self.functions)}", node.body, tuple(attributes))
        function = self.functions[key]
        self.nodes.append(ir.node(function.name, inputs, attributes, domain=DOMAIN, outputs=outputs, name=name))

    def _declared(self, value: Value, name: str) -> ir.Value:
        if self.in_function:
            return ir.Value(name=name)
        return ir.val(name, DATA_TYPES[value.spec.dtype], value.spec.shape)

    def _constant(self, value: Value) -> ir.Value:
        key = (value.weight, value.dtype, value.shape)
        if key not in self.constants:
            name = f"c{len(self.constants)}"
            constant = ir.Value(name=name)
            tensor = _tensor(value, name)
            if self.in_function:
                self.nodes.append(
                    ir.node("Constant", [], {"value": ir.AttrTensor("value", tensor)}, outputs=[constant], name=name)
                )
            else:
                constant.const_value = tensor
            self.constants[key] = constant
        return self.constants[key]


@lru_cache(maxsize=1024)  # many stages call the same bodies
def _function(name: str, body: Body, attribute_names: tuple[str, ...]) -> onnx.FunctionProto:
    names = {value: formal_name for formal_name, value in (body.inputs | body.outputs).items()}
    writer = _Writer(names, in_function=True)
    graph = writer.graph(body.nodes, list(body.inputs.values()), list(body.outputs.values()))
    declared = [ir.Attr(attribute, ir.AttributeType.UNDEFINED, None) for attribute in attribute_names]
    return ir.to_proto(ir.Function(DOMAIN, name, graph=graph, attributes=declared))


def _typed(values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns attributes in ONNX's types, where a matrix must be a tensor and a flag must be a number.

    onnx_ir would find the type of a list too, but slowly.
    """
    attributes = dict(values)
    for name, value in values.items():
        if isinstance(value, bool):
            attributes[name] = int(value)
        elif isinstance(value, tuple | list) and all(isinstance(item, int) for item in value):
            attributes[name] = ir.AttrInt64s(name, value)
        elif isinstance(value, tuple) and isinstance(value[0], tuple):
            attributes[name] = ir.AttrTensor(name, ir.Tensor(np.array(value)))
    return attributes


def _tensor(value: Value, name: str) -> ir.TensorProtocol:
    weight = value.weight
    assert weight is not None
    data_type = DATA_TYPES[value.spec.dtype]
    if weight.location:
        return ir.ExternalTensor(
            weight.location, offset=0, length=weight.nbytes, dtype=data_type, shape=ir.Shape(value.shape), name=name
        )
    return ir.Tensor(np.frombuffer(weight.data, data_type.numpy()).reshape(value.shape), data_type, name=name)
