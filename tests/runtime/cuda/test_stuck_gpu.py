"""Under NCCL, a round with a silent rank never ends, and all that waits for the GPU waits behind it."""

import os
from unittest import mock

import pytest
import torch.distributed as dist
from cuda_double.nccl import communicator_of
from gpus import on_its_own_gpu
from support import noise

import halovae
from halovae.cli import torchrun
from halovae.errors import RankLostError

Z = noise(1, 4, 3, 3, 2)
CALLS = {
    "decode": lambda vae, stream, z: vae.decode(z),
    "next chunk": lambda vae, stream, z: next(stream),
    "another stream": lambda vae, stream, z: next(vae.decode_stream([z])),
    "release": lambda vae, stream, z: vae.release(),
}


def get_stuck(world, bundle, call):
    """Returns the error of a call that comes after a chunk in flight. The stand-in fails any wait without a limit."""
    with on_its_own_gpu(world):
        group, z = dist.new_group([0, 1, 2]), Z.cuda()
        vae = halovae.load(bundle, group=group, backend="torch")
        stream = vae.decode_stream([z])
        next(stream)
        dist.barrier(world)
        communicator_of(group).has_lost_a_rank, vae._transport.timeout = True, 0.1
        with pytest.raises(RankLostError) as raised:
            CALLS[call](vae, stream, z)
        vae.close()
    return str(raised.value)


@pytest.mark.parametrize("call", CALLS)
def test_nothing_waits_for_the_gpu_without_a_limit(few_layers_bundle, ranks, call):
    assert all("did not answer within 0.1 s" in text for text in ranks.run(3, get_stuck, few_layers_bundle(), call))


@pytest.mark.parametrize("timeout", [1, 60, 300, 3600])
def test_torchs_watchdog_leaves_time_for_our_error(monkeypatch, timeout):
    init = mock.Mock()
    monkeypatch.setattr(torchrun, "dist", mock.Mock(init_process_group=init))
    job = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
    with mock.patch.dict(os.environ, job), torchrun.joined("cpu", None, timeout):
        assert init.call_args.kwargs["timeout"].total_seconds() >= 2 * timeout + 30
