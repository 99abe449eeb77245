"""One stage: its file in the bundle, and its entry in the manifest."""

from collections.abc import Sequence

from halovae.bundle.folder import STAGES
from halovae.bundle.manifest import Stage
from halovae.exporters.ir.cost import inlined, live_bytes, multiplications
from halovae.exporters.ir.dims import as_size, maxima, volume
from halovae.exporters.ir.graph import Node, Value
from halovae.exporters.ir.weights import WeightStore
from halovae.exporters.write.onnx_file import serialised


def write_stage(
    store: WeightStore, nodes: Sequence[Node], inputs: Sequence[Value], outputs: Sequence[Value], sliced: bool
) -> tuple[str, Stage]:
    """The stage and its key, the hash of its file: programs share the stages that they have in common."""
    name = store.save("{}.onnx", serialised(nodes, inputs, outputs))
    weights = {value.weight: None for node in nodes for value in node.inputs if value.weight}
    heavy = [node.layer for node in nodes if node.op in ("Conv", "Linear") and node.layer] or [nodes[0].layer]
    standard = inlined(nodes)
    return name.removesuffix(".onnx"), Stage(
        title=heavy[0] if heavy[0] == heavy[-1] else f"{heavy[0]} .. {heavy[-1]}",
        graph=f"{STAGES}/{name}",
        weights=tuple(f"{STAGES}/{weight.location}" for weight in weights if weight.location),
        weight_bytes=sum(weight.nbytes for weight in weights),
        inputs=tuple(value.spec for value in inputs),
        outputs=tuple(value.spec for value in outputs),
        conv_multiplications=as_size(multiplications(standard, "Conv")),
        matmul_multiplications=as_size(multiplications(standard, "MatMul")),
        largest=maxima(volume(value.shape) for value in (*inputs, *(node.output for node in standard))),
        scratch=maxima(live_bytes(standard, outputs)),
        sliced=sliced,
    )
