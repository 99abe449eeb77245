"""What lets one test run on the stand-in for CUDA, and on a real GPU."""

from contextlib import contextmanager

import pytest
import torch
from cuda_double import simulated_cuda
from gpu_skips import NOT_APPLICABLE
from real_ranks import Ranks

from halovae.runtime.ranks import transport


@contextmanager
def on_its_own_gpu(group, **settings):
    """Gives a rank on the CPU the simulated GPU that has its number."""
    with simulated_cuda(**settings) as machine:
        torch.cuda.set_device(group.rank())
        try:
            yield machine
        finally:
            transport._GROUP_STATES.pop(
                group, None
            )  # it holds an event of this machine, and later tests get the same group


def _simulated(group, function, *args):
    with on_its_own_gpu(group):
        return function(group, *args)


class SimulatedGpus:
    def __init__(self, ranks):
        self._ranks = ranks

    def on_ranks(self, size, function, *args):
        return self._ranks.run(size, _simulated, function, *args)


class RealGpus:
    def __init__(self, folder):
        self._folder = folder

    def on_ranks(self, size, function, *args):
        with Ranks(size, self._folder, "nccl") as ranks:
            return ranks.run(size, function, *args)


def require_gpus(count):
    if torch.cuda.device_count() < count:
        pytest.skip(f"{NOT_APPLICABLE}it needs {count} GPUs")
