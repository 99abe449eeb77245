"""The cosines and sines that models feed to `Rotary`, for tokens on a grid of time, rows and columns."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from halovae.models.nn.ops import append_rows, centred_angles, repeat

Point: TypeAlias = tuple[int, int, int]  # time, row, column


class Table(NamedTuple):
    cos: Tensor
    sin: Tensor


def tile_table(latents: Tensor, channels: int, theta: float, extra_tokens: int) -> Table:
    """Returns MiniMax H3's table, with a token for each voxel of `latents` and then the extra ones.

    Each of the three axes spans -1 to 1, and turns a third of the `channels`. The extra tokens sit at 0.
    """
    if channels % 6:
        raise ValueError(f"three axes need a multiple of 6 turned channels, found {channels}")
    rates = [2 * math.pi * theta ** (-6 * pair / channels) for pair in range(channels // 6)]
    sizes = dict(zip("thw", latents.shape[2:], strict=True))
    angles_by_axis = []
    for axis, size in sizes.items():
        other_sizes = {other: sizes[other] for other in sizes if other != axis}
        along_axis = centred_angles(latents, size, rates)
        angles_by_axis.append(repeat(along_axis, f"{axis} k -> (t h w) k", **other_sizes))
    angles = append_rows(torch.cat(angles_by_axis, dim=1), torch.zeros(extra_tokens, channels // 2))
    return Table(torch.cos(angles), torch.sin(angles))


def wan_table(size: Point, head_width: int, theta: float = 10000.0) -> Table:
    """Returns Wan's table for interleaved pairs, as (tokens, head_width / 2), with a token for each point of a grid."""
    angles = _grid_angles([torch.arange(length) for length in size], head_width, theta)
    return Table(angles.cos().float(), angles.sin().float())


def _grid_angles(positions: Sequence[Tensor], head_width: int, theta: float) -> Tensor:
    """Returns (tokens, pairs) as Wan divides a head: rows and columns get width // 6 pairs each, and time the rest."""
    if head_width % 2:
        raise ValueError(f"a head's width must be even, found {head_width}")
    space_pairs = head_width // 6
    time_pairs = head_width // 2 - 2 * space_pairs
    grid = torch.cartesian_prod(*[along_axis.double() for along_axis in positions])  # (tokens, 3)
    angles_by_axis = []
    for axis, pairs in enumerate([time_pairs, space_pairs, space_pairs]):
        rates = theta ** -(torch.arange(pairs, dtype=torch.float64) / pairs)
        angles_by_axis.append(torch.outer(grid[:, axis], rates))
    return torch.cat(angles_by_axis, dim=1)


@dataclass(frozen=True)
class Segment:
    """A grid of `end - start` tokens along each axis, at positions spread evenly over `span` from `start`.

    A negative time span marks tokens whose factors are trained, not computed.
    """

    start: Point
    end: Point
    span: Point


def segment_table(
    batch: Sequence[Sequence[Segment]],
    tokens: int,
    head_width: int,
    trainable: Tensor | None = None,
    theta: float = 10000.0,
) -> Table:
    """Returns Wan S2V's table, as (batch, tokens, head_width / 2).

    Each item's segments lie end to end, and the tokens after them do not turn. `trainable` is (a segment's tokens,
    head_width / 2, 2), with cos and sin on the last axis. Gradients reach it.
    """
    device = None if trainable is None else trainable.device
    no_turn = torch.tensor([1.0, 0.0], device=device)
    items = []
    for segments in batch:
        parts = [_segment_factors(segment, head_width, trainable, theta).to(device) for segment in segments]
        covered = sum(len(part) for part in parts)
        if covered > tokens:
            raise ValueError(f"the segments hold {covered} tokens, and the sequence only {tokens}")
        parts.append(no_turn.expand(tokens - covered, head_width // 2, 2))
        items.append(torch.cat(parts))
    cos, sin = torch.stack(items).unbind(-1)
    return Table(cos, sin)


def _segment_factors(segment: Segment, head_width: int, trainable: Tensor | None, theta: float) -> Tensor:
    """Returns (the segment's tokens, head_width / 2, 2), with cos and sin on the last axis."""
    counts = [max(end - start, 0) for start, end in zip(segment.start, segment.end, strict=True)]
    tokens = math.prod(counts)
    shape = (tokens, head_width // 2, 2)
    if tokens == 0:
        return torch.empty(shape)
    start_time, end_time, time_span = segment.start[0], segment.end[0], segment.span[0]
    if time_span < 0:
        if trainable is None or trainable.shape != shape:
            raise ValueError(f"{segment} needs a trainable table of shape {shape}")
        return trainable.float()
    if min(segment.span) < 1 or start_time < 0 < end_time:
        raise ValueError(f"{segment} must have spans of at least 1, and must not cross time 0")
    positions = []
    for start, span, count in zip(segment.start, segment.span, counts, strict=True):
        # This is start + index * (span - 1) / steps. In floats, rounding could truncate a position one too low.
        steps = max(count - 1, 1)
        positions.append(torch.div(start * steps + torch.arange(count) * (span - 1), steps, rounding_mode="trunc"))
    angles = _grid_angles(positions, head_width, theta)
    return torch.stack([angles.cos(), angles.sin()], dim=-1).float()
