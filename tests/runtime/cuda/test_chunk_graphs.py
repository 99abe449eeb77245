"""Whole chunks as CUDA graphs."""

from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from cuda_double import simulated_cuda
from gpus import on_its_own_gpu
from support import buffers_of_nan, error, noise, slow

import halovae
from halovae.errors import NonFiniteError, RankError
from halovae.runtime.backends.torch.backend import Torch
from halovae.runtime.planning.instructions import AsyncCopy

CLIPS = [noise(1, 4, 6, 6, 2, seed=seed) for seed in range(2)]


@pytest.fixture
def bundle(few_layers_bundle):
    return few_layers_bundle()


def load(bundle, backend="torch", **options):
    return halovae.load(bundle, backend=backend, cuda_graphs=True, timeout=60, **options)


def decode_each(group, bundle, backend, tiles):
    """Returns for each clip its result, the replays that it took, and its rounds of messages."""
    outcomes, replay = [], torch.cuda.CUDAGraph.replay
    replayed = []

    def counted(graph):
        replayed.append(True)
        replay(graph)

    with (
        mock.patch.object(torch.cuda.CUDAGraph, "replay", counted),
        buffers_of_nan(),
        load(bundle, backend, group=group, tiles=tiles) as vae,
    ):
        for clip in CLIPS:
            replays, rounds = len(replayed), vae.counters.exchanges
            outcomes.append((vae.decode(clip).cpu(), len(replayed) - replays, vae.counters.exchanges - rounds))
    return outcomes


@pytest.mark.parametrize(
    ("backend", "size", "tiles"), [("triton", 1, 1), ("torch", 1, 2), ("torch", 3, 1), slow("triton", 2, 1)]
)
def test_a_chunk_is_one_replay_with_its_exchanges(gpu, few_layers, bundle, backend, size, tiles):
    for outcomes in gpu.on_ranks(size, decode_each, bundle, backend, tiles):
        results, replays, rounds = zip(*outcomes, strict=True)
        assert all(error(result, few_layers.decode(clip)) < 1e-4 for result, clip in zip(results, CLIPS, strict=True))
        assert replays == (2, 6)  # the first clip captures `first`, `second`, and `steady` for each of two banks
        assert rounds[0] == rounds[1]


def test_caches_are_copied_only_if_two_banks_do_not_fit(cuda, few_layers, bundle):
    memory, found = None, []
    for _ in range(3):
        replays = cuda.replays
        with load(bundle, tiles=2, memory=memory) as vae:
            assert error(vae.decode(CLIPS[0]), few_layers.decode(CLIPS[0])) < 1e-4 and cuda.replays > replays
            plan = vae._executor.last_plan
        found.append((plan.arrangement.caches, any(isinstance(step, AsyncCopy) for step in plan.schedules[-1])))
        memory = plan.device_bytes - 1
    assert found == [("alternating", False), ("copied", True), ("host", True)]


def test_interleaved_streams_keep_their_own_caches(cuda, few_layers, bundle):
    with load(bundle) as vae:
        streams = [vae.decode_stream(clip.split(1, dim=2)) for clip in CLIPS]
        results = [torch.cat(chunks, dim=2) for chunks in zip(*zip(*streams, strict=True), strict=True)]
    assert cuda.replays > 0
    assert all(error(result, few_layers.decode(clip)) < 1e-4 for result, clip in zip(results, CLIPS, strict=True))


def test_a_replay_notices_an_overflow_and_then_forgets_it(cuda, few_layers, bundle):
    still = CLIPS[0][:, :, :1]
    with load(bundle) as vae:
        vae.decode(still)
        with pytest.raises(NonFiniteError):
            vae.decode(torch.full_like(still, 3e38))
        assert error(vae.decode(still), few_layers.decode(still)) < 1e-4 and cuda.replays == 2


def failing_in_a_capture(raised):
    store = Torch.write_result

    def fail_or_store(*arguments):
        if torch.cuda.is_current_stream_capturing():
            raise raised()
        store(*arguments)

    return mock.patch.object(Torch, "write_result", fail_or_store)


def fail_to_capture_once(group, bundle):
    with on_its_own_gpu(group) as machine, load(bundle, group=group) as vae:
        with pytest.raises((RankError, ZeroDivisionError)) as raised:
            if dist.get_rank(group) == 1:
                with failing_in_a_capture(ZeroDivisionError):
                    vae.decode(CLIPS[0])
            vae.decode(CLIPS[0])
        return raised.type, vae.decode(CLIPS[1]).cpu(), machine.replays


def test_after_one_rank_fails_to_capture_all_capture_again(few_layers, bundle, ranks):
    errors, results, replays = zip(*ranks.run(2, fail_to_capture_once, bundle), strict=True)
    assert errors == (RankError, ZeroDivisionError) and replays == (2, 2)
    assert all(error(result, few_layers.decode(CLIPS[1])) < 1e-4 for result in results)


def test_a_first_capture_that_fails_leaves_no_dead_pool(cuda, few_layers, bundle):
    with load(bundle) as vae:
        with failing_in_a_capture(ZeroDivisionError), pytest.raises(ZeroDivisionError):
            vae.decode(CLIPS[0])
        assert error(vae.decode(CLIPS[0]), few_layers.decode(CLIPS[0])) < 1e-4


def test_a_second_timestep_captures_into_a_live_pool(gpu, family_bundle):
    import families

    z = families.sample("ltx0.9.5", "decoder", 9, 1, 1)
    with load(family_bundle("ltx0.9.5")) as vae:
        for timestep in (0.0, 0.05):
            expected = families.call(families.reference("ltx0.9.5"), "decoder", z, timestep)
            assert error(vae.decode(z, timestep=timestep), expected) < 1e-4
            assert vae._executor.graphs._graphs


def test_a_capture_gets_the_memory_that_the_host_has_left_idle(few_layers, bundle):
    with simulated_cuda(memory=2**24) as machine, load(bundle) as vae:
        torch.empty(2**24 - 64, dtype=torch.uint8, device="cuda")
        assert error(vae.decode(CLIPS[0]), few_layers.decode(CLIPS[0])) < 1e-4
        assert machine.replays > 0 and machine.gpu().allocator.refusals == 0


def trace_on_rank_0(group, bundle):
    """Returns the replays of a plain call, of one that only rank 0 traces, and of a plain one again."""
    with on_its_own_gpu(group) as machine, load(bundle, group=group) as vae:
        vae.decode(CLIPS[0])
        replays = []
        for is_traced in (False, vae.rank == 0, False):
            before = machine.replays
            with vae.trace(lambda step: None) if is_traced else nullcontext():
                vae.decode(CLIPS[0])
            replays.append(machine.replays - before)
        return replays


def test_no_rank_replays_while_one_is_traced(bundle, ranks):
    first, second = ranks.run(2, trace_on_rank_0, bundle)
    assert first == second and first[1] == 0 and min(first[0], first[2]) > 0
