"""Makes a CPU round the half types as a GPU does, so that precision can be measured without one."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
import triton.language as tl
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from halovae.runtime.backends.triton.kernels import launching

_BLOCK_GROWTH = 64  # the interpreter is fastest on large blocks; the tests want several blocks in a small frame
_PRODUCTS = ("convolution", "_convolution", "mm", "bmm", "addmm", "baddbmm")


class _ProductsInFloat32(TorchDispatchMode):
    """A GPU sums a product in float32, and rounds once. That is also many times faster than a CPU's half types."""

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if function.overloadpacket.__name__ not in _PRODUCTS:
            return function(*args, **kwargs)
        out = kwargs.pop("out", None)
        result = function.overloadpacket(*pytree.tree_map_only(Tensor, Tensor.float, args), **kwargs)
        return result.to(args[0].dtype) if out is None else out.copy_(result)


@contextmanager
def rounding_as_a_gpu() -> Iterator[None]:
    plain_cast = InterpreterBuilder.cast_impl

    def cast(builder: InterpreterBuilder, source: TensorHandle, target: Any) -> TensorHandle:
        """Triton's interpreter truncates to bfloat16, where a GPU takes the nearest value. It also widens slowly."""
        types = (source.dtype.scalar, target.scalar)
        if types == (tl.float32, tl.bfloat16):
            return TensorHandle(torch.tensor(source.data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)
        if types == (tl.bfloat16, tl.float32):
            return TensorHandle(torch.tensor(source.data).view(torch.bfloat16).float().numpy(), tl.float32)
        return plain_cast(builder, source, target)

    with (
        mock.patch.object(InterpreterBuilder, "cast_impl", cast),
        mock.patch.object(launching, "BLOCK_GROWTH", _BLOCK_GROWTH),
        _ProductsInFloat32(),
    ):
        yield
