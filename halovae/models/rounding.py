"""Runs an eager model in float32, and rounds its values where a bundle of a narrower type would."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_PRODUCTS = (functional.conv3d, functional.linear)
_SUMS = (torch.add, Tensor.add, Tensor.add_)


class Rounding(TorchFunctionMode):
    """Within it, a model computes in float32 whatever type its weights have, and needs no copy of them.

    The operands and results of products are rounded to `dtype`, and so are sums of frames. `largest` is the greatest
    magnitude among those values.
    """

    def __init__(self, dtype: str) -> None:
        super().__init__()
        self._dtype: torch.dtype = getattr(torch, dtype)
        self.largest = 0.0

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if hasattr(function, "__wrapped__"):  # a traceable layer
            with self:
                return function.__wrapped__(*args, **kwargs)
        if function.__name__ == "__get__":  # of an attribute, such as a weight's shape
            return function(*args)
        args, kwargs = [_widened(arg) for arg in args], {name: _widened(arg) for name, arg in kwargs.items()}
        if self._dtype == torch.float32:
            return function(*args, **kwargs)
        if function in _PRODUCTS:
            x, weight, *others = args
            return self._rounded(function(self._rounded(x), self._rounded(weight), *others, **kwargs))
        if function is functional.scaled_dot_product_attention:
            return self._attention(*args[:3])
        result = function(*args, **kwargs)
        return self._rounded(result) if function in _SUMS and _are_frames(*args[:2]) else result

    def _attention(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Rounds the scores too, as a backend does that has no fused attention."""
        scores = self._rounded(queries * queries.shape[-1] ** -0.5 @ keys.mT)
        return self._rounded(scores.softmax(dim=-1)) @ values

    def _rounded(self, x: Tensor) -> Tensor:
        low, high = x.aminmax()
        self.largest = max(self.largest, -float(low), float(high))
        return x.to(self._dtype).float()


def _are_frames(first: Any, second: Any) -> bool:
    """Tells a residual step from a norm's sum with its epsilon or its shift, which stays in float32."""
    return isinstance(first, Tensor) and isinstance(second, Tensor) and first.ndim == 5 and first.shape == second.shape


def _widened(arg: Any) -> Any:
    return arg.float() if isinstance(arg, Tensor) and arg.is_floating_point() else arg
