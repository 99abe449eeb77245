"""gloo forgives what NCCL does not, so each rank's operations are logged and checked against NCCL's rules."""

from unittest import mock

import pytest
import torch.distributed as dist
from support import noise, run_part, shared_vae

from halovae.runtime.planning.instructions import Call, Communicate, Wait


def logged(group, bundle, part, x, tiles=None, **options):
    vae = shared_vae(bundle, group, tiles=tiles[dist.get_rank(group)] if tiles else None, **options)
    batches, real = [], dist.batch_isend_irecv

    def record(operations):
        assert all(o.tensor.ndim == 1 and o.tensor.is_contiguous() and o.tensor.numel() for o in operations)
        assert all(o.tag == 0 and o.group is group for o in operations)
        batches.append([(o.op.__name__, o.peer, o.tensor.numel(), o.tensor.dtype) for o in operations])
        return real(operations)

    with mock.patch.object(dist, "batch_isend_irecv", record):
        run_part(vae, part, x)
    return batches


def assert_legal(logs):
    """Between two ranks, the batches that involve them must mirror each other, message for message."""

    def traffic(rank, peer, first, second):
        both = [
            [[op[2:] for op in batch if op[:2] == (kind, peer)] for kind in (first, second)] for batch in logs[rank]
        ]
        return [batch for batch in both if any(batch)]

    for rank in range(len(logs)):
        for peer in range(rank):
            assert traffic(rank, peer, "isend", "irecv") == traffic(peer, rank, "irecv", "isend") != []


@pytest.mark.parametrize(
    ("part", "x", "options"),
    [
        ("decoder", noise(1, 4, 3, 7, 2), {"tiles": (1, 2, 3)}),
        ("encoder", noise(1, 3, 9, 56, 16), {"tiles": (2, 1, 1)}),
        ("decoder", noise(1, 4, 3, 2, 2), {}),  # rank 2 has no rows
        ("decoder", noise(1, 4, 3, 4, 2), {"gather": "rank0"}),
    ],
)
def test_order_peer_count_and_dtype_pair_up(bundle, ranks, part, x, options):
    assert_legal(ranks.run(3, logged, bundle, part, x, **options))


def test_the_check_notices_swapped_messages(bundle, ranks):
    logs = ranks.run(2, logged, bundle, "decoder", noise(1, 4, 1, 4, 2))
    next(batch for batch in logs[0] if len(batch) == 4).reverse()
    with pytest.raises(AssertionError):
        assert_legal(logs)


def test_a_steady_decoder_chunk_takes_at_most_38_rounds(bundle, ranks):
    short, long = (ranks.run(3, logged, bundle, "decoder", noise(1, 4, frames, 6, 2))[1] for frames in (3, 4))
    assert 33 < len(long) - len(short) <= 38


def overlapped_calls(group, bundle):
    vae = shared_vae(bundle, group, tiles=4)
    vae.decode(noise(1, 4, 3, 8, 2))
    count, in_flight = 0, False
    for instruction in vae._executor.last_plan.schedules[-1]:
        in_flight = isinstance(instruction, Communicate) or (in_flight and not isinstance(instruction, Wait))
        count += in_flight and isinstance(instruction, Call)
    return count


def test_inner_bands_are_computed_while_halos_travel(bundle, ranks):
    assert ranks.run(2, overlapped_calls, bundle) == [6, 6]  # two inner bands, before each of three upsamplers
