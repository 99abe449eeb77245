"""Counts the work and the memory of a list of operators, for a backend that fuses nothing."""

from collections.abc import Sequence
from typing import Literal

from halovae.exporters.ir.dims import Dim, total, volume
from halovae.exporters.ir.graph import Node, Value


def inlined(nodes: Sequence[Node]) -> list[Node]:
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


def multiplications(nodes: Sequence[Node], op: Literal["Conv", "MatMul"]) -> Dim:
    """Returns the multiplications in all nodes of one kind."""
    counts = [volume((*node.output.shape, _multiplications_per_element(node))) for node in nodes if node.op == op]
    return total(counts)


def _multiplications_per_element(node: Node) -> Dim:
    x, weight = node.inputs[:2]
    if node.op == "Conv":
        return volume(weight.shape[1:])
    return x.shape[-1]


def live_bytes(nodes: Sequence[Node], outputs: Sequence[Value]) -> list[Dim]:
    """Returns, for each standard operator, the bytes of the graph's inner tensors that are alive while it runs."""
    last_readers = _last_readers(nodes)
    alive: dict[Value, Dim] = {}
    totals = []
    for node in nodes:
        if node.op != "Reshape" and node.output not in outputs:
            alive[node.output] = _nbytes(node.output)
        sizes = list(alive.values())
        if node.op == "Conv":  # a library may convolve in a layout of its own, which takes a second copy
            sizes.append(_nbytes(node.output))
        totals.append(total(sizes))
        for value in list(alive):
            if value not in last_readers or last_readers[value] is node:
                del alive[value]
    return totals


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


def _nbytes(value: Value) -> Dim:
    if not value.dtype.is_floating_point:  # a vector of sizes, which is too small to count
        return 0
    return volume((value.dtype.itemsize, *value.shape))
