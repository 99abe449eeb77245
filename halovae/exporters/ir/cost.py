"""The work and the memory of a list of operators, for a backend that fuses nothing."""

from collections.abc import Sequence

from halovae.exporters.ir.dims import Dim, dim, volume
from halovae.exporters.ir.graph import Node, Value


def inlined(nodes: Sequence[Node]) -> list[Node]:
    """The nodes with each fused operator's body in its place."""
    standard = []
    for node in nodes:
        if node.body is None:
            standard.append(node)
            continue
        actual = dict(zip(node.body.inputs.values(), node.inputs, strict=True))
        actual.update(zip(node.body.outputs.values(), node.outputs, strict=True))
        for inner in node.body.nodes:
            output = actual.setdefault(inner.output, Value(inner.output.dtype, inner.output.shape))
            inputs = [actual.get(value, value) for value in inner.inputs]
            standard.append(Node(inner.op, inputs, [output], inner.attributes, node.layer))
    return standard


def multiplications(nodes: Sequence[Node], op: str) -> Dim:
    def each(node: Node) -> Dim:
        return volume(node.inputs[1].shape[1:]) if op == "Conv" else node.inputs[0].shape[-1]

    return dim(sum(volume((*node.output.shape, each(node))) for node in nodes if node.op == op))


def live_bytes(nodes: Sequence[Node], outputs: Sequence[Value]) -> list[Dim]:
    """The bytes of inner tensors alive at each standard operator. Reshapes share their input's memory."""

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
        peaks.append(dim(sum((*live.values(), *copies))))
        live = {value: size for value, size in live.items() if value in last and last[value] is not node}
    return peaks
