"""Counts the memory that the triton backend takes inside a stage, over the steps that it runs. It needs no Triton."""

import math
from collections.abc import Hashable, Mapping
from functools import cache
from typing import NamedTuple

from halovae._util.quantities import ceil_div
from halovae.bundle.dtypes import item_bytes
from halovae.bundle.folder import Bundle
from halovae.bundle.graphs import FusedCall, spec_of
from halovae.bundle.manifest import Sizes, Stage, TensorSpec
from halovae.bundle.operators import Epilogue, FrameAttention, Modulate, Prologue
from halovae.runtime.backends.triton import blocks
from halovae.runtime.backends.triton.graph import EpilogueAndPrologue, EpilogueEdges, GraphStep, StageGraph, TiledFilter
from halovae.runtime.backends.triton.stage_graphs import StageGraphs
from halovae.runtime.backends.triton.winograd import TILE_POINTS, TILED_GROWTH, tile_count
from halovae.runtime.backends.tuning import UNTUNED, Tuning
from halovae.runtime.planning.footprint import SharedWeights

_OF_ANY_SIZE = (Prologue, Epilogue, Modulate, TiledFilter, EpilogueEdges, EpilogueAndPrologue)
_MOMENT_BYTES = 2 * item_bytes("float32")  # a mean and a sum of squares


class _TiledElements(NamedTuple):
    """The elements of a TiledFilter's inner tensors. It has as many operands as products."""

    mixed: int  # the frames of all operands, before the transform in space
    operand: int
    product: int


class FusedFootprint(SharedWeights):
    needs_slices = False  # attention takes its queries a block at a time by itself

    def __init__(self, bundle: Bundle, memory: int | None = None, tuning: Tuning = UNTUNED) -> None:
        super().__init__(bundle)
        self.graphs = StageGraphs(bundle, memory, tuning)
        # The planner asks about many sizes, so what does not depend on the size is kept, by the stage's graph.
        self._snapshots = cache(_snapshots)
        self._limited_specs = cache(_limited_specs)

    def weights(self, stage: Stage) -> Mapping[Hashable, int]:
        tiled = self.graphs.tiled_files.get(stage.graph, set())
        growths = {name: TILED_GROWTH if name in tiled else 1 for name in stage.weights}
        return {(name, growth): growth * self.bundle.file_size(name) for name, growth in growths.items()}

    def scratch_bytes(self, stage: Stage, sizes: Sizes) -> int:
        peak = 0
        for step, alive in self._snapshots(self.graphs.of(stage)):
            held = sum(spec.nbytes(sizes) for spec in alive)
            peak = max(peak, held + _launcher_bytes(step, sizes, self.graphs.tuning))
        return peak

    def largest_tensor(self, stage: Stage, sizes: Sizes) -> int:
        """Leaves out the tensors that only Prologues and Epilogues touch, which have no limit of 2^31 elements."""
        graph = self.graphs.of(stage)
        largest = max((math.prod(spec.resolve(sizes)) for spec in self._limited_specs(graph)), default=0)
        for step in graph.steps:
            if step.call is not None and isinstance(step.call.operator, TiledFilter):
                _, operand, product = _tiled_elements(step.call.operator, step.call, sizes)
                largest = max(largest, operand, product)
        return largest


def _takes_any_size(step: GraphStep) -> bool:
    """Whether it takes 2^31 elements: its offsets have 64 bits, or like a 1x1 convolution it runs in pieces."""
    is_pointwise_conv = step.kind == "fills" and step.call is None and step.node.op_type == "Conv"
    return is_pointwise_conv or isinstance(step.operator, _OF_ANY_SIZE)


def _limited_specs(graph: StageGraph) -> set[TensorSpec]:
    """Returns the specs of the activations that must have fewer than 2^31 elements."""
    limited = [step for step in graph.steps if step.kind != "sizes" and not _takes_any_size(step)]
    return {spec_of(value) for step in limited for value in (*step.inputs, *step.outputs) if value.const_value is None}


