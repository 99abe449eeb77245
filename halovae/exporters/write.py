"""Writes a traced chunk as a program: the stages to run, and the exchanges between them.

Each stage becomes an ONNX file, in which a fused operator is a local function, and an entry in the manifest, which
states the work and the memory that it takes if nothing is fused.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, Literal

import numpy as np
import onnx
import onnx_ir as ir

from halovae.bundle.folder import STAGES
from halovae.bundle.graphs import DATA_TYPES
from halovae.bundle.manifest import Exchange, Halo, Program, Run, Stage, input_port, output_port
from halovae.bundle.operators import DOMAIN, Operator
from halovae.exporters.ir.dims import Polynomial, maxima, polynomial, spelled, volume
from halovae.exporters.ir.fused import Signature, signature
from halovae.exporters.ir.graph import Body, Node, Value, needed_nodes
from halovae.exporters.ir.weights import WeightStore
from halovae.exporters.trace.chunks import TracedChunk
from halovae.exporters.trace.tracer import TracedStage

OPSET = 22  # the first with bfloat16 convolutions
IR_VERSION = 10


def serialised(nodes: Sequence[Node], inputs: Sequence[Value], outputs: Sequence[Value]) -> bytes:
    """Returns the ONNX file of a stage."""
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
        self.functions: dict[tuple[Operator, Signature], onnx.FunctionProto] = {}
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
                self.nodes.append(ir.node("Constant", [], {"value": tensor}, outputs=[constant], name=name))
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


def write_stage(
    store: WeightStore, nodes: Sequence[Node], inputs: Sequence[Value], outputs: Sequence[Value], *, sliced: bool
) -> tuple[str, Stage]:
    """Returns the stage's key and its entry. The key is the hash of its file, so programs share equal stages."""
    file_name = store.save("{}.onnx", serialised(nodes, inputs, outputs))
    constants = [value.weight for node in nodes for value in node.inputs if value.weight is not None]
    weights = list(dict.fromkeys(constants))  # each once, in order
    standard_nodes = _inlined(nodes)
    shapes = dict.fromkeys(value.shape for value in (*inputs, *[node.output for node in standard_nodes]))
    stage = Stage(
        title=_title(nodes),
        graph=f"{STAGES}/{file_name}",
        weights=tuple(f"{STAGES}/{weight.location}" for weight in weights if weight.location),
        weight_bytes=sum(weight.nbytes for weight in weights),
        inputs=tuple(value.spec for value in inputs),
        outputs=tuple(value.spec for value in outputs),
        conv_multiplications=spelled(multiplications(standard_nodes, "Conv")),
        matmul_multiplications=spelled(multiplications(standard_nodes, "MatMul")),
        largest=maxima(polynomial(volume(shape)) for shape in shapes),
        scratch=maxima(_peaks_of_live_bytes(standard_nodes, outputs)),
        sliced=sliced,
    )
    return file_name.removesuffix(".onnx"), stage


def _title(nodes: Sequence[Node]) -> str:
    """Names a stage after its first and last layers that have a convolution or a linear operator."""
    layers = [node.layer for node in nodes if node.op in ("Conv", "Linear") and node.layer]
    if not layers:
        return nodes[0].layer
    first, last = layers[0], layers[-1]
    return first if first == last else f"{first} .. {last}"


def _inlined(nodes: Sequence[Node]) -> list[Node]:
    """Returns the nodes with each fused operator replaced by its body."""
    standard = []
    for node in nodes:
        if node.body is None:
            standard.append(node)
            continue
        # Many calls share one body, so each of its values is mapped to a value of this call's own.
        actual = dict(zip(node.body.inputs.values(), node.inputs, strict=True))
        actual.update(zip(node.body.outputs.values(), node.outputs, strict=True))
        for inner in node.body.nodes:
            if inner.output not in actual:
                actual[inner.output] = Value(inner.output.dtype, inner.output.shape)
            inputs = [actual.get(value, value) for value in inner.inputs]  # constants stay as they are
            standard.append(Node(inner.op, inputs, [actual[inner.output]], inner.attributes, node.layer))
    return standard


def multiplications(nodes: Sequence[Node], op: Literal["Conv", "MatMul"]) -> Polynomial:
    """Returns the multiplications in all nodes of one kind."""
    total: Polynomial = Counter()
    for node in nodes:
        if node.op == op:
            x, weight = node.inputs[:2]
            per_element = volume(weight.shape[1:]) if op == "Conv" else x.shape[-1]
            total.update(polynomial(volume((*node.output.shape, per_element))))
    return total


def _peaks_of_live_bytes(nodes: Sequence[Node], outputs: Sequence[Value]) -> Iterator[Polynomial]:
    """Yields the bytes of the graph's inner tensors that are alive, at each standard operator where they may peak."""
    last_readers = _last_readers(nodes)
    freed_after: dict[Node, list[Polynomial]] = defaultdict(list)
    alive: Polynomial = Counter()
    has_grown = True  # since the last peak
    for node in nodes:
        for last_user in _users_of_new_memory(node, outputs, last_readers):
            nbytes = polynomial(volume((node.output.dtype.itemsize, *node.output.shape)))
            alive.update(nbytes)
            freed_after[last_user].append(nbytes)
            has_grown = True
        if has_grown and (node in freed_after or node is nodes[-1]):
            yield alive.copy()
            has_grown = False
        for freed in freed_after.pop(node, ()):
            alive.subtract(freed)


