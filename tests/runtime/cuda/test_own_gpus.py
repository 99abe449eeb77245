"""`load(gpus=N)`, whose other ranks are processes of their own."""

import subprocess
import sys

import psutil
import pytest
import torch
import torch.distributed as dist
from cuda_double import simulated_cuda
from gpus import require_gpus
from support import error, noise, stream_part

import halovae
from halovae.errors import BackendError, RankLostError
from halovae.runtime.backends.torch.backend import Torch
from halovae.runtime.ranks.processes import devices_of_ranks, make_group

Z = noise(1, 4, 6, 4, 2)
OPTIONS = {"backend": "torch", "gpus": 2, "timeout": 60}


def kill_the_other_rank():
    (rank,) = (child for child in psutil.Process().children() if "halovae.runtime.rank_program" in child.cmdline())
    rank.kill()


def test_graphs_streams_and_closing(gpu, few_layers, few_layers_bundle):
    require_gpus(2)
    with halovae.load(few_layers_bundle(), cuda_graphs=True, **OPTIONS) as vae:
        for _ in vae.decode_stream([Z]):
            break
        for result in (vae.decode(Z), stream_part(vae, "decoder", Z, 2)):
            assert result.is_cuda and error(result, few_layers.decode(Z)) < 1e-4
    assert not dist.is_initialized()


def test_a_program_that_ends_without_closing(gpu, few_layers_bundle):
    require_gpus(2)
    program = (
        "import sys, torch, halovae\n"
        "vae = halovae.load(sys.argv[1], backend='torch', gpus=2, cuda_graphs=True)\n"
        "vae.decode(torch.zeros(1, 4, 4, 2))"
    )
    assert subprocess.run([sys.executable, "-c", program, few_layers_bundle()], timeout=120).returncode == 0


def test_a_rank_that_dies_frees_the_gpu_wherever_the_caller_waits(gpu, few_layers_bundle, monkeypatch):
    """A launch waits for the GPU once CUDA's queue is full, and an allocation may at any time."""
    require_gpus(2)
    store = Torch.write_result

    def wait_and_store(*arguments):
        torch.cuda.current_stream().synchronize()
        store(*arguments)

    def kill_after_a_chunk(done, total):
        if done == 1:
            kill_the_other_rank()

    with halovae.load(few_layers_bundle(), cuda_graphs=True, **OPTIONS) as vae:
        vae.decode(Z[:, :, :1])  # a graph now holds exchanges
        monkeypatch.setattr(Torch, "write_result", wait_and_store)
        vae._executor.trace_hook = lambda step: None  # the next call is no capture, in which no wait is allowed
        with pytest.raises(RankLostError, match="rank 1 was lost"):
            vae.decode(Z, progress=kill_after_a_chunk)
    assert torch.ones(1, device="cuda").item() == 1


def test_the_second_nccl_backend_connects_on_the_named_gpu(few_layers, few_layers_bundle):
    with simulated_cuda(second_nccl_backend=True), halovae.load(few_layers_bundle(), device="cuda:1", **OPTIONS) as vae:
        assert error(vae.decode(Z), few_layers.decode(Z)) < 1e-4


def test_comfyuis_allocator_is_refused_where_nccl_cannot_use_it(few_layers_bundle, monkeypatch):
    bundle = few_layers_bundle()
    monkeypatch.delattr(subprocess, "Popen")
    with (
        simulated_cuda(second_nccl_backend=True, allocator="cudaMallocAsync"),
        pytest.raises(BackendError, match="--disable-cuda-malloc"),
    ):
        halovae.load(bundle, **OPTIONS)


@pytest.mark.exhaustive
def test_comfyuis_allocator_works_with_the_first_nccl_backend(few_layers, few_layers_bundle):
    with simulated_cuda(allocator="cudaMallocAsync"), halovae.load(few_layers_bundle(), **OPTIONS) as vae:
        assert error(vae.decode(Z), few_layers.decode(Z)) < 1e-4


@pytest.mark.parametrize(
    ("environment", "interface"),
    [
        ({}, "lo"),
        ({"WORLD_SIZE": "8", "LOCAL_WORLD_SIZE": "8"}, "lo"),
        ({"WORLD_SIZE": "16", "LOCAL_WORLD_SIZE": "8"}, None),
        ({"NCCL_SOCKET_IFNAME": "eth1"}, "eth1"),
    ],
)
def test_nccl_gets_loopback_unless_the_host_needs_its_network(cuda, monkeypatch, environment, interface):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    make_group(dist.HashStore(), 0, 1, torch.device("cuda", 0), timeout=10)
    assert [communicator.interface for communicator in cuda.communicators] == [interface]


def test_the_gpus_are_the_named_one_and_those_after_it(cuda):
    assert [device.index for device in devices_of_ranks(torch.device("cuda", 2), 2, was_named=True)] == [2, 0]
