"""NCCL over gloo. Every group takes tensors on one GPU, and sends them on a stream of its own.

An exchange with a lost rank raises nothing. It leaves the GPU stuck until the group is aborted.
"""

import os
import weakref
from datetime import timedelta
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist

from cuda_double.machine import Machine, unobserved
from cuda_double.memory import gpu_of
from cuda_double.streams import Stream, current_stream

_GLOO = dist.ProcessGroup.BackendType.GLOO
_REAL = {name: getattr(dist, name) for name in ("all_reduce", "all_to_all_single", "init_process_group")}
_REAL |= {name: getattr(dist.ProcessGroup, name) for name in ("broadcast", "_register_backend", "_set_default_backend")}


class Communicator:
    def __init__(self, device=None, is_stated=False):
        """With no `device`, it takes the GPU of its first tensor. `is_stated` says that the device is a `device_id`."""
        self.device, self.is_stated = device, is_stated
        self.group, self.stream = None, None
        self.graphs = weakref.WeakSet()  # that hold one of its exchanges
        self.has_lost_a_rank = self.is_aborted = False
        self.interface = None
        Machine.active.communicators.append(self)

    @property
    def is_stuck(self):
        return self.has_lost_a_rank and not self.is_aborted

    def exchange(self, send, reads, writes):
        """`send` takes the tensors, and exchanges them over gloo."""
        machine = Machine.active
        if self.is_aborted:
            raise dist.DistBackendError("NCCL communicator was aborted")
        for tensor in (*reads, *writes):
            self._check_device(gpu_of(tensor))
        self.stream = self.stream or Stream(self.device)
        self.stream.wait_stream(current_stream(self.device))
        machine.enqueue(self.stream.queue, "an exchange", reads, writes)
        if capture := self.stream.queue.capture:
            capture.communicators.add(self)
            capture.add(self._send, send, *writes, *reads)
        else:
            self._send(send, *writes, *reads)
        return _Work(self.stream.record_event(), self.device, [*reads, *writes])

    def _check_device(self, gpu):
        """The refusals are worded as in torch 2.11 and 2.16."""
        if gpu is None:
            Machine.active.fail("NCCL is given tensors on the host and on a GPU")
        self.device = self.device or gpu.device
        if gpu.device != self.device and Machine.active.settings.second_nccl_backend:
            raise RuntimeError(
                f"ProcessGroupNCCL is bound to device {self.device} but an operation was issued on {gpu.device}"
            )
        if gpu.device != self.device:
            raise RuntimeError(f"Tensor found on device {gpu.device} but backend constrained to {self.device}")

    def _send(self, send, *tensors):
        if not self.has_lost_a_rank and not self.is_aborted:
            try:
                send(*tensors)
            except RuntimeError:
                self.has_lost_a_rank = True

    def abort(self):
        if self.graphs:
            Machine.active.fail("NCCL's abort never returns, since a graph still holds one of its exchanges")
        self.is_aborted = True


class _Work:
    def __init__(self, done, device, tensors):
        self._done, self._device, self._tensors = done, device, tensors

    def wait(self):
        self._done.wait(current_stream(self._device))
        self._tensors = []
        return True


class ProcessGroupNCCL(Communicator):
    class Options:
        _timeout = timedelta(minutes=10)

    def __init__(self, store, rank, size, options, **binding):
        settings = Machine.active.settings
        if binding and not settings.second_nccl_backend:
            raise TypeError("__init__(): incompatible constructor arguments")
        if settings.second_nccl_backend and settings.allocator != "native":
            raise RuntimeError(f"{settings.allocator} does not yet support attachAllocatorTraceTracker")
        super().__init__(binding.get("device_id", _chosen_gpu(rank)))
        gloo_options = dist.ProcessGroupGloo._Options()
        gloo_options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        gloo_options._timeout = options._timeout
        self.gloo = dist.ProcessGroupGloo(store, rank, size, gloo_options)

    def eager_connect_single_device(self, device):
        self._check_device(Machine.active.gpu(device))
        self.interface = os.environ.get("NCCL_SOCKET_IFNAME")


def _chosen_gpu(rank):
    settings = Machine.active.settings
    return torch.device("cuda", rank % settings.gpus) if settings.second_nccl_backend else None


def bind(group, communicator):
    communicator.group = weakref.ref(group)
    return communicator


def communicator_of(group):
    group = group or dist.group.WORLD
    for communicator in Machine.active.communicators:
        if communicator.group is not None and communicator.group() is group:
            return communicator
    return bind(group, Communicator(_chosen_gpu(group.rank())))


def _collective(group, send, reads, writes, async_op):
    with unobserved():
        if not any(map(gpu_of, (*reads, *writes))):
            return send(*writes, *reads, async_op=async_op)
        work = communicator_of(group).exchange(send, reads, writes)
    if not async_op:
        work.wait()
    return work if async_op else None


def _all_to_all_single(output, input, output_lengths=None, input_lengths=None, group=None, async_op=False):
    def send(output, input, async_op=False):
        return _REAL["all_to_all_single"](output, input, output_lengths, input_lengths, group, async_op=async_op)

    return _collective(group, send, [input], [output], async_op)


def _all_reduce(tensor, op=dist.ReduceOp.SUM, group=None, async_op=False):
    return _collective(group, partial(_REAL["all_reduce"], op=op, group=group), [], [tensor], async_op)


def _broadcast(group, tensors, options):
    def send(tensor, async_op=False):
        work = _REAL["broadcast"](group, [tensor], options)
        return work if async_op else work.wait()

    reads, writes = (tensors, []) if group.rank() == options.rootRank else ([], tensors)
    return _collective(group, send, reads, writes, async_op=True)


def _init_process_group(backend=None, *args, device_id=None, **kwargs):
    _REAL["init_process_group"]("gloo", *args, **kwargs)
    if device_id is not None:
        bind(dist.group.WORLD, Communicator(device_id, is_stated=True))


def _register_backend(group, device, kind, backend):
    if isinstance(backend, ProcessGroupNCCL):
        device, backend = torch.device("cpu"), bind(group, backend).gloo
    _REAL["_register_backend"](group, device, _GLOO, backend)


def _bound_device_id(group):
    communicator = communicator_of(group)
    return communicator.device if communicator.is_stated else None


def patches(settings):
    classes = {"ProcessGroupNCCL": ProcessGroupNCCL}
    classes["ProcessGroupNCCL2"] = ProcessGroupNCCL if settings.second_nccl_backend else None
    functions = mock.patch.multiple(
        dist,
        create=True,
        is_nccl_available=lambda: True,
        get_backend_config=lambda group=None: "cpu:gloo,cuda:nccl",
        init_process_group=_init_process_group,
        all_to_all_single=_all_to_all_single,
        all_reduce=_all_reduce,
        **classes,
    )
    methods = mock.patch.multiple(
        dist.ProcessGroup,
        broadcast=_broadcast,
        abort=lambda group: communicator_of(group).abort(),
        bound_device_id=property(_bound_device_id, dist.ProcessGroup.bound_device_id.fset),
        _register_backend=_register_backend,
        _set_default_backend=lambda group, kind: _REAL["_set_default_backend"](group, _GLOO),
    )
    return [functions, methods]
