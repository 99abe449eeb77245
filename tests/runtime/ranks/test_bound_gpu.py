"""A group that is bound to one GPU. The ranks are real and talk over gloo, and only their GPUs are pretended."""

import contextlib
import os
import re
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import support
import torch
import torch.distributed as dist

import halovae
from halovae.cli import launch
from halovae.errors import InputError, RankError
from halovae.runtime.backends.choice import open_backend

ROOT = Path(__file__).parents[3]


def load_on_a_pretended_gpu(group, bundle, vae_gpus, kind):
    """Rank r's group is on GPU r, unless it is of the kind that takes the GPU of its first tensor."""
    rank, tensors = dist.get_rank(group), support.OnTheCpu()
    own_gpu = torch.device("cuda", rank)

    def as_nccl(operation):
        def checked(*args, **kwargs):
            used = tensors.latest_gpu
            if used == own_gpu or kind == "takes any":
                return operation(*args, **kwargs)
            if kind == "given device_id":
                raise RuntimeError(f"Tensor found on device {used} but backend constrained to {own_gpu}")
            raise RuntimeError(f"ProcessGroupNCCL is bound to device {own_gpu} but an operation was issued on {used}")

        return checked

    def open_on_the_cpu(name, opened, device, *options):
        return open_backend("torch", opened, torch.device("cpu"), *options)

    with (
        mock.patch("halovae.runtime.vae.resolve_device", return_value=torch.device("cuda", vae_gpus[rank])),
        mock.patch("halovae.runtime.opening.open_backend", open_on_the_cpu),
        mock.patch("halovae.runtime.ranks.link.transport", return_value="nccl"),
        mock.patch.object(dist.ProcessGroup, "bound_device_id", own_gpu if kind == "given device_id" else None),
        mock.patch.multiple(
            dist, all_reduce=as_nccl(dist.all_reduce), all_to_all_single=as_nccl(dist.all_to_all_single)
        ),
        mock.patch.multiple(torch.cuda, device=contextlib.nullcontext, current_stream=mock.Mock()),
        tensors,
    ):
        return halovae.load(bundle, group=group, timeout=20).ranks


@pytest.mark.parametrize("kind", ["given device_id", "chooses for itself"])
def test_a_vae_on_another_gpu_raises_on_all_ranks(bundle, ranks, kind):
    errors = ranks.run(3, load_on_a_pretended_gpu, bundle, (0, 5, 2), kind)
    assert [type(raised) for raised in errors] == [RankError, InputError, RankError]
    for text in map(str, errors):
        assert text.startswith("rank 1") and "bound to cuda:1, but the VAE is on cuda:5" in text
        assert 'pass device_id=torch.device("cuda:5")' in text
    assert ranks.run(3, load_on_a_pretended_gpu, bundle, (0, 1, 2), kind) == [3, 3, 3]  # the group is still usable


def test_a_group_that_takes_any_gpu_is_left_alone(bundle, ranks):
    assert ranks.run(3, load_on_a_pretended_gpu, bundle, (4, 5, 6), "takes any") == [3, 3, 3]


class Joined(Exception):
    """Ends a program as it makes its group."""


def the_commands():
    with mock.patch.object(launch, "resolve_device", torch.device), launch.joined("cuda", None, 60):
        pass


def the_benchmark():
    import arms

    with mock.patch.multiple(torch, set_num_threads=mock.Mock(), set_grad_enabled=mock.Mock()):
        arms._serve(None, SimpleNamespace(device="cuda"), 1, 2, Path("/store"), None)


def the_manual():
    _, example = re.findall(r"```python\n(.*?)```", (ROOT / "docs/deployment.md").read_text(), re.DOTALL)
    exec(example, {})


def the_gpu_tests():
    support._join(3, 4, "store", "nccl")


@pytest.mark.parametrize("program", [the_commands, the_benchmark, the_manual, the_gpu_tests])
def test_our_own_groups_are_given_their_gpu(monkeypatch, program):
    def init_process_group(backend, *args, device_id=None, **kwargs):
        raise Joined(backend, device_id, os.environ.get("NCCL_HOSTID"))

    monkeypatch.syspath_prepend(ROOT / "scripts")
    monkeypatch.setattr(dist, "init_process_group", init_process_group)
    with (
        mock.patch.dict(os.environ, RANK="3", LOCAL_RANK="1", WORLD_SIZE="4", MASTER_ADDR="127.0.0.1"),
        mock.patch.multiple(torch.cuda, is_available=lambda: True, device_count=lambda: 2, set_device=mock.Mock()),
        pytest.raises(Joined) as raised,
    ):
        program()
    host = "rank3" if program is the_gpu_tests else None  # its four ranks share two GPUs
    assert raised.value.args == ("nccl", torch.device("cuda", 1), host)
