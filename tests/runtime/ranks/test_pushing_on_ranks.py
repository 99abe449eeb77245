"""Streams that the caller pushes and forks: every family, and every way of running ranks."""

import os
import signal
from contextlib import nullcontext
from unittest import mock

import psutil
import pytest
import torch
from families import expected, sample
from pushes import push_with_forks
from support import buffers_of_nan, error, noise, quick_vae, slow_except
from tiny_autoencoders import TAEHV

import halovae
from halovae.bundle.metrics import TOLERANCES
from halovae.errors import HalovaeError, InputError, MemoryLimitError, RankError, RankLostError
from halovae.models import load_model
from halovae.runtime.request import Runtime

Z = noise(1, 4, 6, 6, 2)
VIDEO_MODELS = ["seedvr2", "wan2.1", "wan2.2", "h3", "ltx0.9.5", "ltx2.0", "ltx2.3", "hunyuan1.5", "taew2_1", "taew2_2"]


@pytest.fixture
def small(few_layers_bundle):
    return few_layers_bundle()


def joined(*outputs):
    return torch.cat(outputs, dim=2)


def pushed(group, bundle, part, x, seed, **options):
    with buffers_of_nan():
        return push_with_forks(quick_vae(bundle, group, **options), part, x, seed)


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("part", ["encoder", "decoder"])
@pytest.mark.parametrize("name", slow_except(VIDEO_MODELS, "seedvr2", "wan2.1", "h3", "ltx0.9.5", "hunyuan1.5"))
def test_random_pushes_with_forks_equal_the_whole_clip(model, bundle, family_bundle, ranks, name, part, size):
    path = bundle if name == "seedvr2" else family_bundle(name)
    if name == "seedvr2" or name in TAEHV:  # diffusers lacks these, and their eager models match the golden files
        eager = model if name == "seedvr2" else load_model(path.parent / "vae").float()
        x = noise(*eager.traits.input_shape(part, 6, (3, 2)))
    else:
        eager, x = None, sample(name, part, 12 if name == "h3" else 6, 3, 2)
    seed = VIDEO_MODELS.index(name) + 100 * size
    on_each_rank = (
        [pushed(None, path, part, x, seed, tiles=2)] if size == 1 else ranks.run(2, pushed, path, part, x, seed)
    )
    for index, (clip, _) in enumerate(on_each_rank[0]):
        wanted = expected(name, part, clip) if eager is None else eager.run(part, clip)
        assert all(error(branches[index][1], wanted) < 1e-4 for branches in on_each_rank)


def lead(group, bundle, calls):
    with halovae.load(bundle, group=group, device="cpu", backend="torch", timeout=60) as vae:
        return calls(vae) if vae.rank == 0 else vae.follow()


def forks_and_a_refusal(vae):
    with vae.open_stream("decoder") as stream:
        start = stream.push(Z[:, :, :2])
        with pytest.raises(InputError, match="NaN"):
            stream.push(Z * torch.nan)
        stream.fork().close()
        after_a_refusal = (Z, joined(start, stream.push(Z[:, :, 2:])))
    vae.open_stream("encoder").fork().finish()
    return [after_a_refusal, *push_with_forks(vae, "decoder", torch.cat([Z, -Z]), seed=0)]


def test_ranks_that_follow(few_layers, small, ranks):
    branches, *_ = ranks.run(3, lead, small, forks_and_a_refusal)
    assert all(error(result, few_layers.decode(clip)) < 1e-4 for clip, result in branches)


def test_ranks_of_its_own(few_layers, small):
    with halovae.load(small, device="cpu", backend="torch", gpus=2) as vae:
        assert all(error(result, few_layers.decode(clip)) < 1e-4 for clip, result in forks_and_a_refusal(vae))


def test_every_call_after_a_rank_is_lost_says_so(small):
    others = set(psutil.Process().children())
    with halovae.load(small, device="cpu", backend="torch", gpus=2) as vae, vae.open_stream("decoder") as stream:
        stream.push(Z)
        (rank_1,) = set(psutil.Process().children()) - others
        rank_1.kill()
        for call in (lambda: stream.push(Z), lambda: stream.push(Z), stream.fork, stream.finish):
            with pytest.raises(RankLostError):
                call()


def fork_with_little_room_on_rank_1(group, bundle, z):
    vae = quick_vae(bundle, group, backend="torch")
    if vae.rank == 1:
        vae._executor.budget = vae.estimate("decoder", (48, 16))
    with vae.open_stream("decoder") as stream:
        start, length = stream.push(z[:, :, :6]), vae.last_plan.chunk_length
        return length, [joined(start, each.push(z[:, :, 6:])) for each in (stream.fork(), stream)]


def test_all_ranks_give_up_long_chunks_if_one_needs_the_room(family_bundle, ranks):
    z = sample("wan2.1", "decoder", 11, 6, 2)
    for length, results in ranks.run(2, fork_with_little_room_on_rank_1, family_bundle("wan2.1", "float16"), z):
        assert length == 4
        assert all(error(result, expected("wan2.1", "decoder", z)) < TOLERANCES["float16"] for result in results)


