"""`load(gpus=N)` starts ranks of its own. Here they are on the CPU."""

import gc
import subprocess
import sys
import tempfile

import psutil
import pytest
import torch
import torch.distributed as dist
from support import error, has_ended, noise, stream_part, wait_until

import halovae
from halovae.errors import BundleError, InputError, RankLostError

Z = noise(1, 4, 3, 3, 2)
OPTIONS = {"device": "cpu", "backend": "torch", "timeout": 60}


@pytest.fixture
def bundle(few_layers_bundle):
    return few_layers_bundle()


def own_ranks(parent=None):
    children = psutil.Process(parent).children()
    return [child for child in children if not has_ended(child) and "halovae.runtime.rank_program" in child.cmdline()]


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    """The folder in which temporary files are made."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path


def test_three_ranks_work_on_loopback_and_end_when_one_is_lost(few_layers, bundle, temporary):
    earlier = {connection.laddr for connection in psutil.Process().net_connections("inet")}  # such as to the hub
    with halovae.load(bundle, gpus=3, **OPTIONS) as vae:
        children = own_ranks()
        assert (vae.rank, vae.ranks, len(children)) == (0, 3, 2) and not dist.is_initialized()
        for _ in vae.decode_stream([Z]):
            break
        assert error(vae.decode(Z), few_layers.decode(Z)) < 1e-4 and vae.counters.bytes_sent > 0
        assert error(stream_part(vae, "decoder", Z, 2), few_layers.decode(Z)) < 1e-4
        for process in (psutil.Process(), *children):
            addresses = {connection.laddr for connection in process.net_connections("inet")} - earlier
            assert {address.ip for address in addresses} == {"127.0.0.1"}

        vae.check_ranks()
        children[1].kill()
        wait_until(lambda: has_ended(children[1]))
        with pytest.raises(RankLostError, match=r"rank \d was lost"):
            vae.check_ranks()
        assert has_ended(children[0])
        with pytest.raises(RankLostError, match="unusable"):
            vae.decode(Z)
    assert not list(temporary.glob("halovae*"))


def beside_the_callers_group(world, bundle):
    groups_before = dist.get_pg_count()
    shape = None
    if dist.get_rank() == 1:
        with halovae.load(bundle, gpus=2, **OPTIONS) as vae:
            shape = (vae.rank, *vae.decode(Z).shape)
        assert own_ranks() == []
        with pytest.raises(InputError, match="closed"):
            vae.decode(Z)
    dist.barrier()
    return shape, dist.get_pg_count() - groups_before


def test_the_callers_default_group_is_left_alone(bundle, ranks):
    results = ranks.run(3, beside_the_callers_group, bundle)
    assert results == [(None, 0), ((0, 1, 3, 5, 6, 4), 0), (None, 0)]


PROGRAM = """
import sys, torch, halovae
open(sys.argv[2], "a").write("the main module ran\\n")
vae = halovae.load(sys.argv[1], gpus=2, device="cpu", backend="torch")
stream = vae.decode_stream([torch.zeros(1, 4, 50_000, 2, 2)])
next(stream)
print("ready", flush=True)
list(stream)
"""


@pytest.mark.exhaustive
def test_they_never_import_the_main_module_and_end_with_a_parent_that_is_killed(bundle, tmp_path, monkeypatch):
    (tmp_path / "unguarded.py").write_text(PROGRAM)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    words = [sys.executable, tmp_path / "unguarded.py", bundle, tmp_path / "log"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as parent:
        try:
            assert parent.stdout.readline() == "ready\n"
            (child,) = own_ranks(parent.pid)
        finally:
            parent.kill()
        wait_until(lambda: has_ended(child))
        assert parent.stderr.read() == ""
    assert (tmp_path / "log").read_text() == "the main module ran\n" and not list(tmp_path.glob("halovae*"))


@pytest.mark.exhaustive
def test_they_end_with_a_vae_that_is_dropped(bundle):
    vae = halovae.load(bundle, gpus=2, **OPTIONS)
    assert len(own_ranks()) == 1
    del vae
    gc.collect()
    assert own_ranks() == []


def test_a_rank_that_cannot_start(bundle, monkeypatch, temporary):
    monkeypatch.setattr(sys, "executable", "/bin/false")
    with pytest.raises(RankLostError, match="rank 1 ended with code 1 as it started"):
        halovae.load(bundle, gpus=2, **OPTIONS)
    assert not list(temporary.glob("halovae*"))


def test_bad_arguments_start_nothing(bundle, tmp_path, monkeypatch):
    monkeypatch.delattr(subprocess, "Popen")
    for options, kind, message in (
        ({"bundle": tmp_path}, BundleError, "manifest"),
        ({"tiles": 0}, InputError, "tiles"),
        ({"strategy": "fast"}, InputError, "strategy"),
        ({"device": None, "gpus": 99}, InputError, 'needs as many GPUs.*device="cpu"'),
        ({"group": dist.ProcessGroup(dist.HashStore(), 0, 1)}, InputError, "only one"),
    ):
        with pytest.raises(kind, match=message):
            halovae.load(**{"bundle": bundle, "gpus": 2, **OPTIONS, **options})


def test_rank_0_takes_only_its_share_of_the_threads_while_it_has_ranks_on_the_cpu(bundle):
    before = torch.get_num_threads()
    torch.set_num_threads(4)
    try:
        with halovae.load(bundle, gpus=2, **OPTIONS):
            assert torch.get_num_threads() == 2
        assert torch.get_num_threads() == 4
    finally:
        torch.set_num_threads(before)
