"""Functions that a tracer sees whole, through torch's `__torch_function__` protocol."""

from collections.abc import Callable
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
