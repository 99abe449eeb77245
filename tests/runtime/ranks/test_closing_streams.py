"""Closing a stream on any rank ends it on all, and the next request works. All ranks are real processes."""

import gc
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import error, noise, quick_vae, run_on_rank

import halovae
from halovae.errors import RankError

Z = noise(1, 4, 3, 3, 2)


@pytest.fixture
def bundle(few_layers_bundle):
    return few_layers_bundle()


def new_stream(vae, lengths=1):
    return vae.decode_stream(Z.split(lengths, dim=2))


def outcome_of(stream):
    try:
        return len(list(stream))
    except RankError as raised:
        return str(raised)


def assert_all_decode(results, few_layers):
    assert all(error(result, few_layers.decode(Z)) < 1e-4 for result in results)


def close_after(group, bundle, closers, outputs, lengths):
    vae = quick_vae(bundle, group)
    stream, outcome = new_stream(vae, lengths), None
    if vae.rank in closers:
        for _ in range(outputs):
            next(stream)
        stream.close()
    else:
        outcome = outcome_of(stream)
    return outcome, vae.decode(Z), vae._executor.open_bank_bytes("device")


@pytest.mark.parametrize(
    ("closers", "outputs", "lengths", "outcome"),
    [
        ((0,), 1, 1, "the stream has ended, because rank 0 has closed it"),
        ((2,), 1, 3, "the stream has ended, because rank 2 has closed it"),  # with the next chunk in flight
        ((1,), 0, 1, "the stream has ended, because rank 1 has closed it"),  # before it has started
        ((0,), 3, 1, 3),  # after its last output, so the others miss nothing
        ((0, 1, 2), 2, 1, None),
    ],
)
def test_the_others_hear_of_it(few_layers, bundle, ranks, closers, outputs, lengths, outcome):
    outcomes, results, banks = zip(*ranks.run(3, close_after, bundle, closers, outputs, lengths), strict=True)
    assert outcomes == tuple(None if rank in closers else outcome for rank in range(3))
    assert_all_decode(results, few_layers)
    assert banks == (0, 0, 0)


def hang_up_and_idle(group, bundle):
    vae = quick_vae(bundle, group, gather="rank0")
    for _ in new_stream(vae):
        break  # only rank 0 gets frames, so only it can leave
    dist.barrier(group)  # the others must be out of the stream before rank 0 makes another call
    return vae.decode(Z)


def test_ranks_that_get_no_frames_end_quietly_and_at_once(few_layers, bundle, ranks):
    result, *others = ranks.run(3, hang_up_and_idle, bundle)
    assert error(result, few_layers.decode(Z)) < 1e-4 and others == [None, None]


def close_one_of_two(group, bundle):
    vae = quick_vae(bundle, group)
    closed, kept = new_stream(vae), new_stream(vae)
    next(closed)
    first = next(kept)
    if vae.rank == 1:
        closed.close()
    result = torch.cat([first, *kept], dim=2)
    return outcome_of(closed), result


def test_other_streams_go_on(few_layers, bundle, ranks):
    outcomes, results = zip(*ranks.run(3, close_one_of_two, bundle), strict=True)
    assert outcomes[1] == 0 and all("rank 1 has closed it" in outcomes[rank] for rank in (0, 2))
    assert_all_decode(results, few_layers)


def leave_to_the_collector(group, bundle):
    vae = quick_vae(bundle, group)
    cycle = [new_stream(vae)]
    next(cycle[0])
    cycle.append(cycle)
    if vae.rank == 0:
        del cycle
        gc.collect()
    dist.barrier(group)  # this would never end if rank 0 had begun a round in the collector
    return vae.decode(Z), None if vae.rank == 0 else outcome_of(cycle[0])


def test_a_stream_that_is_collected_is_announced_with_the_next_call(few_layers, bundle, ranks):
    results, outcomes = zip(*ranks.run(3, leave_to_the_collector, bundle), strict=True)
    assert_all_decode(results, few_layers)
    assert all("rank 0 has closed it" in outcome for outcome in outcomes[1:])


def close_a_chain(group, bundle):
    vae = quick_vae(bundle, group)
    latents = (posterior.mean for posterior in vae.encode_stream(noise(1, 3, 5, 6, 4).split(1, dim=2)))
    stream = vae.decode_stream(latents)
    del latents
    next(stream)
    outcome = stream.close() if vae.rank == 0 else outcome_of(stream)
    return outcome, vae.decode(Z)


def test_a_stream_that_feeds_another(few_layers, bundle, ranks):
    outcomes, results = zip(*ranks.run(2, close_a_chain, bundle), strict=True)
    assert "rank 0 has closed it" in outcomes[1]
    assert_all_decode(results, few_layers)


def close_the_vae(group, bundle):
    vae = halovae.load(bundle, group=group, device="cpu", backend="torch", timeout=30)
    stream = new_stream(vae)
    next(stream)
    return vae.close() if vae.rank == 0 else outcome_of(stream)


def test_closing_the_vae_closes_its_streams(bundle, ranks):
    _, outcome = ranks.run(2, close_the_vae, bundle)
    assert "rank 0 has closed it" in outcome


def fail_to_pad(group, bundle):
    vae = quick_vae(bundle, group)
    with mock.patch("halovae.runtime.timelines.pad_frames", side_effect=torch.OutOfMemoryError) as pad:
        if vae.rank != 1:
            pad.side_effect = lambda frames, length: frames[:, :, :1].expand(-1, -1, length, -1, -1)
        vae.encode(noise(1, 3, 2, 6, 4))


def test_an_error_in_dividing_a_whole_clip_reaches_all_ranks(few_layers, bundle, ranks):
    errors = ranks.run(3, fail_to_pad, bundle)
    assert all("rank 1" in str(raised) and "out of memory" in str(raised) for raised in errors)
    assert_all_decode(ranks.run(3, run_on_rank, bundle, "decoder", Z), few_layers)
