"""Rotary position embeddings in real arithmetic, and their tables for tokens on a grid of time, rows and columns."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from halovae.models.nn.ops import append_rows, centred_angles, rearrange, repeat, traceable


class Rotary(nn.Module):
    """Turns the first channels of each head of (batch, tokens, heads, width) in pairs; the rest pass through.

    A pair is two neighbours if "interleaved", or a channel from each half of the turned ones if "half-split". `cos` and
    `sin` are (tokens, n), (batch, tokens, n) or (batch, tokens, heads, n). Their n counts pairs, or channels if
    `full_width`.
    """

    def __init__(self, layout: Literal["interleaved", "half-split"], full_width: bool = False) -> None:
        super().__init__()
        if layout not in ("interleaved", "half-split"):
            raise ValueError(f"the layout must be interleaved or half-split, found {layout!r}")
        self.interleaved = layout == "interleaved"
        self.full_width = full_width

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        cos, sin = self._per_pair(cos), self._per_pair(sin)
        pairs = cos.shape[-1]
        if 2 * pairs > x.shape[-1]:
            raise ValueError(f"the table turns {2 * pairs} channels, and a head has {x.shape[-1]}")
        return turn_pairs(x, cos, sin, self.interleaved)

    def _per_pair(self, factors: Tensor) -> Tensor:
        """Returns cosines or sines in a shape that broadcasts against (batch, tokens, heads, pairs)."""
        if len(factors.shape) == 2:
            factors = rearrange(factors, "s p -> 1 s 1 p")
        elif len(factors.shape) < 4:
            factors = rearrange(factors, "b s p -> b s 1 p")
        if not self.full_width:
            return factors
        pairs = factors.shape[-1] // 2
        return _half_split(factors, self.interleaved)[..., :pairs]


@traceable
def turn_pairs(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    pairs = cos.shape[-1]
    turning = _half_split(x[..., : 2 * pairs], interleaved)
    real, imaginary = turning[..., :pairs], turning[..., pairs:]
    turned = torch.cat([real * cos - imaginary * sin, real * sin + imaginary * cos], dim=-1)
    if interleaved:
        turned = rearrange(turned, "b s n (two p) -> b s n (p two)", two=2)
    return torch.cat([turned.to(x.dtype), x[..., 2 * pairs :]], dim=-1)


def _half_split(x: Tensor, interleaved: bool) -> Tensor:
    """Returns `x` with the first channel of every pair in its first half."""
    return rearrange(x, "b s n (p two) -> b s n (two p)", two=2) if interleaved else x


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
