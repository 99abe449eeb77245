"""Runs the wide 3x3 convolutions of a float32 bundle by Winograd in space, in standard operators, on the CPU.

The transformed weights are inputs of a stage's graph, so that all sessions share them.
"""

from collections.abc import Hashable, Iterable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from halovae.bundle.dtypes import item_bytes
from halovae.bundle.folder import Bundle
from halovae.bundle.graphs import attributes_of, spec_of
from halovae.bundle.manifest import Sizes, Stage, TensorSpec
from halovae.runtime.backends import spatial_winograd
from halovae.runtime.backends.spatial_winograd import TILE, TILE_INPUT, TILE_POINTS, TILED_GROWTH, TRANSFORMS
from halovae.runtime.backends.tuning import Tuning
from halovae.runtime.planning.footprint import Footprint


class _WideConv(NamedTuple):
    operand: TensorSpec
    result: TensorSpec


class TiledConvs(Footprint):
    """Chooses the convolutions, counts their memory, and rewrites their stages."""

    def __init__(self, bundle: Bundle, memory: int | None, tuning: Tuning) -> None:
        self._bundle, self._memory = bundle, memory
        # On a CPU, those that are wide on one side only, such as Wan 2.1's, gain nothing.
        self._is_tiled = spatial_winograd.ConvChoice(tuning, on_both_sides=True)
        self._convs: dict[str, list[_WideConv]] = {}  # by the stage's `graph`
        self._points: dict[Hashable, Tensor] = {}

    @cached_property
    def files(self) -> dict[str, set[str]]:
        return spatial_winograd.choose_files(self._bundle, self._memory, self._wide_files)

    def _wide_files(self, stage: Stage) -> set[str]:
        if stage.has_half_ports:  # it belongs to a part of another type
            return set()
        nodes = list(filter(self._is_tiled, ir.load(self._bundle.graph_alone(stage)).graph))
        self._convs[stage.graph] = [_WideConv(spec_of(_operand(node)), spec_of(node.outputs[0])) for node in nodes]
        return spatial_winograd.files_of(stage, map(_filters, nodes))

    def tunable_widths(self) -> dict[str, bool]:
        stages = [stage for part in self._bundle.manifest.parts.values() for stage in part.stages.values()]
        return self._is_tiled.by_widths(
            node for stage in stages for node in ir.load(self._bundle.graph_alone(stage)).graph
        )

    def weight_bytes(self, stages: Iterable[Stage]) -> int:
        total, shared = 0, set()
        for stage in stages:
            files = self.files.get(stage.graph, set())
            total += stage.weight_bytes - sum(map(self._bundle.file_size, files))
            shared |= files
        return total + TILED_GROWTH * sum(map(self._bundle.file_size, shared))

    def scratch_bytes(self, stage: Stage, sizes: Sizes) -> int:
        return super().scratch_bytes(stage, sizes) + 2 * item_bytes("float32") * self._most_points(stage, sizes)

    def _most_points(self, stage: Stage, sizes: Sizes) -> int:
        """Returns the elements of the largest transformed tensor. Each step of a convolution makes one of another."""
        if stage.graph not in self.files:
            return 0
        most = 0
        for conv in self._convs[stage.graph]:
            frames, outputs, rows, columns = conv.result.resolve(sizes)
            channels = max(outputs, conv.operand.resolve(sizes)[1])
            most = max(most, frames * channels * TILE_POINTS * spatial_winograd.tile_count(rows, columns))
        return most

    def rewritten(self, stage: Stage) -> tuple[bytes, dict[str, Tensor]]:
        """Returns a stage's model with its other weights inside, and the tensors for the inputs that it has gained."""
        model = ir.load(self._bundle.graph(stage))
        graph, new_inputs = model.graph, {}
        for index, node in enumerate(list(filter(self._is_tiled, graph))):
            name = f"points{index}"
            new_inputs[name] = self._points_of(node)
            points = ir.val(name, ir.DataType.FLOAT, ir.Shape(new_inputs[name].shape))
            graph.inputs.append(points)
            tape = ir.tape.Tape()
            result = _tiled_conv(tape, node, points)
            ir.convenience.replace_nodes_and_values(graph, node, [node], tape.nodes, node.outputs, [result])
        for name, value in list(graph.initializers.items()):
            if not value.uses():
                del graph.initializers[name]
        return ir.to_proto(ir.external_data.load_to_model(model)).SerializeToString(), new_inputs

    def _points_of(self, node: ir.Node) -> Tensor:
        """Returns a convolution's transformed weights, as (groups, points, outputs, inputs)."""
        filters, groups = _filters(node), attributes_of(node)["group"]
        key = (str(filters.location), filters.shape.numpy(), groups)  # files are named by content, whatever its shape
        if key not in self._points:
            by_group = torch.tensor(filters.numpy()).chunk(groups)
            self._points[key] = torch.stack([spatial_winograd.filter_points(group) for group in by_group])
        return self._points[key]

    def release(self) -> None:
        self._points.clear()


