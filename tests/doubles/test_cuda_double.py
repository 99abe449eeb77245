"""The stand-in for CUDA passes correct programs, and catches a planted fault of each kind."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import torch
import torch.distributed as dist
import triton
import triton.language as tl
from cuda_double import CudaFault, simulated_cuda

from halovae.runtime.ranks.processes import make_group

# Each program takes whether it is to be correct.


def ones(device="cuda"):
    return torch.ones(128, device=device)


def a_tensor_on_the_host(is_correct):
    ones() + ones("cuda" if is_correct else "cpu")


def two_gpus(is_correct):
    ones("cuda:1") + ones("cuda:0").to("cuda:1" if is_correct else "cuda:0")


@triton.jit
def _double(x):
    tl.store(x + tl.arange(0, 128), 2 * tl.load(x + tl.arange(0, 128)))


def a_kernel_on_another_thread(is_correct):
    torch.cuda.set_device(1)
    x = ones()

    def launch():
        with torch.cuda.device(x.device if is_correct else -1):
            _double[(1,)](x)

    with ThreadPoolExecutor(1) as thread:
        thread.submit(launch).result()
    assert x.sum() == 256


def a_read_on_another_stream(is_correct):
    x, side = ones(), torch.cuda.Stream()
    if is_correct:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x.sum()


def a_kernel_that_writes_what_another_stream_reads(is_correct):
    x, side = ones(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        early = side.record_event()
        x.sum()
    (side.record_event() if is_correct else early).wait()
    _double[(1,)](x)


def halves_on_two_streams(is_correct):
    x = ones()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        x[:64].zero_()
    x[64 if is_correct else 63 :].zero_()


def memory_that_is_freed_in_use(is_correct):
    x, side = ones(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x.sum()
    if is_correct:
        x.record_stream(side)
    del x
    ones()


def a_copy_that_has_not_arrived(is_correct):
    on_host = ones().to("cpu", non_blocking=True)
    if is_correct:
        torch.cuda.current_stream().synchronize()
    on_host.numpy()


def a_pinned_buffer_that_is_refilled(is_correct):
    pinned = ones("cpu").pin_memory()
    pinned.to("cuda", non_blocking=not is_correct)
    pinned.zero_()


def memory_that_is_unpinned_in_use(is_correct):
    buffer = ones("cpu")
    torch.cuda.cudart().cudaHostRegister(buffer.data_ptr(), buffer.nbytes, 0)
    buffer.copy_(ones(), non_blocking=not is_correct)
    torch.cuda.cudart().cudaHostUnregister(buffer.data_ptr())


def captured(work, pool=None):
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin(pool)
        try:
            work()
        finally:
            graph.capture_end()
    torch.cuda.synchronize()
    return graph


def a_wait_in_a_capture(is_correct):
    x = ones()
    captured(lambda: x.sum() if is_correct else x.sum().item())


def a_copy_from_the_host_in_a_capture(is_correct):
    x, source = ones(), ones("cpu").pin_memory() if is_correct else ones("cpu")
    captured(lambda: x.copy_(source, non_blocking=True))


def a_stream_that_leaves_a_capture(is_correct):
    x, side = ones(), torch.cuda.Stream()

    def work():
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            x.zero_()
        if is_correct:
            torch.cuda.current_stream().wait_stream(side)

    captured(work)


def a_replay_on_freed_memory(is_correct):
    x, terms = ones(), [ones()]
    graph = captured(lambda: x.add_(2 * terms[0]))
    assert x[0] == 1
    if not is_correct:
        terms.clear()
    graph.replay()
    assert x[0] == 3


def a_pool_after_its_last_graph(is_correct):
    pool = torch.cuda.graph_pool_handle()
    graphs = [captured(ones, pool)]
    if not is_correct:
        graphs.clear()
    captured(ones, pool)


def one_rank():
    return make_group(dist.HashStore(), 0, 1, torch.device("cuda", 0), timeout=10)


def an_exchange_that_is_not_waited_for(is_correct):
    incoming = ones()
    work = dist.all_to_all_single(incoming, ones(), group=one_rank(), async_op=True)
    if is_correct:
        work.wait()
    incoming.sum()


def an_abort_beside_a_graph(is_correct):
    group, x = one_rank(), ones()
    graphs = [captured(lambda: dist.all_reduce(x, group=group))]
    if is_correct:
        graphs.clear()
    group.abort()


PROGRAMS = {
    a_tensor_on_the_host: "tensors on cpu and cuda:0",
    two_gpus: "tensors on cuda:0 and cuda:1",
    a_kernel_on_another_thread: "launched on cuda:0",
    a_read_on_another_stream: "races",
    a_kernel_that_writes_what_another_stream_reads: "_double on stream 0 of cuda:0 races",
    halves_on_two_streams: "races",
    memory_that_is_freed_in_use: "reuses freed memory",
    a_copy_that_has_not_arrived: "numpy on the host races",
    a_pinned_buffer_that_is_refilled: "on the host races",
    memory_that_is_unpinned_in_use: "pinned memory is freed",
    a_wait_in_a_capture: "wait during a capture",
    a_copy_from_the_host_in_a_capture: "not pinned",
    a_stream_that_leaves_a_capture: "has joined it again",
    a_replay_on_freed_memory: "has been freed",
    a_pool_after_its_last_graph: "ended with its last graph",
    an_exchange_that_is_not_waited_for: "races",
    an_abort_beside_a_graph: "abort never returns",
}


@pytest.mark.parametrize("program", PROGRAMS)
def test_it_passes_the_correct_program_and_catches_the_faulty_one(program):
    with simulated_cuda():
        program(is_correct=True)
    with pytest.raises(CudaFault, match=PROGRAMS[program]), simulated_cuda():
        program(is_correct=False)


def test_a_fault_that_the_program_swallows_is_raised_at_the_end():
    with pytest.raises(CudaFault, match="races"), simulated_cuda(), suppress(Exception):
        a_read_on_another_stream(is_correct=False)


def test_a_fault_in_a_child_process_is_raised_in_its_parent():
    with pytest.raises(CudaFault, match="cpu and cuda:2"), simulated_cuda():
        subprocess.run([sys.executable, "-c", "import torch; torch.ones(2) + torch.ones(2, device=2)"], check=False)


def test_a_capture_cannot_take_idle_memory():
    with simulated_cuda(memory=600):
        ones()
        with pytest.raises(torch.OutOfMemoryError):
            captured(ones)
        torch.cuda.empty_cache()
        captured(ones)
