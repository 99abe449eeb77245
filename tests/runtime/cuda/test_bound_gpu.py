"""A caller's group that is bound to one GPU."""

import os
import re
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import real_ranks
import torch
import torch.distributed as dist
from cuda_double import nccl, simulated_cuda
from gpus import RealGpus, require_gpus

import halovae
from halovae.cli import torchrun
from halovae.errors import InputError, RankError, RankInputError

ROOT = Path(__file__).parents[3]


def load_on(group, bundle, gpus):
    return halovae.load(bundle, backend="torch", device=f"cuda:{gpus[group.rank()]}", group=group, timeout=60).ranks


def load_in_a_group_that(group, kind, bundle, gpus):
    """Rank r's group is on GPU r, unless it is of the kind that takes the GPU of its first tensor."""
    with simulated_cuda(gpus=7, second_nccl_backend=kind == "chooses for itself"):
        if kind == "was given device_id":
            nccl.bind(group, nccl.Communicator(torch.device("cuda", group.rank()), is_stated=True))
        return load_on(group, bundle, gpus)


@pytest.mark.parametrize("kind", ["was given device_id", "chooses for itself"])
def test_a_vae_on_another_gpu_raises_on_all_ranks(few_layers_bundle, ranks, kind):
    errors = ranks.run(3, load_in_a_group_that, kind, few_layers_bundle(), (0, 5, 2))
    assert [type(raised) for raised in errors] == [RankInputError, InputError, RankInputError]
    for text in map(str, errors):
        assert text.startswith("rank 1") and "bound to cuda:1, but the VAE is on cuda:5" in text
        assert 'pass device_id=torch.device("cuda:5")' in text
    assert ranks.run(3, load_in_a_group_that, kind, few_layers_bundle(), (0, 1, 2)) == [3, 3, 3]  # it is still usable


def test_a_group_that_takes_any_gpu_is_left_alone(few_layers_bundle, ranks):
    assert ranks.run(3, load_in_a_group_that, "takes any", few_layers_bundle(), (4, 5, 6)) == [3, 3, 3]


@pytest.mark.gpu
def test_a_real_group_on_another_gpu_is_refused(few_layers_bundle, tmp_path):
    require_gpus(2)
    errors = RealGpus(tmp_path).on_ranks(2, load_on, few_layers_bundle(), (0, 0))
    assert [type(raised) for raised in errors] == [RankError, InputError]
    assert all("bound to cuda:1, but the VAE is on cuda:0" in str(raised) for raised in errors)


class Joined(Exception):
    """Ends a program as it makes its group."""


def the_commands():
    with mock.patch.object(torchrun, "resolve_device", torch.device), torchrun.joined("cuda", None, 60):
        pass


def the_benchmark():
    from benchmarks import arms

    with mock.patch.multiple(torch, set_num_threads=mock.Mock(), set_grad_enabled=mock.Mock()):
        arms._serve(None, SimpleNamespace(device="cuda"), 1, 2, Path("/store"), None)


def the_manual():
    _, example = re.findall(r"```python\n(.*?)```", (ROOT / "docs/deployment.md").read_text(), re.DOTALL)
    exec(example, {})


def the_gpu_tests():
    real_ranks.join(3, 4, "store", "nccl")


@pytest.mark.parametrize("program", [the_commands, the_benchmark, the_manual, the_gpu_tests])
def test_our_own_groups_are_given_their_gpu(monkeypatch, program):
    def init_process_group(backend, *args, device_id=None, **kwargs):
        raise Joined(backend, device_id, os.environ.get("NCCL_HOSTID"))

    monkeypatch.setattr(dist, "init_process_group", init_process_group)
    with (
        mock.patch.dict(os.environ, RANK="3", LOCAL_RANK="1", WORLD_SIZE="4", MASTER_ADDR="127.0.0.1"),
        mock.patch.multiple(torch.cuda, is_available=lambda: True, device_count=lambda: 2, set_device=mock.Mock()),
        pytest.raises(Joined) as raised,
    ):
        program()
    host = "rank3" if program is the_gpu_tests else None  # its four ranks share two GPUs
    assert raised.value.args == ("nccl", torch.device("cuda", 1), host)