def _users_of_new_memory(node: Node, outputs: Sequence[Value], last_readers: dict[Value, Node]) -> Iterator[Node]:
    """Yields the last user of each tensor that a node makes. All have the size of its result."""
    if not node.output.dtype.is_floating_point:  # a vector of sizes, which is too small to count
        return
    if node.op != "Reshape" and node.output not in outputs:
        yield last_readers.get(node.output, node)
    if node.op == "Conv":  # a library may convolve in a layout of its own, which takes a second copy
        yield node


def _last_readers(nodes: Sequence[Node]) -> dict[Value, Node]:
    """Returns the last node that reads the memory of each value. A Reshape's result shares its input's memory."""
    owners: dict[Value, Value] = {}
    last_readers: dict[Value, Node] = {}
    for node in nodes:
        owners_of_inputs = [owners.get(value, value) for value in node.inputs]
        if node.op == "Reshape":
            owners[node.output] = owners_of_inputs[0]
        if node.op != "Shape":  # it reads no data
            for owner in owners_of_inputs:
                last_readers[owner] = node
    return last_readers


def write_program(name: str, chunk: TracedChunk, store: WeightStore) -> tuple[Program, dict[str, Stage]]:
    """Writes a chunk's stages into the store, and returns its program and those stages by their keys."""
    tracer, caches_out = chunk.tracer, _exclusive_caches(chunk)
    names: dict[Value, str] = defaultdict(lambda: f"t{len(names)}")  # a tensor is named when it is first looked up
    stages: dict[str, Stage] = {}

    # The walk goes from the end backwards, and keeps only what a later step needs.
    wanted = {chunk.output, *caches_out.values()}
    steps_backwards: list[Run | Exchange] = []
    for traced in reversed(tracer.stages):
        if traced.exchanged or traced.appends:
            wanted.update(item.source for item in (*traced.exchanged, *traced.appends))
            steps_backwards.append(_exchange(traced, names))
        outputs = [value for node in traced.nodes for value in node.outputs if value in wanted]
        nodes = needed_nodes(traced.nodes, outputs)
        if nodes:
            inputs = _inputs(nodes)
            wanted.update(inputs)
            key, stage = write_stage(store, nodes, inputs, outputs, sliced=traced.sliced)
            stages[key] = stage
            reads, writes = tuple(names[value] for value in inputs), tuple(names[value] for value in outputs)
            steps_backwards.append(Run(key, reads, writes, traced.period))

    input_name, output_name = names[chunk.input], names[chunk.output]
    names = dict(names)  # all are named now
    probes = {names[value]: value.layer for value in names if value.layer and value not in caches_out.values()}
    program = Program(
        name=name,
        frames=(chunk.input_frames, chunk.result.frame_count),
        input=input_name,
        output=output_name,
        tensors={tensor_name: value.spec for value, tensor_name in names.items()},
        steps=tuple(reversed(steps_backwards)),
        caches_in={path: names[value] for path, value in chunk.caches_in.items()},
        caches_out={path: names[value] for path, value in caches_out.items()},
        mask=names.get(tracer.mask),
        probes=probes,
        numbers={name: names[value] for name, value in tracer.numbers.items() if value in names},
        stores={name: names[value] for name, value in tracer.stores.items()},
    )
    return program, stages


def _exclusive_caches(chunk: TracedChunk) -> dict[str, Value]:
    """Returns each new cache as an output that has no other use, so that it can be written straight into its bank.

    Where a value has another use, a copy of it is appended to the first stage that holds it.
    """
    sent = {item.source for stage in chunk.tracer.stages for item in stage.exchanged}
    caches: dict[str, Value] = {}
    for path, value in chunk.caches_out.items():
        home = next(stage for stage in chunk.tracer.stages if stage.makes(value) or stage.reads(value))
        is_read_elsewhere = any(stage.reads(value) for stage in chunk.tracer.stages if stage is not home)
        has_other_use = is_read_elsewhere or value in sent or value is chunk.output or value in caches.values()
        if home.makes(value) and not has_other_use:
            caches[path] = value
        else:
            caches[path] = Value(value.dtype, value.shape)
            home.nodes.append(Node("Identity", inputs=[value], outputs=[caches[path]], attributes={}, layer=""))
    return caches


def _exchange(stage: TracedStage, names: Mapping[Value, str]) -> Exchange:
    return Exchange(
        halos=tuple(
            Halo(names[halo.source], names[halo.target], halo.before, halo.edge, halo.after) for halo in stage.halos
        ),
        moments={names[item.source]: names[item.target] for item in stage.moments},
        sums={names[item.source]: names[item.target] for item in stage.sums},
        gathers={names[item.source]: names[item.target] for item in stage.gathers},
        appends={names[item.source]: names[item.target] for item in stage.appends},
    )


def _inputs(nodes: Sequence[Node]) -> list[Value]:
    """Returns the values that the nodes read and do not make, apart from constants, in the order of first use."""
    made = {value for node in nodes for value in node.outputs}
    read = [value for node in nodes for value in node.inputs]
    return [value for value in dict.fromkeys(read) if value.weight is None and value not in made]
