"""Under NCCL, a round with a lost rank never ends, and all that waits for the GPU waits behind it.

The ranks are real and talk over gloo. Only the GPU's events are pretended.
"""

import os
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import OnTheCpu, noise

import halovae
from halovae.cli import launch
from halovae.errors import RankLostError
from halovae.runtime.execution.executor import Executor
from halovae.runtime.ranks.wire import Wire

Z = noise(1, 4, 3, 2, 2)


@contextmanager
def events_of(gpu):
    """Each copy to the host gets an event, which is done unless `gpu.is_stuck`."""
    event = SimpleNamespace(query=lambda: not gpu.is_stuck)
    start_to_host = Wire.start_to_host

    def on_a_gpu(link, title, tensor):
        with mock.patch.object(link, "device", torch.device("cuda", 0)), OnTheCpu():
            return start_to_host(link, title, tensor)

    with (
        mock.patch.object(Wire, "start_to_host", on_a_gpu),
        mock.patch.object(torch.cuda, "current_stream", lambda device: SimpleNamespace(record_event=lambda: event)),
    ):
        yield


def get_stuck(world, bundle):
    """Returns the error of each kind of call that comes after a chunk in flight."""
    errors = {}
    for name in ("decode", "next chunk", "another stream", "release"):
        gpu = SimpleNamespace(is_stuck=False)
        with events_of(gpu):
            vae = halovae.load(bundle, group=dist.new_group([0, 1, 2]), device="cpu", backend="torch")
            stream = vae.decode_stream([Z])
            next(stream)
            dist.barrier(world)
            gpu.is_stuck, vae._link.timeout = True, 0.1
            calls = {
                "decode": lambda vae=vae: vae.decode(Z),
                "next chunk": lambda stream=stream: next(stream),
                "another stream": lambda vae=vae: next(vae.decode_stream([Z])),
                "release": vae.release,
            }
            for_ever = mock.Mock(side_effect=SystemError("this would wait for ever"))
            with (
                mock.patch.object(torch.Tensor, "aminmax", for_ever),
                mock.patch.multiple(Executor, prepare=for_ever, release=for_ever),
            ):
                with pytest.raises(RankLostError) as raised:
                    calls[name]()
                vae.close()
            errors[name] = str(raised.value), for_ever.call_count
    return errors


def test_nothing_waits_for_the_gpu_without_a_limit(exported, ranks):
    for errors in ranks.run(3, get_stuck, exported(parts=("decoder",))):
        for name, (message, unlimited_waits) in errors.items():
            assert "did not answer within 0.1 s" in message and unlimited_waits == 0, name


@pytest.mark.parametrize("timeout", [1, 60, 300, 3600])
def test_torchs_watchdog_leaves_time_for_our_error(monkeypatch, timeout):
    init = mock.Mock()
    monkeypatch.setattr(launch, "dist", mock.Mock(init_process_group=init))
    job = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
    with mock.patch.dict(os.environ, job), launch.joined("cpu", None, timeout):
        assert init.call_args.kwargs["timeout"].total_seconds() >= 2 * timeout + 30
