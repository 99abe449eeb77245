"""Writes one stage: its file, and its entry in the manifest, with the work and the memory that it takes unfused."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Literal

from halovae.bundle.folder import STAGES
from halovae.bundle.manifest import Stage
from halovae.exporters.ir.dims import Dim, Polynomial, maxima, polynomial, spelled, volume
from halovae.exporters.ir.graph import Node, Value
from halovae.exporters.ir.weights import WeightStore
from halovae.exporters.write.onnx_file import serialised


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
            total.update(polynomial(volume((*node.output.shape, _multiplications_per_element(node)))))
    return total


def _multiplications_per_element(node: Node) -> Dim:
    x, weight = node.inputs[:2]
    if node.op == "Conv":
        return volume(weight.shape[1:])
    return x.shape[-1]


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
