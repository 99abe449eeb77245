"""Runs torch's operators as a GPU would take them: on one device, on its current stream, or into a capture."""

from functools import cache

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from cuda_double.machine import Machine, Product
from cuda_double.memory import Allocation, allocation_of, gpu_of
from cuda_double.placement import present

aten = torch.ops.aten
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_MATRIX_PRODUCTS = {aten.mm, aten.bmm, aten.addmm, aten.baddbmm}
_TAKE_INDICES_FROM_THE_HOST = {aten.index, aten.index_put_, aten.index_put, aten._index_put_impl_}
_WAIT_FOR_THEIR_RESULT = {aten._local_scalar_dense, aten.equal, aten.allclose, aten.nonzero, aten.masked_select}


class Operations(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False  # or torch would import its compiler, which takes seconds

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if Machine.active is None:
            return function(*args, **kwargs)
        if _is_composite(function):  # in inference mode, these arrive whole
            with self:
                return function._op_dk(_COMPOSITE, *args, **kwargs)
        with torch._C.DisableTorchFunction():
            if function.is_view:
                return function(*args, **kwargs)
            if function is aten.copy_.default and (args[1].ndim > 0 or gpu_of(args[1]) or not gpu_of(args[0])):
                return _copy(Machine.active, *args, **kwargs)
            return _run(Machine.active, function, args, kwargs)


@cache
def _is_composite(function):
    return torch._C._dispatch_has_kernel_for_dispatch_key(function.name(), _COMPOSITE)


@cache
def _written(function):
    """Returns the positions and the names of the arguments that an operator writes."""
    arguments = enumerate(function._schema.arguments)
    return [(index, each.name) for index, each in arguments if each.alias_info and each.alias_info.is_write]


@cache
def _is_a_factory(function):
    """It reads no tensor's values."""
    return function is not aten._to_copy.default and any(each.name == "device" for each in function._schema.arguments)


def _tensors(values):
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += _tensors(value)
    return found


def _run(machine, function, args, kwargs):
    title, inputs = str(function), _tensors([*args, *kwargs.values()])
    writes = _tensors([args[index] if index < len(args) else kwargs.get(name) for index, name in _written(function)])
    if _is_a_factory(function):
        follows_a_tensor = inputs and not present.place.is_stated
        gpu, reads = gpu_of(inputs[0]) if follows_a_tensor else present.place.gpu, []
    else:
        gpu, reads = _common_gpu(machine, function, inputs), inputs
    if gpu is None:
        return _run_on_the_host(machine, function, args, kwargs, reads, writes)

    stream = machine.current_stream(gpu)
    _note_a_product(machine, function, args)
    if stream.capture is not None and writes:
        stream.capture.add(_call, function, args, kwargs)
        machine.enqueue(stream, title, reads, writes)
        if not function._schema.returns:
            return None
        return writes[0] if len(writes) == 1 else tuple(writes)
    result = function(*args, **kwargs)
    made = [tensor for tensor in _tensors([result]) if allocation_of(tensor) is None and not tensor.is_meta]
    for tensor in made:
        machine.allocate(tensor, gpu)
    if "empty" in title:
        return result
    machine.enqueue(stream, title, reads, writes + made)
    if function.overloadpacket in _WAIT_FOR_THEIR_RESULT:
        machine.wait_for_stream(stream, title)
    if stream.capture is not None and made:
        stream.capture.add(_refill, _tensors([result]), function, args, kwargs)
    return result


def _run_on_the_host(machine, function, args, kwargs, reads, writes):
    for tensor in reads:
        machine.touch(machine.host, function, tensor, is_write=any(tensor is written for written in writes))
    result = function(*args, **kwargs)
    if present.place.is_pinned and _is_a_factory(function):
        result.untyped_storage().allocation = Allocation()
    return result


def _call(function, args, kwargs):
    function(*args, **kwargs)


def _refill(tensors, function, args, kwargs):
    for tensor, new in zip(tensors, _tensors([function(*args, **kwargs)]), strict=True):
        tensor.copy_(new)


def _common_gpu(machine, function, tensors):
    if function.overloadpacket in _TAKE_INDICES_FROM_THE_HOST and gpu_of(tensors[0]):
        tensors = [tensor for tensor in tensors if tensor.is_floating_point() or gpu_of(tensor)]
    gpus = {gpu_of(tensor) for tensor in tensors if tensor.ndim > 0 or gpu_of(tensor)}  # a number may be on the host
    if len(gpus) > 1:
        devices = sorted("cpu" if gpu is None else str(gpu.device) for gpu in gpus)
        machine.fail(f"{function} has tensors on {' and '.join(devices)}")
    return gpus.pop() if gpus else None


def _note_a_product(machine, function, args):
    is_convolution = function is aten.convolution.default
    if not is_convolution and function.overloadpacket not in _MATRIX_PRODUCTS:
        return
    dtype, matmul = args[0].dtype, torch.backends.cuda.matmul
    if dtype == torch.float32:
        is_inexact = (torch.backends.cudnn.conv if is_convolution else matmul).fp32_precision == "tf32"
    else:
        is_inexact = dtype == torch.float16 and not is_convolution and matmul.allow_fp16_accumulation
    machine.products.add(Product(is_convolution, dtype, is_inexact, is_convolution and torch.backends.cudnn.benchmark))


def _copy(machine, target, source, non_blocking=False):
    target_gpu, source_gpu = gpu_of(target), gpu_of(source)
    if target_gpu is None and source_gpu is None:
        return _run_on_the_host(machine, aten.copy_.default, (target, source), {}, [target, source], [target])
    stream = machine.current_stream(source_gpu or target_gpu)
    targets_stream = machine.current_stream(target_gpu or source_gpu)  # between two GPUs, torch orders it with both
    stream.follow(targets_stream.seen)
    machine.enqueue(stream, "a copy", [source], [target])
    targets_stream.follow(stream.seen)

    is_pageable = machine.record_of(target) is None or machine.record_of(source) is None
    if None in (target_gpu, source_gpu) and (not non_blocking or machine.record_of(target) is None):
        machine.wait_for_stream(stream, "a copy")
    if stream.capture is None:
        return target.copy_(source)
    if is_pageable:
        machine.fail("a capture copies from host memory that is not pinned")
    stream.capture.add(Tensor.copy_, target, source)
    return target
