"""A bundle has no gradients. Its results say so in `backward`, where they would otherwise count as constants."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from halovae.errors import InputError


def refuse_gradient() -> NoReturn:
    raise InputError(
        "a gradient has reached a VAE that halovae runs from a bundle, which has none. Use the original VAE or "
        "`halovae.accelerate`, which gives the original's gradient; if none is wanted, detach the VAE's input"
    )


class _Refusal(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, source: Tensor, result: Callable[[], Tensor]) -> Tensor:
        return result()  # as an argument, it would come back as a view that the caller may not change in place

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> NoReturn:
        refuse_gradient()


def depending_on(source: Tensor | None, result: Tensor) -> Tensor:
    """Returns `result`, with a `backward` that raises if autograd is following `source`."""
    if source is None or not source.requires_grad or not torch.is_grad_enabled() or not result.is_floating_point():
        return result
    return _Refusal.apply(source, result.detach)
