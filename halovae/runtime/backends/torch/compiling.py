"""Runs a stage under `torch.compile`. Stages that differ only in their weights share one compilation."""

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils import dlpack

from halovae.bundle.manifest import Sizes
from halovae.runtime.backends.base import StageFunction

_MAX_COMPILATIONS = 8192  # each frame size takes one for each distinct stage

# The first `forward` that had each source code. Weights are arguments, so this keeps none alive.
_FORWARDS: dict[str, Any] = {}


def compiled_function(module: fx.GraphModule, weights: Sequence[Tensor]) -> StageFunction:
    """Returns the function of a module that takes (weights..., inputs..., outputs...). It compiles for each shape."""
    forward = _FORWARDS.setdefault(module.code, module.forward)

    def run(inputs: Sequence[Tensor], outputs: Sequence[Tensor], scratch: Tensor, sizes: Sizes) -> None:
        buffers = [_with_own_storage(tensor) for tensor in (*inputs, *outputs)]
        arguments = [*weights, *buffers]
        signature = tuple((tensor.shape, tensor.stride(), tensor.dtype, tensor.device) for tensor in arguments)
        _compiled(forward, signature)(*arguments)

    return run


def _with_own_storage(tensor: Tensor) -> Tensor:
    """Returns the same memory as a tensor that torch does not know to be a view.

    The executor's buffers are views of one arena. The compiler would take them for aliases, and optimise little.
    """
    return dlpack.from_dlpack(dlpack.to_dlpack(tensor))


@lru_cache(maxsize=_MAX_COMPILATIONS)
def _compiled(forward: MethodType, signature: Hashable) -> Callable[..., Any]:
    """Returns `forward`, compiled for one set of shapes. `signature` serves only as the cache's key."""
    # torch limits how often it compiles one code object, so each compilation gets a copy of the code.
    own_copy = FunctionType(forward.__code__.replace(), forward.__func__.__globals__)
    return torch.compile(MethodType(own_copy, forward.__self__), dynamic=False, fullgraph=True)
