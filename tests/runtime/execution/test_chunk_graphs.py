"""Whole chunks as CUDA graphs, over a stand-in that replays on the captured memory. test_gpu.py has the real ones."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from graph_double import Graph, graphs_on_the_cpu
from support import buffers_of_nan, error, noise

import halovae
from halovae.errors import NonFiniteError, RankError
from halovae.runtime.planning.instructions import Transfer

CLIPS = [noise(1, 4, 6, 4, 2, seed=seed) for seed in range(2)]


def load(bundle, **options):
    return halovae.load(bundle, device="cpu", cuda_graphs=True, timeout=60, **options)


def decode_each(group, bundle, tiles):
    """Returns for each clip its result, the replays that it took, and its rounds of messages."""
    outcomes = []
    with graphs_on_the_cpu(), buffers_of_nan(), load(bundle, group=group, tiles=tiles) as vae:
        for clip in CLIPS:
            replays, rounds = Graph.replays, vae.counters.exchanges
            outcomes.append((vae.decode(clip), Graph.replays - replays, vae.counters.exchanges - rounds))
    return outcomes


@pytest.mark.parametrize(("size", "tiles"), [(1, 2), (3, 1)])
def test_a_chunk_is_one_replay_with_its_exchanges(model, bundle, ranks, size, tiles):
    for outcomes in ranks.run(size, decode_each, bundle, tiles):
        results, replays, rounds = zip(*outcomes, strict=True)
        assert all(error(result, model.decode(clip)) < 1e-4 for result, clip in zip(results, CLIPS, strict=True))
        assert replays == (2, 6)  # the first clip captures `first`, `second`, and `steady` for each of two banks
        assert rounds[0] == rounds[1]


def test_caches_are_copied_only_if_two_banks_do_not_fit(model, bundle):
    memory, found = None, []
    for _ in range(2):
        with graphs_on_the_cpu(), load(bundle, tiles=1, memory=memory) as vae:
            assert error(vae.decode(CLIPS[0]), model.decode(CLIPS[0])) < 1e-4 and Graph.replays > 0
            plan = vae._executor.last_plan
        found.append((plan.arrangement.caches, any(isinstance(step, Transfer) for step in plan.schedules[-1])))
        memory = plan.device_bytes - 1
    assert found == [("alternating", False), ("copied", True)]


def test_interleaved_streams_keep_their_own_caches(model, bundle):
    with graphs_on_the_cpu(), load(bundle) as vae:
        streams = [vae.decode_stream(clip.split(1, dim=2)) for clip in CLIPS]
        results = [torch.cat(chunks, dim=2) for chunks in zip(*zip(*streams, strict=True), strict=True)]
    assert Graph.replays > 0
    assert all(error(result, model.decode(clip)) < 1e-4 for result, clip in zip(results, CLIPS, strict=True))


def test_a_replay_notices_an_overflow_and_then_forgets_it(model, bundle):
    still = CLIPS[0][:, :, :1]
    with graphs_on_the_cpu(), load(bundle) as vae:
        vae.decode(still)
        with pytest.raises(NonFiniteError):
            vae.decode(torch.full_like(still, 3e38))
        assert error(vae.decode(still), model.decode(still)) < 1e-4 and Graph.replays == 2


def fail_to_capture_once(group, bundle):
    with graphs_on_the_cpu(), load(bundle, group=group) as vae:
        new_graph = mock.Mock(side_effect=torch.OutOfMemoryError) if dist.get_rank(group) == 1 else Graph
        with mock.patch.object(torch.cuda, "CUDAGraph", new_graph), pytest.raises(halovae.HalovaeError) as raised:
            vae.decode(CLIPS[0])
        return raised.value, vae.decode(CLIPS[1]), Graph.replays


def test_after_one_rank_fails_to_capture_all_capture_again(model, bundle, ranks):
    errors, results, replays = zip(*ranks.run(2, fail_to_capture_once, bundle), strict=True)
    assert isinstance(errors[0], RankError) and all("rank 1" in str(raised) for raised in errors)
    assert all(error(result, model.decode(CLIPS[1])) < 1e-4 for result in results)
    assert replays == (2, 2)
