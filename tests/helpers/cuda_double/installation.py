"""Puts the simulated GPUs in the place of torch.cuda, on all threads and in new processes."""

import json
import os
import sys
import tempfile
import threading
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from torch.utils._python_dispatch import _disable_current_modes

from benchmarks.ptx_on_cpu import running_ptx
from cuda_double import graphs, nccl, streams
from cuda_double.kernels import SimulatedDriver
from cuda_double.machine import CudaFault, Machine, Settings
from cuda_double.memory import Allocation
from cuda_double.operations import Operations
from cuda_double.placement import Placement
from halovae.runtime.backends.triton.kernels.common import release_tables

NAME = "Simulated GPU"
_VARIABLE = "SIMULATED_CUDA"
_HERE = Path(__file__).parent
_FOR_LIFE = ExitStack()  # of a child


@contextmanager
def simulated_cuda(**options):
    """Gives a Machine with these Settings. At the end it raises any fault that the block or its processes have met."""
    settings = Settings(**options)
    with tempfile.NamedTemporaryFile("r") as faults, ExitStack() as stack:
        paths = [str(_HERE / "children"), str(_HERE.parent), str(_HERE.parents[2])]
        inherited = {
            _VARIABLE: json.dumps([asdict(settings), faults.name]),
            "PYTHONPATH": os.pathsep.join([*paths, *filter(None, [os.environ.get("PYTHONPATH")])]),
        }
        stack.enter_context(mock.patch.dict(os.environ, inherited))
        stack.enter_context(mock.patch.object(sys, "path", [*paths, *sys.path]))
        release_tables()  # the backend keeps them by device, and another machine's cuda:0 is not this one's
        stack.callback(release_tables)
        yield _install(stack, Machine(settings, faults.name))
        if text := faults.read():
            raise CudaFault(text)


@contextmanager
def paused():
    """Within the block, this thread runs at the speed of plain torch, and cannot use the simulated GPUs."""
    if Machine.active is None:
        yield
        return
    with torch.overrides._pop_mode_temporarily(), _disable_current_modes():
        yield


def install_in_a_child():
    settings, fault_log = json.loads(os.environ[_VARIABLE])
    _install(_FOR_LIFE, Machine(Settings(**settings), fault_log))


def _install(stack, machine):
    major, minor = machine.settings.capability
    patches = [
        mock.patch.object(Machine, "active", machine),
        mock.patch.object(threading.Thread, "start", _starting_with_the_modes(threading.Thread.start)),
        mock.patch.multiple(torch.cuda, **_devices(machine), **_streams_and_graphs(), **_memory(machine)),
        mock.patch.object(torch.Tensor, "record_stream", streams.record_stream),
        mock.patch.multiple(torch.cuda.nvtx, range_push=lambda title: 0, range_pop=lambda: 0),
        mock.patch.multiple(
            torch.accelerator,
            current_accelerator=lambda check_available=False: torch.device("cuda"),
            device_count=lambda: len(machine.gpus),
            current_device_index=streams.current_device,
            synchronize=streams.synchronize,
        ),
        *nccl.patches(machine.settings),
    ]
    for patch in patches:
        stack.enter_context(patch)
    stack.enter_context(running_ptx(SimulatedDriver(10 * major + minor)))
    stack.enter_context(Placement())
    stack.enter_context(Operations())
    return machine


def _starting_with_the_modes(start):
    """torch's modes belong to one thread."""

    def start_with_the_modes(thread):
        run = thread.run

        def run_with_the_modes():
            del thread.run
            with Placement(), Operations():
                run()

        thread.run = run_with_the_modes
        start(thread)

    return start_with_the_modes


def _devices(machine):
    major, minor = machine.settings.capability
    properties = SimpleNamespace(
        name=NAME, major=major, minor=minor, total_memory=machine.settings.memory, multi_processor_count=132
    )
    return {
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "device_count": lambda: len(machine.gpus),
        "current_device": streams.current_device,
        "set_device": streams.set_device,
        "device": streams.DeviceContext,
        "get_device_name": lambda device=None: NAME,
        "get_device_capability": lambda device=None: (major, minor),
        "get_device_properties": lambda device=None: properties,
        "manual_seed_all": lambda seed: None,
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "set_rng_state": lambda state, device=None: None,
    }


def _streams_and_graphs():
    return {
        "Stream": streams.Stream,
        "Event": streams.Event,
        "stream": streams.stream_context,
        "current_stream": streams.current_stream,
        "synchronize": streams.synchronize,
        "_sleep": lambda cycles: None,
        "CUDAGraph": graphs.CUDAGraph,
        "graph_pool_handle": graphs.graph_pool_handle,
        "is_current_stream_capturing": lambda: streams.current_stream().queue.capture is not None,
    }


def _memory(machine):
    def allocator(device):
        return machine.gpu(device).allocator

    def empty_cache():
        for gpu in machine.gpus:
            if gpu.allocator.idle:  # cudaFree waits for the GPU
                machine.wait_for_gpu(gpu, "empty_cache")
                gpu.allocator.idle = 0

    def memory_snapshot(include_traces=True):
        if machine.settings.allocator != "native":
            machine.fail(f"{machine.settings.allocator} does not support snapshots")
        idle = {"segment_pool_id": (0, 0), "stream": 0, "active_size": 0, "is_expandable": False}
        return [{"device": gpu.device.index, "total_size": gpu.allocator.idle, **idle} for gpu in machine.gpus]

    def reset_peak_memory_stats(device=None):
        allocator(device).peak = allocator(device).allocated

    def register(address, nbytes, flags):
        machine.registered[address] = Allocation()
        return 0

    def unregister(address):
        for stream in machine.registered.pop(address).accesses.unfinished(machine.host):
            machine.fail(f"pinned memory is freed while {stream.name} may still be using it")
        return 0

    return {
        "get_allocator_backend": lambda: machine.settings.allocator,
        "mem_get_info": lambda device=None: (allocator(device).free, allocator(device).total),
        "memory_allocated": lambda device=None: allocator(device).allocated,
        "memory_reserved": lambda device=None: allocator(device).reserved,
        "max_memory_allocated": lambda device=None: allocator(device).peak,
        "reset_peak_memory_stats": reset_peak_memory_stats,
        "memory_snapshot": memory_snapshot,
        "empty_cache": empty_cache,
        "cudart": lambda: SimpleNamespace(cudaHostRegister=register, cudaHostUnregister=unregister),
    }
