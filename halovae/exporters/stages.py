"""One stage's operators as an ONNX file, with its work and its memory counted."""

from collections.abc import Sequence

import onnx
from onnx import TensorProto, helper

from halovae.exporters.dims import Dim, as_size, dim, maxima, volume
from halovae.exporters.graph import ABSENT, ONNX_TYPES, Node, Value
from halovae.exporters.weights import GRAPHS, WeightStore
from halovae.manifest import Stage, TensorSpec

OPSET = 22  # the first with bfloat16 convolutions
IR_VERSION = 10


def spec(value: Value) -> TensorSpec:
    return TensorSpec(str(value.dtype).removeprefix("torch."), tuple(map(as_size, value.shape)))


def multiplications(nodes: Sequence[Node], op: str) -> Dim:
    def each(node: Node) -> Dim:
        return volume(node.inputs[1].shape[1:]) if op == "Conv" else node.inputs[0].shape[-1]

    return dim(sum(volume((*node.output.shape, each(node))) for node in nodes if node.op == op))


def write_stage(
    store: WeightStore, nodes: Sequence[Node], inputs: Sequence[Value], outputs: Sequence[Value], sliced: bool
) -> tuple[str, Stage]:
    """The stage and its key, the hash of its file: programs share the stages that they have in common."""
    name = store.save("{}.onnx", _model(nodes, inputs, outputs).SerializeToString())
    weights = {value.weight: None for node in nodes for value in node.inputs if value.weight}
    heavy = [node.layer for node in nodes if node.op in ("Conv", "MatMul") and node.layer] or [nodes[0].layer]
    return name.removesuffix(".onnx"), Stage(
        title=heavy[0] if heavy[0] == heavy[-1] else f"{heavy[0]} .. {heavy[-1]}",
        graph=f"{GRAPHS}/{name}",
        weights=tuple(f"{GRAPHS}/{weight.location}" for weight in weights if weight.location),
        weight_bytes=sum(weight.nbytes for weight in weights),
        inputs=tuple(map(spec, inputs)),
        outputs=tuple(map(spec, outputs)),
        conv_multiplications=as_size(multiplications(nodes, "Conv")),
        matmul_multiplications=as_size(multiplications(nodes, "MatMul")),
        largest=maxima(volume(value.shape) for value in (*inputs, *(node.output for node in nodes))),
        scratch=maxima(_live_bytes(nodes, outputs)),
        sliced=sliced,
    )


def _live_bytes(nodes: Sequence[Node], outputs: Sequence[Value]) -> list[Dim]:
    """The bytes of inner tensors alive at each operator that may be the peak. Reshapes share their input's memory."""

    def nbytes(value: Value) -> Dim:
        return volume((value.dtype.itemsize, *value.shape)) if value.dtype.is_floating_point else 0

    owner = {node.output: node.output for node in nodes}
    for node in nodes:
        if node.op == "Reshape":
            owner[node.output] = owner.get(node.inputs[0], node.inputs[0])
    last = {owner[value]: node for node in nodes if node.op != "Shape" for value in node.inputs if value in owner}
    live: dict[Value, Dim] = {}
    peaks = []
    for node in nodes:
        if node.op != "Reshape" and node.output not in outputs:
            live[node.output] = nbytes(node.output)
        # A convolution kernel may want its operands in a layout of its own.
        copies = (nbytes(node.output),) if node.op == "Conv" else ()
        peaks.append(_total((*live.values(), *copies)))
        live = {value: size for value, size in live.items() if value in last and last[value] is not node}
    return peaks


def _total(sizes: tuple[Dim, ...]) -> Dim:
    return dim(sum(sizes))


def _model(nodes: Sequence[Node], inputs: Sequence[Value], outputs: Sequence[Value]) -> onnx.ModelProto:
    names = {ABSENT: ""}
    names |= {value: f"in{index}" for index, value in enumerate(inputs)}
    names |= {value: f"out{index}" for index, value in enumerate(outputs)}
    initializers: dict[object, TensorProto] = {}
    protos = []
    for index, node in enumerate(nodes):
        for value in node.inputs:
            if value not in names:
                key = (value.weight, value.dtype, value.shape)
                if key not in initializers:
                    initializers[key] = _initializer(value, f"c{len(initializers)}")
                names[value] = initializers[key].name
        output = names.setdefault(node.output, f"t{index}")
        operands = [names[value] for value in node.inputs]
        protos.append(
            helper.make_node(node.op, operands, [output], f"{node.layer}/{node.op}_{index}", **node.attributes)
        )
    ports = [
        [helper.make_tensor_value_info(names[value], ONNX_TYPES[value.dtype], spec(value).shape) for value in side]
        for side in (inputs, outputs)
    ]
    graph = helper.make_graph(protos, "stage", ports[0], ports[1], list(initializers.values()))
    opsets = [helper.make_opsetid("", OPSET)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION, producer_name="halovae")


def _initializer(value: Value, name: str) -> TensorProto:
    assert value.weight is not None
    tensor = TensorProto(name=name, data_type=ONNX_TYPES[value.dtype], dims=value.shape)
    if value.weight.location:
        tensor.data_location = TensorProto.EXTERNAL
        for key, text in (("location", value.weight.location), ("offset", "0"), ("length", str(value.weight.nbytes))):
            tensor.external_data.add(key=key, value=text)
    else:
        tensor.raw_data = value.weight.data
    return tensor