def test_each_gather(few_layers, small, ranks):
    first, second = ranks.run(2, pushed, small, "decoder", Z, 0, gather="rank0")
    assert all(error(result, few_layers.decode(clip)) < 1e-4 for clip, result in first)
    assert [result for _, result in second] == [None] * 3
    tall = noise(1, 4, 4, 2, 2)  # so the third rank has no lines
    for (clip, top), (_, bottom), (_, none) in zip(
        *ranks.run(3, pushed, small, "decoder", tall, 0, gather="none"), strict=True
    ):
        assert error(torch.cat([top, bottom, none], dim=3), few_layers.decode(clip)) < 1e-4


def with_graphs(group, bundle):
    with halovae.load(bundle, group=group, backend="torch", cuda_graphs=True, timeout=60) as vae:
        return [branch for seed in range(3) for branch in push_with_forks(vae, "decoder", joined(Z, -Z), seed)]


def test_gpus_with_graphs(gpu, few_layers, small):
    for branches in gpu.on_ranks(2, with_graphs, small):
        assert all(error(result, few_layers.decode(clip)) < 1e-4 for clip, result in branches)


# Errors


def outcome_of(call, *arguments):
    try:
        return call(*arguments)
    except HalovaeError as raised:
        return raised


def go_on_after(group, bundle, trouble):
    """Returns what `trouble` raises in the middle of a stream, and the stream's whole result."""
    vae = quick_vae(bundle, group)
    with vae.open_stream("decoder") as stream:
        start = stream.push(Z[:, :, :3])
        raised = outcome_of(trouble, vae, stream)
        return raised, joined(start, stream.push(Z[:, :, 3:]), stream.finish())


def bad_input_on_one_rank(vae, stream):
    stream.push(Z[:, :, :0, : 4 if vae.rank == 1 else 6])  # which makes no chunk on the others


def different_lengths(vae, stream):
    stream.push(Z[:, :, : 1 + vae.rank])


def different_calls(vae, stream):
    stream.fork() if vae.rank == 1 else stream.push(Z)


def no_room_on_one_rank(vae, stream):
    vae._executor.budget = 1 if vae.rank == 1 else None
    try:
        stream.fork()
    finally:
        vae._executor.budget = None


def no_room_for_the_result_on_one_rank(vae, stream):
    running_out = mock.patch.object(Runtime, "_allocate", side_effect=torch.OutOfMemoryError)
    with running_out if vae.rank == 1 else nullcontext():
        stream.push(Z)


@pytest.mark.parametrize(
    ("trouble", "kind", "message"),
    [
        (no_room_for_the_result_on_one_rank, MemoryLimitError, "out of memory"),
        (bad_input_on_one_rank, InputError, "must stay"),
        (different_lengths, RankError, "differs from rank 0 in its input shape"),
        (different_calls, RankError, "differs from rank 0 in its call"),
        (no_room_on_one_rank, MemoryLimitError, "no room for a fork"),
    ],
)
def test_a_refusal_raises_on_all_ranks_and_loses_nothing(few_layers, small, ranks, trouble, kind, message):
    for raised, result in ranks.run(3, go_on_after, small, trouble):
        assert isinstance(raised, kind) and message in str(raised) and "rank 1" in str(raised)
        assert error(result, few_layers.decode(Z)) < 1e-4


def mix_up(group, bundle, what):
    vae = quick_vae(bundle, group)
    stream = vae.open_stream("decoder")
    stream.push(Z[:, :, :2])
    fork = stream.fork()
    if what == "streams":
        raised = outcome_of((fork if vae.rank else stream).push, Z)
    else:
        raised = outcome_of(stream.push, Z + vae.rank)
    fork.close()
    stream.close()
    return raised, vae.decode(Z)


@pytest.mark.parametrize(("what", "message"), [("streams", "in its stream"), ("values", "input checksum")])
def test_ranks_never_mix_up_their_data(few_layers, small, ranks, what, message):
    for raised, result in ranks.run(2, mix_up, small, what):
        assert isinstance(raised, RankError) and message in str(raised)
        assert error(result, few_layers.decode(Z)) < 1e-4


def leave_on_rank_0(group, bundle, how, gather):
    vae = quick_vae(bundle, group, gather=gather)
    stream, outcomes = vae.open_stream("decoder"), []
    stream.push(Z[:, :, :1])
    if vae.rank != 0:
        outcomes = [outcome_of(stream.push, Z), outcome_of(lambda: stream.fork().finish())]
    elif how == "close":
        stream.close()
    elif how == "drop":
        del stream
    else:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with vae.trace(interrupt_once()), pytest.raises(KeyboardInterrupt):
            stream.push(Z)
    return outcomes, vae.decode(Z), vae._executor.open_bank_bytes("device")


def interrupt_once():
    signals = [signal.SIGINT]
    return lambda step: signals and os.kill(os.getpid(), signals.pop())


@pytest.mark.parametrize("gather", ["all", "rank0"])
@pytest.mark.parametrize("how", ["close", "drop", "Ctrl-C"])
def test_a_stream_that_ends_on_one_rank_ends_on_all(few_layers, small, ranks, how, gather):
    (_, result, own_banks), (outcomes, _, banks) = ranks.run(2, leave_on_rank_0, small, how, gather)
    if gather == "all":
        assert isinstance(outcomes[0], RankError) and all("rank 0 has closed it" in str(each) for each in outcomes)
    else:
        assert outcomes == [None, None]
    assert error(result, few_layers.decode(Z)) < 1e-4 and own_banks == banks == 0
