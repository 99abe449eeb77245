"""Winograd's F(4x4, 3x3) in space: its matrices, and the convolutions for which a backend takes it as it loads them.

It needs a quarter of the multiplications. But its operands and products are 2.25 times as large, and its weights four
times, so it pays only where there are many channels.
"""

from collections.abc import Callable, Iterable

import onnx_ir as ir
import torch
from torch import Tensor

from halovae._util.arithmetic import ceil_div
from halovae._util.precision import exact_products
from halovae._util.winograd import transforms
from halovae.bundle.dtypes import item_bytes
from halovae.bundle.folder import Bundle
from halovae.bundle.graphs import attributes_of
from halovae.bundle.manifest import SPATIAL_WINOGRAD, Stage
from halovae.bundle.sizes import evaluate

TILE = 4  # the side of the square of pixels that one transform makes
TILE_INPUT = TILE + 2  # the side of the square that it reads
TILE_POINTS = TILE_INPUT**2
TILED_GROWTH = TILE_POINTS // 9  # of a filter's bytes
WIDE = 512  # channels

# On unrelated pixels, these points amplify rounding about twice along each axis.
TRANSFORMS = transforms((0.0, 1.5, -1.5, 0.625, -0.625))

_SHARE_FOR_TILING = 1 / 8  # of the memory, that the growth of the weights may take
_SOME_SIZES = {"h": 64, "w": 64, "full": 64, "n": 1, "t": 1}


def tile_count(rows: int, columns: int) -> int:
    return ceil_div(rows, TILE) * ceil_div(columns, TILE)


def filter_points(filters: Tensor) -> Tensor:
    """Turns (outputs, inputs, 3, 3) into a matrix for each point, (points, outputs, inputs), in float32."""
    outputs, inputs, _, _ = filters.shape
    of_nine_taps = torch.kron(TRANSFORMS.taps, TRANSFORMS.taps).to(filters.device, torch.float32)
    taps = filters.float().permute(2, 3, 0, 1).reshape(9, outputs * inputs)
    with exact_products():
        return (of_nine_taps @ taps).view(-1, outputs, inputs)


def is_wide_3x3(node: ir.Node, on_both_sides: bool = False) -> bool:
    """Whether a node is a convolution with no bias and no stride, each of whose groups is wide.

    A group's inputs or its outputs may be half as wide, unless it must be wide `on_both_sides`.
    """
    if node.op_type != "Conv" or len(node.inputs) != 2:
        return False
    weights = node.inputs[1]
    assert weights is not None and weights.const_value is not None
    all_outputs, inputs, *filter_size = weights.const_value.shape.numpy()
    attributes = attributes_of(node)
    outputs = all_outputs // attributes["group"]
    top, left, bottom, right = attributes["pads"]
    is_plain = filter_size == [3, 3] and tuple(attributes["strides"]) == (1, 1) and (top, left) == (bottom, right)
    narrowest = WIDE if on_both_sides else WIDE // 2
    return is_plain and max(inputs, outputs) >= WIDE and min(inputs, outputs) >= narrowest


def files_of(stage: Stage, constants: Iterable[ir.TensorProtocol | None]) -> set[str]:
    """Returns the manifest's names for the files that hold some of a stage's constants."""
    locations = tuple(str(constant.location) for constant in constants if isinstance(constant, ir.ExternalTensor))
    return {name for name in stage.weights if name.endswith(locations)}


def choose_files(bundle: Bundle, memory: int | None, candidates_of: Callable[[Stage], set[str]]) -> dict[str, set[str]]:
    """Returns the weights' files to transform, by the `graph` of each stage that has any.

    The longest programs come first, since they do most of a clip, and then the stages that make the most use of their
    weights. That goes on for as long as `memory` allows. None is no limit.
    """
    manifest = bundle.manifest
    if SPATIAL_WINOGRAD not in manifest.rewrites:
        return {}
    least_bytes = WIDE * (WIDE // 2) * 9 * item_bytes(manifest.dtype)  # a lighter stage's graph need not be read
    stages = [stage for part in manifest.parts.values() for stage in part.stages.values()]
    stages = [stage for stage in stages if stage.conv_multiplications != 0 and stage.weight_bytes >= least_bytes]
    of_longest = {
        part.stages[run.stage].graph for part in manifest.parts.values() for run in part.all_programs[-1].runs
    }

    def priority(stage: Stage) -> tuple[bool, float]:
        return stage.graph in of_longest, evaluate(stage.conv_multiplications, _SOME_SIZES) / stage.weight_bytes

    stages.sort(key=priority, reverse=True)
    by_stage: dict[str, set[str]] = {}
    chosen: set[str] = set()
    for stage in stages:
        files = candidates_of(stage)
        growth = (TILED_GROWTH - 1) * sum(bundle.file_size(name) for name in chosen | files)
        if files and (memory is None or growth <= _SHARE_FOR_TILING * memory):
            by_stage[stage.graph] = files
            chosen |= files
    return by_stage
