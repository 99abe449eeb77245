"""Rotary position embeddings in real arithmetic. `rotary_tables` makes the angles that they turn by."""

from typing import Literal

import torch
from torch import Tensor, nn

from halovae.models.nn.ops import rearrange, traceable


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
