"""Counts the memory that the triton backend takes inside a stage, over the steps that it runs. It needs no Triton."""

import math
from dataclasses import dataclass

import onnx_ir as ir

from halovae._util.arithmetic import ceil_div
from halovae.bundle.dtypes import item_bytes
from halovae.bundle.folder import Bundle
from halovae.bundle.graphs import FusedCall, spec_of
from halovae.bundle.manifest import Stage, TensorSpec
from halovae.bundle.operators import Epilogue, FrameAttention
from halovae.bundle.sizes import Sizes
from halovae.runtime.backends.triton import blocks
from halovae.runtime.backends.triton.graph import StageGraph, StageGraphs, Step
from halovae.runtime.planning.footprint import SharedWeights


@dataclass
class _Snapshot:
    """A step, and the tensors that the stage has allocated and still holds while that step runs."""

    step: Step
    alive: list[TensorSpec]


class FusedFootprint(SharedWeights):
    needs_slices = False  # attention takes its queries a block at a time by itself

    def __init__(self, bundle: Bundle) -> None:
        super().__init__(bundle)
        self.graphs = StageGraphs(bundle)
        # The planner asks about many sizes, so what does not depend on the size is kept, by the stage's graph.
        self._snapshots: dict[str, list[_Snapshot]] = {}
        self._distinct_specs: dict[str, set[TensorSpec]] = {}

    def scratch_bytes(self, stage: Stage, sizes: Sizes) -> int:
        if stage.graph not in self._snapshots:
            self._snapshots[stage.graph] = _snapshots(self.graphs.of(stage))
        peak = 0
        for snapshot in self._snapshots[stage.graph]:
            held = sum(spec.nbytes(sizes) for spec in snapshot.alive)
            peak = max(peak, held + _launcher_bytes(snapshot.step, sizes))
        return peak

    def largest_tensor(self, stage: Stage, sizes: Sizes) -> int:
        if stage.graph not in self._distinct_specs:
            specs = set(stage.inputs)
            for step in self.graphs.of(stage).steps:
                specs.update(step.output_specs)
            self._distinct_specs[stage.graph] = specs
        return max(math.prod(spec.resolve(sizes)) for spec in self._distinct_specs[stage.graph])


def _snapshots(graph: StageGraph) -> list[_Snapshot]:
    # For each value that the stage still holds, the one whose memory it uses: itself, unless it is a view.
    owners: dict[ir.Value | None, ir.Value] = {}
    snapshots = []
    for step in graph.steps:
        for value in step.node.outputs:
            if step.kind == "view" and step.node.inputs[0] in owners:
                owners[value] = owners[step.node.inputs[0]]
            elif step.allocates(value):
                owners[value] = value
        alive = set(owners.values())
        snapshots.append(_Snapshot(step, [spec_of(value) for value in alive]))
        for value in step.last_uses:
            owners.pop(value, None)
    return snapshots


def _launcher_bytes(step: Step, sizes: Sizes) -> int:
    """Returns what the step's launcher allocates for its own use, besides the step's outputs."""
    if step.call is None:
        return 0
    operator = step.call.operator
    if isinstance(operator, Epilogue) and operator.groups:
        return _partial_moments_bytes(operator, step.output_specs[0], sizes)
    if isinstance(operator, FrameAttention):
        return _scores_bytes(step.call, step.output_specs[0].dtype, sizes)
    return 0


def _partial_moments_bytes(operator: Epilogue, y: TensorSpec, sizes: Sizes) -> int:
    frames, _, rows, columns = y.resolve(sizes)
    block_count = ceil_div(rows * columns, blocks.epilogue_block(operator).pixels)
    return frames * operator.groups * block_count * 2 * item_bytes("float32")  # a mean and a sum of squares each


def _scores_bytes(call: FusedCall, dtype: str, sizes: Sizes) -> int:
    queries = _pixels_per_frame(call.inputs["queries"], sizes)
    keys = _pixels_per_frame(call.inputs["keys"], sizes)
    scores = min(queries, blocks.queries_at_once(keys)) * keys
    return 2 * scores * item_bytes(dtype)  # the scores, and their softmax


def _pixels_per_frame(value: ir.Value, sizes: Sizes) -> int:
    _, _, rows, columns = spec_of(value).resolve(sizes)
    return rows * columns
