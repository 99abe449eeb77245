"""Winograd's F(4x4, 3x3) in space: its matrices, its weights, and the convolutions that run by it.

It needs a quarter of the multiplications. But its operands and products are 2.25 times as large, and its weights four
times, so it pays only where there are many channels.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir
import torch
from torch import Tensor

from halovae._util.devices import exact_products
from halovae._util.quantities import ceil_div
from halovae._util.winograd import transforms
from halovae.bundle.dtypes import item_bytes
from halovae.bundle.folder import Bundle
from halovae.bundle.graphs import attributes_of
from halovae.bundle.manifest import SPATIAL_WINOGRAD, Stage, evaluate
from halovae.bundle.operators import Matrix
from halovae.runtime.backends.tuning import Tuning

TILE = 4  # the side of the square of pixels that one transform makes
TILE_INPUT = TILE + 2  # the side of the square that it reads
TILE_POINTS = TILE_INPUT**2
TILED_GROWTH = TILE_POINTS // 9  # of a filter's bytes
WIDE = 512  # channels

# On unrelated pixels, these points amplify rounding about twice along each axis.
TRANSFORMS = transforms((0.0, 1.5, -1.5, 0.625, -0.625))
INPUT_TRANSFORM: Matrix = tuple(map(tuple, TRANSFORMS.inputs.tolist()))
OUTPUT_TRANSFORM: Matrix = tuple(map(tuple, TRANSFORMS.outputs.tolist()))

_SHARE_FOR_TILING = 1 / 8  # of the memory, that the growth of the weights may take
_SOME_SIZES = {"h": 64, "w": 64, "full": 64, "n": 1, "t": 1}


class Widths(NamedTuple):
    inputs: int
    outputs: int

    def __str__(self) -> str:
        return f"{self.inputs}-{self.outputs}"

    @property
    def can_be_tuned(self) -> bool:
        return min(self) >= WIDE // 2


def tile_count(rows: int, columns: int) -> int:
    return ceil_div(rows, TILE) * ceil_div(columns, TILE)


def widths_of(node: ir.Node) -> Widths | None:
    """Returns those of one group of a 3x3 convolution that has no bias and no stride, and None for any other node."""
    if node.op_type != "Conv" or len(node.inputs) != 2:
        return None
    weights = node.inputs[1]
    assert weights is not None and weights.const_value is not None
    all_outputs, inputs, *filter_size = weights.const_value.shape.numpy()
    attributes = attributes_of(node)
    top, left, bottom, right = attributes["pads"]
    is_plain = filter_size == [3, 3] and tuple(attributes["strides"]) == (1, 1) and (top, left) == (bottom, right)
    return Widths(inputs, all_outputs // attributes["group"]) if is_plain else None


@dataclass
class ConvChoice:
    """Chooses the convolutions to transform: as the tuning says for their widths, and otherwise the wide ones."""

    tuning: Tuning

    def __call__(self, node: ir.Node) -> bool:
        widths = widths_of(node)
        return widths is not None and self.takes(widths)

    def takes(self, widths: Widths) -> bool:
        return widths.can_be_tuned and self.tuning.spatial_winograd.get(str(widths), max(widths) >= WIDE)

    def by_widths(self, nodes: Iterable[ir.Node]) -> dict[str, bool]:
        """Returns the choice for each of these nodes' widths that can be tuned."""
        found = {widths for widths in map(widths_of, nodes) if widths is not None and widths.can_be_tuned}
        return {str(widths): self.takes(widths) for widths in sorted(found)}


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
    least_item_bytes = min(map(item_bytes, manifest.dtypes.values()))
    least_bytes = (WIDE // 2) ** 2 * 9 * least_item_bytes  # a lighter stage's graph need not be read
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


def tiled_weights(filters: Tensor) -> tuple[Tensor, Tensor]:
    """Turns (outputs, inputs, 3, 3) into a matrix for each point, (points, outputs, inputs), and returns their scale.

    The matrices are divided by the scale, which leaves no row longer than 1. So whatever the size of the weights, a
    product is no larger than the length of one pixel's normalised channels.
    """
    outputs, inputs, _, _ = filters.shape
    of_nine_taps = torch.kron(TRANSFORMS.taps, TRANSFORMS.taps).to(filters.device, torch.float32)
    with exact_products():
        points = (of_nine_taps @ filters.float().permute(2, 3, 0, 1).reshape(9, -1)).view(-1, outputs, inputs)
    scale = points.norm(dim=2).amax().clamp_min(torch.finfo(torch.float32).tiny)
    # The output transform amplifies rounding, and float16 has three more bits than bfloat16.
    dtype = torch.float16 if filters.itemsize == 2 else filters.dtype
    return points.div_(scale).to(dtype), scale.view(1)
