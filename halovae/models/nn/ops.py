"""Functions that a tracer sees whole, through torch's `__torch_function__` protocol."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import einops
import torch
from torch import Tensor
from torch.overrides import wrap_torch_function

F = TypeVar("F", bound=Callable[..., Any])


def traceable(function: F) -> F:
    """Hand calls to any argument that is a stand-in for a tensor. Real tensors run `function` as it is."""
    return cast(F, wrap_torch_function(lambda *args, **kwargs: args)(function))


@traceable
def rearrange(x: Tensor, pattern: str, **sizes: int) -> Tensor:
    return einops.rearrange(x, pattern, **sizes)


@traceable
def repeat(x: Tensor, pattern: str, **sizes: int) -> Tensor:
    return einops.repeat(x, pattern, **sizes)


@traceable
def average(x: Tensor, pattern: str, **sizes: int) -> Tensor:
    return einops.reduce(x, pattern, "mean", **sizes)


@traceable
def widen(x: Tensor) -> Tensor:
    """`x` in float32, or wider if it already is."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


@traceable
def append_rows(x: Tensor, rows: Tensor) -> Tensor:
    """Constant `rows` (n, width) after those of every (..., rows, width) in `x`."""
    return torch.cat([x, rows.to(x).expand(*x.shape[:-2], -1, -1)], dim=-2)


@traceable
def centred_angles(like: Tensor, count: int, rates: Sequence[float]) -> Tensor:
    """(count, rates): the centres of `count` equal cells between -1 and 1, times each rate. At least float32."""
    dtype = torch.promote_types(like.dtype, torch.float32)
    centres = (2 * torch.arange(count, dtype=dtype, device=like.device) + 1) / count - 1
    return torch.outer(centres, centres.new_tensor(rates))
