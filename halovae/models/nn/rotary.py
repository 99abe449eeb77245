"""Rotary position embeddings in real arithmetic, and the tables that models feed them.

A table is a pair (cos, sin) that broadcasts against (batch, tokens, heads, pairs).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import torch
from torch import Tensor, nn

from halovae.models.nn.ops import append_rows, centred_angles, rearrange, repeat, traceable

Table: TypeAlias = tuple[Tensor, Tensor]
Point: TypeAlias = tuple[int, int, int]  # time, row, column


class Rotary(nn.Module):
    """Turns the first channels of each head of (batch, tokens, heads, width) in pairs; the rest pass through.

    A pair is two neighbours if "interleaved", or a channel from each half of the turned ones if "half-split". Tables
    are (tokens, n), (batch, tokens, n) or (batch, tokens, heads, n), where n counts pairs, or with `full_width`,
    channels.
    """

    def __init__(self, layout: Literal["interleaved", "half-split"], full_width: bool = False) -> None:
        super().__init__()
        if layout not in ("interleaved", "half-split"):
            raise ValueError(f"the layout must be interleaved or half-split, found {layout!r}")
        self.interleaved, self.full_width = layout == "interleaved", full_width

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        cos, sin = self._per_pair(cos), self._per_pair(sin)
        pairs = cos.shape[-1]
        if 2 * pairs > x.shape[-1]:
            raise ValueError(f"the table turns {2 * pairs} channels, and a head has {x.shape[-1]}")
        return turn_pairs(x, cos, sin, self.interleaved)

    def _per_pair(self, table: Tensor) -> Tensor:
        if len(table.shape) < 4:
            table = rearrange(table, "s p -> 1 s 1 p" if len(table.shape) == 2 else "b s p -> b s 1 p")
        return _halves(table, self.interleaved)[..., : table.shape[-1] // 2] if self.full_width else table


@traceable
def turn_pairs(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    pairs = cos.shape[-1]
    turned = _halves(x[..., : 2 * pairs], interleaved)
    a, b = turned[..., :pairs], turned[..., pairs:]
    turned = torch.cat([a * cos - b * sin, a * sin + b * cos], dim=-1)
    if interleaved:
        turned = rearrange(turned, "b s n (two p) -> b s n (p two)", two=2)
    return torch.cat([turned.to(x.dtype), x[..., 2 * pairs :]], dim=-1)


def _halves(x: Tensor, interleaved: bool) -> Tensor:
    return rearrange(x, "b s n (p two) -> b s n (two p)", two=2) if interleaved else x


def tile_table(clip: Tensor, channels: int, theta: float, extra_tokens: int) -> Table:
    """MiniMax H3's, for the (t, y, x) tokens of `clip`: each axis spans -1 to 1, and extra tokens sit at 0."""
    if channels % 6:
        raise ValueError(f"three axes need a multiple of 6 turned channels, found {channels}")
    rates = [2 * math.pi * theta ** (-6 * k / channels) for k in range(channels // 6)]
    sizes = dict(zip("thw", clip.shape[2:], strict=True))
    axes = [
        repeat(
            centred_angles(clip, size, rates), f"{axis} k -> (t h w) k", **{a: n for a, n in sizes.items() if a != axis}
        )
        for axis, size in sizes.items()
    ]
    angles = append_rows(torch.cat(axes, dim=1), torch.zeros(extra_tokens, channels // 2))
    return torch.cos(angles), torch.sin(angles)


def _grid_angles(positions: Sequence[Tensor], head_width: int, theta: float) -> Tensor:
    """Wan's split: rows and columns get 2 * floor(width / 6) channels each, and time the rest."""
    if head_width % 2:
        raise ValueError(f"a head's width must be even, found {head_width}")
    side = head_width // 6
    grid = torch.cartesian_prod(*(axis.double() for axis in positions))
    rates = [theta ** -(torch.arange(n, dtype=torch.float64) / n) for n in (head_width // 2 - 2 * side, side, side)]
    return torch.cat([torch.outer(grid[:, axis], rates[axis]) for axis in range(3)], dim=1)


def wan_table(size: Point, head_width: int, theta: float = 10000.0) -> Table:
    """(tokens, head_width / 2), for a (t, y, x) grid of interleaved pairs."""
    angles = _grid_angles([torch.arange(n) for n in size], head_width, theta)
    return angles.cos().float(), angles.sin().float()


@dataclass(frozen=True)
class Segment:
    """`end - start` tokens along each axis, at positions spread evenly over `span` from `start`.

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
    """Wan S2V's, (batch, tokens, head_width / 2): each item's segments end to end, and no turn for tokens after them.

    `trainable` is (a segment's tokens, head_width / 2, 2), with cos and sin last. Gradients reach it.
    """
    device = None if trainable is None else trainable.device
    items = []
    for segments in batch:
        parts = [_segment(segment, head_width, trainable, theta).to(device) for segment in segments]
        if (left := tokens - sum(map(len, parts))) < 0:
            raise ValueError(f"the segments hold {tokens - left} tokens, and the sequence only {tokens}")
        items.append(torch.cat([*parts, torch.tensor([1.0, 0.0], device=device).expand(left, head_width // 2, 2)]))
    cos, sin = torch.stack(items).unbind(-1)
    return cos, sin


def _segment(segment: Segment, head_width: int, trainable: Tensor | None, theta: float) -> Tensor:
    counts = [max(end - start, 0) for start, end in zip(segment.start, segment.end, strict=True)]
    shape = (math.prod(counts), head_width // 2, 2)
    if not shape[0]:
        return torch.empty(shape)
    if segment.span[0] < 0:
        if trainable is None or trainable.shape != shape:
            raise ValueError(f"{segment} needs a trainable table of shape {shape}")
        return trainable.float()
    if min(segment.span) < 1 or segment.start[0] < 0 < segment.end[0]:
        raise ValueError(f"{segment} must have spans of at least 1, and must not cross time 0")
    positions = []
    for start, span, count in zip(segment.start, segment.span, counts, strict=True):
        steps = max(count - 1, 1)  # in whole numbers, so that no position is truncated a step too low
        positions.append(torch.div(start * steps + torch.arange(count) * (span - 1), steps, rounding_mode="trunc"))
    angles = _grid_angles(positions, head_width, theta)
    return torch.stack([angles.cos(), angles.sin()], dim=-1).float()
