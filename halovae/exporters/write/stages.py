"""Writes one stage: its file in the bundle, and its entry in the manifest."""

from collections.abc import Sequence

from halovae.bundle.folder import STAGES
from halovae.bundle.manifest import Stage
from halovae.exporters.ir.cost import inlined, multiplications, peaks_of_live_bytes
from halovae.exporters.ir.dims import maxima, polynomial, spelled, volume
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
    standard_nodes = inlined(nodes)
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
        scratch=maxima(peaks_of_live_bytes(standard_nodes, outputs)),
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
