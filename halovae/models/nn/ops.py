"""Functions that the exporter's tracer sees as one call, through torch's `__torch_function__` protocol."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import einops
import torch
from torch import Tensor
from torch.overrides import wrap_torch_function

Function = TypeVar("Function", bound=Callable[..., Any])


def traceable(function: Function) -> Function:
    """Hands a call to the tracer if a positional argument stands in for a tensor. Real tensors run `function`."""

    def arguments_to_inspect(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
        return args

    return cast(Function, wrap_torch_function(arguments_to_inspect)(function))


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
def drop_frames(x: Tensor, count: int) -> Tensor:
    """Returns (B, C, T, H, W) without its first `count` frames. Unlike a slice, it may stand in a delay line."""
    return x[:, :, count:]


@traceable
def widen(x: Tensor) -> Tensor:
    """Returns `x` in float32, or as it is if its type is wider."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


@traceable
def append_rows(x: Tensor, rows: Tensor) -> Tensor:
    """Appends the constant `rows` (n, width) to every matrix of `x` (..., rows, width)."""
    return torch.cat([x, rows.to(x).expand(*x.shape[:-2], -1, -1)], dim=-2)


@traceable
def centred_angles(like: Tensor, count: int, rates: Sequence[float]) -> Tensor:
    """Returns (count, rates): the centres of `count` equal cells between -1 and 1, times each rate.

    The result is on the device of `like`, in at least float32.
    """
    dtype = torch.promote_types(like.dtype, torch.float32)
    centres = (2 * torch.arange(count, dtype=dtype, device=like.device) + 1) / count - 1
    return torch.outer(centres, centres.new_tensor(rates))
