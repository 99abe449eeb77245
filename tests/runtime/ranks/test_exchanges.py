"""gloo forgives what NCCL does not, so each rank's operations are logged and checked against NCCL's rules."""

import inspect
from contextlib import ExitStack
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from real_ranks import Ranks
from support import noise, quick_vae, run_part

from halovae.runtime.planning.instructions import Communicate, RunStage, Wait


class Round(NamedTuple):
    dtype: torch.dtype
    sent: list  # elements, by rank
    received: list


def logged(group, bundle, part, x, tiles=None, **options):
    vae = quick_vae(bundle, group, tiles=tiles[dist.get_rank(group)] if tiles else None, **options)
    rounds, real = [], dist.all_to_all_single

    def record(incoming, outgoing, received, sent, used_group, async_op):
        for tensor, lengths in ((incoming, received), (outgoing, sent)):
            assert tensor.ndim == 1 and tensor.is_contiguous() and tensor.numel() == sum(lengths)
            assert len(lengths) == dist.get_world_size(group)
        assert used_group is group and incoming.dtype == outgoing.dtype
        rounds.append(Round(incoming.dtype, list(sent), list(received)))
        return real(incoming, outgoing, received, sent, used_group, async_op=async_op)

    with mock.patch.object(dist, "all_to_all_single", record):
        run_part(vae, part, x)
    return rounds


def assert_legal(logs):
    """All ranks make the same rounds, and in each, a rank expects from another just what that one sends it."""
    assert len({len(log) for log in logs}) == 1 and logs[0]
    for rounds in zip(*logs, strict=True):
        assert len({round.dtype for round in rounds}) == 1
        for rank, round in enumerate(rounds):
            assert round.received == [other.sent[rank] for other in rounds]


@pytest.mark.parametrize(
    ("part", "x", "options"),
    [
        ("decoder", noise(1, 4, 3, 7, 2), {"tiles": (1, 2, 3)}),
        ("encoder", noise(1, 3, 9, 56, 16), {"tiles": (2, 1, 1)}),
        ("decoder", noise(1, 4, 3, 2, 2), {}),  # rank 2 has no rows
        ("decoder", noise(1, 4, 3, 4, 2), {"gather": "rank0"}),
        ("decoder", noise(3, 4, 1, 4, 2), {}),  # a batch
    ],
)
def test_order_peer_count_and_dtype_pair_up(bundle, ranks, part, x, options):
    assert_legal(ranks.run(3, logged, bundle, part, x, **options))


def test_the_check_notices_swapped_and_missing_rounds(bundle, ranks):
    first, second = ranks.run(2, logged, bundle, "decoder", noise(1, 4, 1, 4, 2))
    for wrong in ([*first[:1], first[2], first[1], *first[3:]], first[:-1]):
        with pytest.raises(AssertionError):
            assert_legal([wrong, second])


def calls_into_torch(group, bundle, frames):
    """Returns the name of each public function of torch.distributed that a decode calls, as often as it does."""
    vae, calls = quick_vae(bundle, group, backend="torch"), []

    def noting(name, function):
        def noted(*args, **kwargs):
            calls.append(name)
            return function(*args, **kwargs)

        return noted

    with ExitStack() as stack:
        for name, function in inspect.getmembers(dist, inspect.isfunction):
            stack.enter_context(mock.patch.object(dist, name, noting(name, function)))
        vae.decode(noise(1, 4, frames, 8, 2))
    return calls


@pytest.mark.exhaustive
def test_a_steady_decoder_chunk_on_four_ranks_makes_at_most_40_calls(bundle, tmp_path):
    with Ranks(4, tmp_path) as four:
        short, long = (four.run(4, calls_into_torch, bundle, frames) for frames in (3, 4))
    for fewer, more in zip(short, long, strict=True):
        assert set(more) == {"all_to_all_single"}
        assert 33 < len(more) - len(fewer) <= 40


def overlapped_calls(group, bundle):
    vae = quick_vae(bundle, group, tiles=4)
    vae.decode(noise(1, 4, 3, 8, 2))
    count, in_flight = 0, False
    for instruction in vae._executor.last_plan.schedules[-1]:
        in_flight = isinstance(instruction, Communicate) or (in_flight and not isinstance(instruction, Wait))
        count += in_flight and isinstance(instruction, RunStage)
    return count


def test_inner_bands_are_computed_while_halos_travel(bundle, ranks):
    assert ranks.run(2, overlapped_calls, bundle) == [6, 6]  # two inner bands, before each of three upsamplers
