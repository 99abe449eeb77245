"""Where tensors are, as Python sees it: `device`, `to`, the factories' arguments, and the like."""

import threading
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from cuda_double.machine import Gpu, Machine
from cuda_double.memory import gpu_of

_CPU = torch.device("cpu")


class Place(NamedTuple):
    """Where the present call makes new tensors."""

    gpu: Gpu | None = None
    is_pinned: bool = False
    is_stated: bool = False  # or else it only follows the call's first tensor


class _Present(threading.local):
    place = Place()


present = _Present()


@contextmanager
def _placed(place):
    before, present.place = present.place, place
    try:
        yield
    finally:
        present.place = before


def _gpu_named(device):
    is_a_gpu = isinstance(device, int) or torch.device(device).type == "cuda"
    return Machine.active.gpu(device) if is_a_gpu else None


def _device(tensor):
    gpu = gpu_of(tensor)
    return tensor.device if gpu is None else gpu.device


def _to(tensor, *args, copy=False, **kwargs):
    if args and isinstance(args[0], Tensor):
        args = (_device(args[0]), args[0].dtype, *args[1:])
    device, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*args, **kwargs)
    layout = {"dtype": dtype or tensor.dtype, "memory_format": memory_format or torch.preserve_format}
    source = gpu_of(tensor)
    target = source if device is None else _gpu_named(device)
    if target is source or (device is not None and device.type == "meta"):
        return tensor.to(device=device if target is None else None, copy=copy, **layout)
    with _placed(Place(target, is_pinned=target is None and non_blocking, is_stated=True)):
        moved = torch.empty_like(tensor, device=_CPU, **layout)
    return moved.copy_(tensor, non_blocking=non_blocking)


def _from_data(function):
    def make(data, *args, device=None, **kwargs):
        if device is None or _gpu_named(device) is None:
            return function(data, *args, device=device, **kwargs)
        return _to(function(data, *args, **kwargs), device)

    return make


def _pin_memory(tensor):
    with _placed(Place(is_pinned=True, is_stated=True)):
        pinned = torch.empty_like(tensor)
    return pinned.copy_(tensor)


def _on_the_host(function):
    def read(tensor, *args, **kwargs):
        if gpu_of(tensor) is not None:
            Machine.active.fail(f"{function.__name__} takes a tensor on the host, not on {_device(tensor)}")
        Machine.active.touch(Machine.active.host, function.__name__, tensor, is_write=False)
        return function(tensor, *args, **kwargs)

    return read


_SPECIAL = {
    Tensor.device.__get__: _device,
    Tensor.is_cuda.__get__: lambda tensor: gpu_of(tensor) is not None,
    Tensor.is_cpu.__get__: lambda tensor: _device(tensor).type == "cpu",
    Tensor.to: _to,
    Tensor.type_as: _to,
    Tensor.cpu: lambda tensor: _to(tensor, _CPU),
    Tensor.cuda: lambda tensor, device=None: _to(tensor, Machine.active.gpu(device).device),
    Tensor.pin_memory: _pin_memory,
    Tensor.is_pinned: lambda tensor: gpu_of(tensor) is None and Machine.active.record_of(tensor) is not None,
    Tensor.numpy: _on_the_host(Tensor.numpy),
    Tensor.__array__: _on_the_host(Tensor.__array__),
    Tensor.__reduce_ex__: _on_the_host(Tensor.__reduce_ex__),
    Tensor.tolist: lambda tensor: _on_the_host(Tensor.tolist)(_to(tensor, _CPU) if gpu_of(tensor) else tensor),
    Tensor.new_tensor: lambda tensor, data: _to(tensor.new_tensor(data), _device(tensor)),
    torch.tensor: _from_data(torch.tensor),
    torch.as_tensor: _from_data(torch.as_tensor),
    torch._C._nn._parse_to: torch._C._nn._parse_to,
}
# These are asked for all the time, and make no tensor.
_PLAIN = {Tensor.shape.__get__, Tensor.dtype.__get__, Tensor.ndim.__get__, Tensor.stride, Tensor.data_ptr, Tensor.numel}


class Placement(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function in _PLAIN or Machine.active is None:
            return function(*args, **kwargs)
        if special := _SPECIAL.get(function):
            return special(*args, **kwargs)
        if kwargs.get("device") is not None or kwargs.get("pin_memory"):
            gpu = _gpu_named(kwargs.get("device", _CPU))
            place = Place(gpu, bool(kwargs.pop("pin_memory", False)), is_stated=True)
            kwargs = kwargs if gpu is None else {**kwargs, "device": _CPU}
            if gpu is not None and kwargs.get("generator") is not None:
                Machine.active.fail(f"{function.__name__} on {gpu.device} has a generator of the CPU")
        else:
            place = Place(gpu_of(args[0]) if args and isinstance(args[0], Tensor) else None)
        with _placed(place):
            return function(*args, **kwargs)
