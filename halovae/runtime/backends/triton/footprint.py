"""The memory that this backend really takes inside a stage, counted over the steps that it runs."""

import math
from dataclasses import dataclass

import onnx_ir as ir

from halovae._util.arithmetic import ceil_div
from halovae.bundle.dtypes import item_bytes
from halovae.bundle.folder import Bundle
from halovae.bundle.graphs import spec_of
from halovae.bundle.manifest import Stage, TensorSpec
from halovae.bundle.operators import Epilogue, FrameAttention
from halovae.bundle.sizes import Sizes
from halovae.runtime.backends.triton import blocks
from halovae.runtime.backends.triton.graph import StageGraph, StageGraphs, Step
from halovae.runtime.planning.footprint import SharedWeights


@dataclass
class _Snapshot:
    """A step, and the tensors of the stage's own that exist while it runs."""

    step: Step
    alive: list[TensorSpec]


class FusedFootprint(SharedWeights):
    needs_slices = False  # attention takes its queries a block at a time by itself

    def __init__(self, bundle: Bundle) -> None:
        super().__init__(bundle)
        self.graphs = StageGraphs(bundle)
        self._snapshots: dict[str, list[_Snapshot]] = {}

    def scratch_bytes(self, stage: Stage, sizes: Sizes) -> int:
        if stage.graph not in self._snapshots:
            self._snapshots[stage.graph] = _snapshots(self.graphs.of(stage))
        return max(
            sum(_bytes(spec, sizes) for spec in snapshot.alive) + _bytes_inside(snapshot.step, sizes)
            for snapshot in self._snapshots[stage.graph]
        )

    def largest_tensor(self, stage: Stage, sizes: Sizes) -> int:
        inner = (spec for step in self.graphs.of(stage).steps for spec in step.specs)
        return max(math.prod(spec.resolve(sizes)) for spec in {*stage.inputs, *inner})


def _snapshots(graph: StageGraph) -> list[_Snapshot]:
    # For each value that the stage still holds, the one whose memory it uses: itself, unless it is a view.
    owners: dict[ir.Value | None, ir.Value] = {}
    snapshots = []
    for step in graph.steps:
        for value in step.node.outputs:
            if step.kind == "view" and step.node.inputs[0] in owners:
                owners[value] = owners[step.node.inputs[0]]
            elif step.kind == "makes" or (step.kind == "fills" and not step.fills_in_place(value)):
                owners[value] = value
        snapshots.append(_Snapshot(step, [spec_of(value) for value in set(owners.values())]))
        for value in step.spent:
            owners.pop(value, None)
    return snapshots


def _bytes(spec: TensorSpec, sizes: Sizes) -> int:
    return math.prod(spec.resolve(sizes)) * item_bytes(spec.dtype)


def _bytes_inside(step: Step, sizes: Sizes) -> int:
    """What a launcher takes for itself: the moments of an epilogue's blocks, or scores and their softmax."""
    if step.call is None:
        return 0
    operator = step.call.operator
    if isinstance(operator, Epilogue) and operator.groups:
        frames, _, rows, columns = step.specs[0].resolve(sizes)
        block_count = ceil_div(rows * columns, blocks.epilogue_block(operator)[0])
        return frames * operator.groups * block_count * 2 * item_bytes("float32")
    if isinstance(operator, FrameAttention):
        queries, keys = (math.prod(spec_of(step.call.inputs[name]).resolve(sizes)[2:]) for name in ("queries", "keys"))
        return 2 * min(queries, blocks.queries_at_once(keys)) * keys * item_bytes(step.specs[0].dtype)
    return 0
