"""Functions in which every pixel of a frame of (B, C, T, H, W) takes part, so that bands must combine their results.

What they make of a whole frame is a frame of one pixel, in float32. Channels are divided among the `heads` in order.
"""

import einops
from torch import Tensor
from torch.nn import functional

from halovae.models.nn.ops import rearrange, traceable, widen


@traceable
def frame_mean(x: Tensor) -> Tensor:
    return widen(x).mean(dim=(3, 4), keepdim=True)


@traceable
def frame_sum(x: Tensor) -> Tensor:
    return widen(x).sum(dim=(3, 4), keepdim=True)


@traceable
def outer_sum(left: Tensor, right: Tensor, heads: int) -> Tensor:
    """Returns a matrix for each head, row by row: the sum over the frame of each pixel's outer product."""
    matrices = _as_matrices(widen(left), heads) @ _as_matrices(widen(right), heads).mT
    return einops.rearrange(matrices, "b t g i j -> b (g i j) t 1 1")


@traceable
def times_matrix(matrices: Tensor, x: Tensor, heads: int) -> Tensor:
    """Multiplies each pixel by its frame's matrices, which are laid out as `outer_sum` gives them."""
    matrices = einops.rearrange(widen(matrices), "b (g i j) t 1 1 -> b t g i j", g=heads, j=x.shape[1] // heads)
    return einops.rearrange(matrices @ _as_matrices(widen(x), heads), "b t g i (h w) -> b (g i) t h w", h=x.shape[3])


def _as_matrices(x: Tensor, heads: int) -> Tensor:
    return einops.rearrange(x, "b (g c) t h w -> b t g c (h w)", g=heads)


def attention(queries: Tensor, keys: Tensor, values: Tensor, heads: int) -> Tensor:
    """Scaled dot-product attention among a frame's pixels. All three have equally many channels."""
    by_head = [rearrange(x, "b (g c) t h w -> b c (t g) h w", g=heads) for x in (queries, keys, values)]
    return rearrange(one_head(*by_head), "b c (t g) h w -> b (g c) t h w", g=heads)


@traceable
def one_head(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    q, k, v = (einops.rearrange(x, "b c t h w -> b t (h w) c") for x in (queries, keys, values))
    mixed = functional.scaled_dot_product_attention(q, k, v)
    return einops.rearrange(mixed, "b t (h w) c -> b c t h w", h=queries.shape[3])
