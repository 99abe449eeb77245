"""Data sets on several devices, and on a Ray cluster."""

import os
import socket
import subprocess

import psutil
import pytest
from data_sets import contents, data_set, names, start
from ray_cluster import ray_cluster
from support import cli, wait_until

from halovae.errors import InputError
from halovae.io.datasets import on_one_machine
from halovae.io.datasets.on_ray import _workers_and_cores


@pytest.fixture
def whole(bundle, tmp_path):
    """A data set with a bad file, and the files that one worker makes of it."""
    data_set(tmp_path / "in", pictures=12, clips=30)
    (tmp_path / "in/cut.png").write_bytes((tmp_path / "in/set 1/1.png").read_bytes()[:-300])
    assert cli("encode-all", bundle, tmp_path / "in", "-o", tmp_path / "whole") == 3
    return contents(tmp_path / "whole")


def test_the_longest_items_go_round_the_devices(monkeypatch):
    def start_process(setup, device, cores, threads, ending):
        return [lambda batch: (batch, device)] * 3

    monkeypatch.setattr(on_one_machine, "_start_process", start_process)
    taken = dict(on_one_machine.convert_on_devices(["a", "b", "c"], None, iter(range(20))))
    assert [taken[batch] for batch in range(6)] == list("abcabc") and len(taken) == 20


def test_a_worker_that_dies_ends_the_run_and_two_give_the_files_of_one(bundle, whole, tmp_path, capfd):
    out = tmp_path / "out"
    command = ["encode-all", bundle, tmp_path / "in", "-o", out, "--gpus", 2, "--device", "cpu"]
    with start(*command) as process:
        wait_until(lambda: any(out.rglob("*.safetensors")))
        workers = [child for child in psutil.Process(process.pid).children() if "spawn_main" in str(child.cmdline())]
        workers[0].kill()
    assert process.returncode == 6 and "has died; run the command again" in capfd.readouterr().err
    assert len(workers) == 2 and set(names(out)) < set(whole)
    assert cli(*command) == 3 and contents(out) == whole


def test_ray_gives_the_same_files_though_a_worker_is_killed(bundle, whole, tmp_path):
    out = tmp_path / "out"
    with ray_cluster() as cluster:
        command = ["encode-all", bundle, tmp_path / "in", "-o", out, "--ray", cluster.address, "--device", "cpu"]
        with start(*command, env=cluster.environment, stderr=subprocess.PIPE, text=True) as process:
            wait_until(lambda: any(out.rglob("*.safetensors")), seconds=180)
            workers = cluster.workers()
            nodes = {worker.ppid() for worker in workers}
            for worker in workers:
                worker.kill()
            assert len(list(out.rglob("*.safetensors"))) < len(whole)
            _, log = process.communicate(timeout=300)
    assert len(nodes) == 2 and process.returncode == 3 and "1 of the inputs failed" in log, log
    assert contents(out) == whole


@pytest.mark.exhaustive
def test_decoding_on_ray_and_its_errors(bundle, whole, tmp_path):
    assert cli("decode-all", bundle, tmp_path / "whole/set 0", "-o", tmp_path / "expected") == 0
    with ray_cluster() as cluster:
        command = ["decode-all", bundle, tmp_path / "whole/set 0", "-o", tmp_path / "out", "--ray", cluster.address]
        cases = [
            ([], 3, "has 0 GPUs"),
            (["--device", "cpu", "--backend", "tensorrt"], 4, "tensorrt"),
            (["--device", "cpu"], 0, "4 written"),
        ]
        for flags, code, message in cases:
            with start(*command, *flags, env=cluster.environment, stderr=subprocess.PIPE, text=True) as process:
                _, log = process.communicate(timeout=300)
            assert process.returncode == code and message in log.splitlines()[-1], log
    assert contents(tmp_path / "out") == contents(tmp_path / "expected")


def test_rays_statistics_are_off_unless_the_user_sets_them(bundle, tmp_path, monkeypatch, capsys):
    def init(address, **options):
        raise ConnectionError(f"statistics {os.environ['RAY_USAGE_STATS_ENABLED']}")

    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "")
    monkeypatch.delenv("RAY_USAGE_STATS_ENABLED")
    monkeypatch.setattr("ray.init", init)
    data_set(tmp_path / "in", pictures=1, clips=0)
    assert cli("encode-all", bundle, tmp_path / "in", "-o", tmp_path / "out", "--ray", "auto") == 4
    assert "cannot join the Ray cluster at auto: statistics 0" in capsys.readouterr().err


def test_an_address_where_no_cluster_listens(bundle, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    data_set(tmp_path / "in", pictures=1, clips=0)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        assert cli("encode-all", bundle, tmp_path / "in", "-o", tmp_path / "out", "--ray", address) == 4
    assert "Connection refused" in capsys.readouterr().err


def test_the_workers_that_a_cluster_gets():
    nodes = [{"CPU": 4.0}, {"CPU": 96.0, "GPU": 8.0}, {"CPU": 12.0, "GPU": 2.0}]
    assert _workers_and_cores(nodes, None, on_gpus=True) == (10, 6)
    assert _workers_and_cores(nodes, 3, on_gpus=True) == (3, 6)
    assert _workers_and_cores(nodes, None, on_gpus=False) == (3, 4)
    assert _workers_and_cores(nodes, 50, on_gpus=False) == (50, 2)
    with pytest.raises(InputError, match="has 10 GPUs, and this needs 11"):
        _workers_and_cores(nodes, 11, on_gpus=True)