def _operand(conv: ir.Node) -> ir.Value:
    assert conv.inputs[0] is not None
    return conv.inputs[0]


def _filters(conv: ir.Node) -> ir.ExternalTensor:
    assert conv.inputs[1] is not None and isinstance(conv.inputs[1].const_value, ir.ExternalTensor)
    return conv.inputs[1].const_value


def _tiled_conv(tape: ir.tape.Tape, conv: ir.Node, points: ir.Value) -> ir.Value:
    """Writes the operators that take the place of `conv`, and returns their result."""
    assert points.shape is not None
    groups, _, outputs, inputs = points.shape.numpy()
    pad_rows, pad_columns, _, _ = attributes_of(conv)["pads"]

    def constant(values: np.ndarray) -> ir.Value:
        return tape.op("Constant", [], {"value": ir.tensor(values)})

    def numbers(*values: int) -> ir.Value:
        return constant(np.array(values, np.int64))

    def reshape(x: ir.Value, *sizes: int | ir.Value) -> ir.Value:
        parts = [numbers(size) if isinstance(size, int) else size for size in sizes]
        return tape.op("Reshape", [x, tape.op("Concat", parts, {"axis": 0})])

    x = _operand(conv)
    frames, frame_size = tape.op("Shape", [x], {"end": 1}), tape.op("Shape", [x], {"start": 2})

    # The input transform is a strided convolution of each channel alone. The extra padding completes the last tiles.
    transform = torch.kron(TRANSFORMS.inputs, TRANSFORMS.inputs).float().view(TILE_POINTS, 1, TILE_INPUT, TILE_INPUT)
    pads = [pad_rows, pad_columns, pad_rows + TILE - 1, pad_columns + TILE - 1]
    planes = reshape(x, -1, 1, frame_size)
    tiles = tape.op("Conv", [planes, constant(transform.numpy())], {"pads": pads, "strides": [TILE, TILE]})
    grid = tape.op("Shape", [tiles], {"start": 2})  # the rows and columns of tiles

    operands = tape.op(
        "Transpose", [reshape(tiles, frames, groups, inputs, TILE_POINTS, -1)], {"perm": [1, 3, 2, 0, 4]}
    )
    products = tape.op("MatMul", [points, reshape(operands, groups, TILE_POINTS, inputs, -1)])

    one_axis = TRANSFORMS.outputs.float().contiguous()
    squares = tape.op(
        "MatMul", [constant(torch.kron(one_axis, one_axis).numpy()), reshape(products, groups, TILE_POINTS, -1)]
    )
    squares = reshape(squares, groups, TILE, TILE, outputs, frames, grid)
    squares = tape.op("Transpose", [squares], {"perm": [4, 0, 3, 5, 1, 6, 2]})  # each tile's pixels go to their places
    padded = reshape(squares, frames, groups * outputs, tape.op("Mul", [grid, numbers(TILE)]))
    size = tape.op("Add", [frame_size, numbers(2 * pad_rows - 2, 2 * pad_columns - 2)])
    return tape.op("Slice", [padded, numbers(0, 0), size, numbers(2, 3)])