def _snapshots(graph: StageGraph) -> list[tuple[GraphStep, list[TensorSpec]]]:
    """Returns each step, with the tensors that the stage has allocated and still holds while that step runs."""
    # For each value that the stage still holds, the one whose memory it uses: itself, unless it is a view.
    owners = {value: value for value in graph.taken_over}
    snapshots = []
    for step, last_uses in zip(graph.steps, graph.last_uses, strict=True):
        for value in step.outputs:
            if step.kind == "view" and step.inputs[0] in owners:
                owners[value] = owners[step.inputs[0]]
            elif step.allocates(value):
                owners[value] = value
        snapshots.append((step, [spec_of(value) for value in set(owners.values())]))
        for value in last_uses:
            owners.pop(value, None)
    return snapshots


def _launcher_bytes(step: GraphStep, sizes: Sizes, tuning: Tuning) -> int:
    """Returns what the step's launcher allocates for its own use, besides the step's outputs."""
    if step.zero_channels:
        return sum(_widened_bytes(spec_of(value), step.zero_channels, sizes) for value in step.inputs[:2])
    if step.call is None:
        return 0
    operator = step.call.operator
    if isinstance(operator, Epilogue) and operator.groups:
        frames, _, rows, columns = step.output_specs[0].resolve(sizes)
        block = blocks.epilogue_block(blocks.shapes_for(tuning)["epilogue"], operator)
        return frames * operator.groups * ceil_div(rows * columns, block.pixels) * _MOMENT_BYTES  # of each block
    if isinstance(operator, FrameAttention):
        return _scores_bytes(operator, step.call, step.output_specs[0].dtype, sizes)
    if isinstance(operator, TiledFilter):
        return _tiled_bytes(operator, step.call, sizes)
    return 0


def _widened_bytes(spec: TensorSpec, zero_channels: int, sizes: Sizes) -> int:
    count, channels, rows, columns = spec.resolve(sizes)
    return count * (channels + zero_channels) * rows * columns * item_bytes(spec.dtype)


def _scores_bytes(operator: FrameAttention, call: FusedCall, dtype: str, sizes: Sizes) -> int:
    frames, _, *query_size = spec_of(call.inputs["queries"]).resolve(sizes)
    key_shape = spec_of(call.inputs["keys"]).resolve(sizes)
    keys = math.prod(key_shape[:2] if operator.across_frames else key_shape[2:])
    scores = frames * min(math.prod(query_size), blocks.queries_at_once(keys)) * keys
    return 2 * scores * item_bytes(dtype)  # the scores, and their softmax


def _tiled_elements(operator: TiledFilter, call: FusedCall, sizes: Sizes) -> _TiledElements:
    count, inputs, rows, columns = spec_of(call.inputs["x"]).resolve(sizes)
    top, left, bottom, right = operator.prologue.margins
    _, outputs, *output_size = spec_of(call.outputs["y"]).resolve(sizes)
    batch = count // operator.prologue.frames
    points = TILE_POINTS * operator.epilogue.frames[0] * batch * tile_count(*output_size)
    mixed = len(operator.prologue.mix) * batch * inputs * (top + rows + bottom) * (left + columns + right)
    return _TiledElements(mixed, points * inputs, points * outputs)


def _tiled_bytes(operator: TiledFilter, call: FusedCall, sizes: Sizes) -> int:
    mixed, operand, product = _tiled_elements(operator, call, sizes)
    y = spec_of(call.outputs["y"])
    frames, _, rows, columns = y.resolve(sizes)
    count, nbytes = len(operator.epilogue.frames), item_bytes(y.dtype)
    while_transforming = (mixed + count * operand) * nbytes
    while_multiplying = max(count * operand + product, operand + count * product) * nbytes
    partial_moments = frames * operator.epilogue.groups * tile_count(rows, columns) * _MOMENT_BYTES
    return max(while_transforming, while_multiplying, count * product * nbytes + partial_moments)
