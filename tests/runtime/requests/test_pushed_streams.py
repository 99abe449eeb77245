"""Streams that the caller pushes and forks, on one rank."""

import copy
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from families import expected, sample
from live_bytes import LiveBytes
from pushes import push_with_forks
from support import buffers_of_nan, error, noise, overflow_the_result, quick_vae, run_part, slow
from test_trying_again import run_out_in_chunk

import halovae
from halovae.bundle.metrics import TOLERANCES
from halovae.errors import AllocationError, InputError, MemoryLimitError, NonFiniteError
from halovae.runtime.execution.memory import Pool

Z = noise(1, 4, 6, 6, 2)
OTHER = torch.cat([Z[:, :, :3], -Z[:, :, 3:]], dim=2)  # which shares its first three frames


@pytest.fixture
def vae(few_layers_bundle):
    return quick_vae(few_layers_bundle())


def joined(*outputs):
    return torch.cat(outputs, dim=2)


def both_ways(stream):
    """Returns the frames of Z and of OTHER, for which it forks the stream."""
    start = stream.push(Z[:, :, :3])
    with stream.fork() as fork:
        return [joined(start, each.push(z[:, :, 3:]), each.finish()) for each, z in ((stream, Z), (fork, OTHER))]


def assert_both_ways(results, model):
    assert error(results[0], model.decode(Z)) < 1e-4 and error(results[1], model.decode(OTHER)) < 1e-4


# What a push gives


@pytest.mark.parametrize(
    ("name", "part", "lengths", "counts"),
    [
        ("wan2.1", "decoder", [3, 0, 3, 1], [9, 0, 12, 4, 0]),
        ("wan2.1", "encoder", [1, 3, 1, 9], [1, 0, 1, 2, 1]),
        ("h3", "decoder", [6, 1, 5], [0, 17, 17, 5]),
    ],
)
def test_a_push_gives_every_frame_that_can_be_made(family_bundle, name, part, lengths, counts):
    x = sample(name, part, 12, 2, 2)[:, :, : sum(lengths)]
    with quick_vae(family_bundle(name)).open_stream(part) as stream:
        results = [*map(stream.push, x.split(lengths, dim=2)), stream.finish()]
    assert [(result if part == "decoder" else result.mean).shape[2] for result in results] == counts


def test_bytes_go_in_and_come_out(vae):
    frames = vae.decode(Z, output="uint8")
    with vae.open_stream("decoder", output="uint8") as stream:
        pieces = [stream.push(Z[:, :, :2]), stream.push(Z[:, :, :0]), stream.push(Z[:, :, 2:]), stream.finish()]
    assert all(piece.is_contiguous() for piece in pieces) and torch.equal(torch.cat(pieces, dim=1), frames)
    with vae.open_stream("encoder") as stream:
        moments = [stream.push(piece).moments for piece in frames.split(4, dim=1)] + [stream.finish().moments]
    assert error(joined(*moments), vae.encode(frames).moments) < 1e-5


@pytest.mark.parametrize("output", ["float", "uint8"])
def test_an_image_model_takes_images(family_bundle, output):
    vae, z = quick_vae(family_bundle("sdxl")), sample("sdxl", "decoder", 1, 3, 2, batch=2)
    with vae.open_stream("decoder", output=output) as stream:
        result = torch.cat([stream.push(z[:1]), stream.fork().push(z[1:]), stream.finish()])
    assert error(result, vae.decode(z, output=output)) < 1e-3 and result.is_contiguous()


def test_a_stream_with_no_past(vae, few_layers):
    with vae.open_stream("decoder") as stream:
        assert error(stream.fork().push(Z), few_layers.decode(Z)) < 1e-4
        assert stream.finish().shape == (0, 3, 0, 0, 0)
    assert vae.counters.frames_decoded == few_layers.decode(Z).shape[2]


def test_a_timestep(family_bundle):
    vae, z = quick_vae(family_bundle("ltx0.9.5")), sample("ltx0.9.5", "decoder", 2, 2, 2)
    with vae.open_stream("decoder", timestep=0.3) as stream:
        result = joined(stream.push(z), stream.fork().finish())
    assert error(result, vae.decode(z, timestep=0.3)) < 1e-4 < error(result, vae.decode(z))


def test_a_gradient_is_refused(vae):
    with vae.open_stream("decoder") as stream, pytest.raises(InputError, match="gradient"):
        stream.push(Z.clone().requires_grad_()).sum().backward()


# Every backend and arrangement. test_pushing_on_ranks.py has every family.


@pytest.mark.parametrize(
    ("name", "dtype", "latents"), [("wan2.1", "float16", 14), slow("ltx0.9.5", "float16", 20)], ids=["wan", "ltx"]
)
def test_long_chunks(family_bundle, name, dtype, latents):
    vae, z = quick_vae(family_bundle(name, dtype), backend="torch"), sample(name, "decoder", latents, 2, 2)
    with buffers_of_nan():
        for clip, result in push_with_forks(vae, "decoder", z, seed=0):
            assert error(result, expected(name, "decoder", clip)) < TOLERANCES[dtype]
    assert vae.last_plan.chunk_length > 1


def test_triton(few_layers, few_layers_bundle, triton_device):
    with halovae.load(few_layers_bundle(), backend="triton", device=triton_device) as vae:
        assert_both_ways(both_ways(vae.open_stream("decoder")), few_layers)


def test_tensorrt(fake_tensorrt, few_layers, few_layers_bundle, tmp_path):
    from trt_support import RTX, load

    path = shutil.copytree(few_layers_bundle(), tmp_path / "bundle")
    halovae.build(path, backend=RTX, max_size=(16, 16), memory="1GiB")
    with load(path) as vae:
        assert_both_ways(both_ways(vae.open_stream("decoder")), few_layers)


@pytest.mark.parametrize("cuda_graphs", [False, True])
@pytest.mark.parametrize("device", [None, "cpu"])
def test_on_a_gpu(gpu, few_layers, few_layers_bundle, cuda_graphs, device):
    with buffers_of_nan(), halovae.load(few_layers_bundle(), backend="torch", cuda_graphs=cuda_graphs) as vae:
        for seed in range(3):
            for clip, result in push_with_forks(vae, "decoder", torch.cat([Z, -Z], dim=2), seed, device=device):
                assert error(result, few_layers.decode(clip)) < 1e-4


# Memory


def forks_until_refused(vae, stream):
    """Returns the forks, and where each keeps its caches."""
    forks, places = [], []
    with pytest.raises(MemoryLimitError, match="no room for a fork"):
        while True:
            forks.append(stream.fork())
            places.append(vae._executor.last_plan.arrangement.caches)
    return forks, places


def test_forks_keep_the_budget_and_then_put_their_caches_on_the_host(model, exported):
    vae, z = quick_vae(exported(parts=("decoder",)), tiles=1), noise(1, 4, 4, 4, 4)
    budget = vae._executor.budget = 2 * vae.estimate("decoder", (32, 32))
    with LiveBytes() as live, vae.open_stream("decoder") as stream:
        start = stream.push(z[:, :, :3])
        plan = vae._executor.last_plan
        forks, places = forks_until_refused(vae, stream)
        on_the_host = vae._executor.pools["host"].held_bytes
        results = [joined(start, each.push(z[:, :, 3:])) for each in (forks[0], forks[-1], stream)]
    assert (places[0], places[-1]) == ("in-place", "host")
    assert live.peak - on_the_host + plan.weight_bytes + plan.scratch_bytes <= budget
    assert all(error(result, model.decode(z)) < 1e-4 for result in results)
    for fork in forks:
        fork.close()
    assert vae._executor.open_bank_bytes("device") == vae._executor.open_bank_bytes("host") == 0


def keep_caches_in(vae, place):
    """Makes later requests take the first plan that has its caches there."""
    planner = vae._executor.planner
    choose = type(planner).choose
    planner.choose = lambda *given: choose(planner, *given[:-1], lambda plan: plan.arrangement.caches == place)


@pytest.mark.parametrize("steps", [1, 2, 3])
@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_caches_move_between_all_their_places(cuda, few_layers, few_layers_bundle, cuda_graphs, steps):
    with buffers_of_nan(), halovae.load(few_layers_bundle(), backend="torch", tiles=2, cuda_graphs=cuda_graphs) as vae:
        executor, stream, places = vae._executor, vae.open_stream("decoder"), []
        start = stream.push(Z[:, :, :steps])
        for place in ["host", "copied", "alternating", "host", "alternating"] if cuda_graphs else ["host", "in-place"]:
            keep_caches_in(vae, place)
            stream = stream.fork()
            places.append(executor.last_plan.arrangement.caches == place)
            assert error(joined(start, stream.fork().push(Z[:, :, steps:])), few_layers.decode(Z)) < 1e-4
    assert all(places)


def test_a_graph_ends_with_the_pinning_of_its_bank(cuda, few_layers, few_layers_bundle, monkeypatch):
    empty, memory = torch.empty, bytearray(2**22)

    def at_one_address(*size, **options):
        is_a_bank = options == {"dtype": torch.uint8, "device": torch.device("cpu")} and size != (0,)
        return torch.frombuffer(memory, dtype=torch.uint8, count=size[0]) if is_a_bank else empty(*size, **options)

    monkeypatch.setattr(torch, "empty", at_one_address)
    with halovae.load(few_layers_bundle(), backend="torch", cuda_graphs=True) as vae:
        keep_caches_in(vae, "host")
        for _ in range(2):
            with vae.open_stream("decoder") as stream:
                assert error(stream.push(Z), few_layers.decode(Z)) < 1e-4
            vae._executor.pools["host"].trim()
        assert cuda.replays and any(memory)


def test_a_fork_that_runs_out_of_memory_leaves_its_source_alone(vae, few_layers, monkeypatch):
    stream, take = vae.open_stream("decoder"), Pool.take
    start, takes = stream.push(torch.cat([Z, Z])[:, :, :3]), []

    def take_for_one_item(pool, nbytes):
        takes.append(nbytes)
        if nbytes and sum(map(bool, takes)) > 1:
            raise AllocationError("no more")
        return take(pool, nbytes)

    held = vae._executor.open_bank_bytes("device")
    with monkeypatch.context() as patch, pytest.raises(MemoryLimitError, match="no more"):
        patch.setattr(Pool, "take", take_for_one_item)
        stream.fork()
    assert vae._executor.open_bank_bytes("device") == held
    assert error(joined(start, stream.push(torch.cat([Z, Z])[:, :, 3:]))[1:], few_layers.decode(Z)) < 1e-4


def test_a_fork_that_runs_out_of_memory_once_tries_again_with_less(vae, few_layers, monkeypatch):
    stream, take = vae.open_stream("decoder"), Pool.take
    start = stream.push(Z[:, :, :3])

    def fail_once(pool, nbytes):
        monkeypatch.setattr(Pool, "take", take)
        raise AllocationError("no more")

    monkeypatch.setattr(Pool, "take", fail_once)
    assert error(joined(start, stream.fork().push(Z[:, :, 3:])), few_layers.decode(Z)) < 1e-4
    assert Pool.take is take


def test_a_source_gives_up_its_long_chunks_for_a_fork(family_bundle):
    vae, z = quick_vae(family_bundle("wan2.1", "float16"), backend="torch"), sample("wan2.1", "decoder", 11, 6, 2)
    vae._executor.budget = vae.estimate("decoder", (48, 16))
    with vae.open_stream("decoder") as stream:
        start = stream.push(z[:, :, :6])
        assert vae.last_plan.chunk_length == 4
        results = [joined(start, each.push(z[:, :, 6:])) for each in (stream.fork(), stream)]
    assert all(error(result, expected("wan2.1", "decoder", z)) < TOLERANCES["float16"] for result in results)


def test_a_push_holds_its_result_once(vae):
    z = noise(1, 4, 200, 6, 2)
    with vae.open_stream("decoder") as stream, LiveBytes() as live:
        result = stream.push(z)
    assert live.peak < 1.2 * result.nbytes


def test_forks_that_are_closed_do_not_keep_their_graphs(cuda, few_layers_bundle):
    with halovae.load(few_layers_bundle(), backend="torch", cuda_graphs=True) as vae:
        stream, graphs = vae.open_stream("decoder"), vae._executor.graphs
        stream.push(Z)
        forks = [stream.fork() for _ in range(9)]
        for fork in forks:
            fork.push(Z[:, :, :2])
        replays = cuda.replays
        for fork in forks:
            fork.push(Z[:, :, :1])
            fork.close()
        assert cuda.replays == replays + 9
        stream.push(Z)
        assert len({kind.bank for kind in graphs._graphs}) == 2  # its own, and one for the next clip


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_is_a_fork(vae, few_layers, duplicate):
    stream = vae.open_stream("decoder")
    start = stream.push(Z[:, :, :3])
    duplicate(stream).push(-Z)
    assert error(joined(start, stream.push(Z[:, :, 3:])), few_layers.decode(Z)) < 1e-4


def test_a_hook_can_close_a_stream_that_another_thread_waits_to_push(vae):
    stream, is_pushing = vae.open_stream("decoder"), threading.Event()
    with ThreadPoolExecutor(1) as thread:
        pushes = []

        def close_it(done, total):
            if not pushes:
                pushes.append(thread.submit(lambda: is_pushing.set() or stream.push(Z)))
                is_pushing.wait()
                stream.close()

        vae.decode(Z, progress=close_it)
        assert "it has been closed" in str(pushes[0].exception(timeout=60))


def test_a_fork_near_the_start_can_still_try_again_with_less(family_bundle, monkeypatch):
    vae, z = quick_vae(family_bundle("wan2.1"), backend="torch"), sample("wan2.1", "decoder", 4, 2, 2)
    stream = vae.open_stream("decoder")
    start, fork = stream.push(z[:, :, :1]), stream.fork()
    chunks = run_out_in_chunk(monkeypatch, 0)
    assert error(joined(start, fork.push(z[:, :, 1:])), expected("wan2.1", "decoder", z)) < 1e-4
    assert [chunk.step for chunk in chunks] == [1, 0, 1, 2, 3]


def test_release_and_other_calls_leave_a_stream_alone(vae, few_layers):
    with vae.open_stream("decoder") as stream:
        start = stream.push(Z[:, :, :2])
        vae.release()
        run_part(vae, "encoder", noise(1, 3, 3, 4, 4))
        assert error(joined(start, stream.fork().push(Z[:, :, 2:])), few_layers.decode(Z)) < 1e-4


def test_threads_take_turns(vae, few_layers):
    with ThreadPoolExecutor(4) as threads:
        for results in threads.map(both_ways, [vae.open_stream("decoder") for _ in range(4)]):
            assert_both_ways(results, few_layers)
        with vae.open_stream("decoder") as stream:  # equal blocks, so that their order does not matter
            blocks = list(threads.map(stream.push, [Z] * 4))
    whole = few_layers.decode(joined(*[Z] * 4))
    assert error(joined(*sorted(blocks, key=lambda block: block.shape[2])[:2]), whole[:, :, : -2 * 2 * 6]) < 1e-4


# Errors


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (Z[:, :, 3:] * torch.nan, "NaN"),
        (Z[:, :, 3:, :4], "must stay"),
        (Z[:, :3, 3:], "4 channels"),
        ([Z], "must be a torch.Tensor"),
    ],
)
def test_a_push_that_is_refused_loses_nothing(vae, few_layers, bad, message):
    with vae.open_stream("decoder") as stream:
        start = stream.push(Z[:, :, :3])
        with pytest.raises(InputError, match=message):
            stream.push(bad)
        assert error(joined(start, stream.push(Z[:, :, 3:])), few_layers.decode(Z)) < 1e-4


def test_frames_beyond_a_clips_limit_are_refused_and_not_counted(family_bundle):
    vae = quick_vae(family_bundle("hunyuan1.5"))
    z = sample("hunyuan1.5", "decoder", vae.info.traits.max_latent_frames, 1, 1)
    with vae.open_stream("decoder") as stream:
        start = stream.push(z[:, :, :1])
        with pytest.raises(InputError, match="max_latent_frames"):
            stream.push(z)
        assert error(joined(start, stream.push(z[:, :, 1:2])), expected("hunyuan1.5", "decoder", z[:, :, :2])) < 1e-4


def test_a_push_that_fails_ends_the_stream(vae, few_layers_bundle):
    stream = vae.open_stream("decoder")
    with vae.trace(overflow_the_result(few_layers_bundle())), pytest.raises(NonFiniteError):
        stream.push(Z)
    assert vae._executor.open_bank_bytes("device") == 0
    with pytest.raises(InputError, match=r"has ended, because a call has failed \(the result holds NaN"):
        stream.push(Z)


@pytest.mark.parametrize("end", [lambda vae, stream: stream.finish(), lambda vae, stream: stream.close(), None])
def test_a_stream_that_has_ended_takes_no_calls(vae, end):
    stream = vae.open_stream("decoder")
    stream.push(Z)
    end(vae, stream) if end else vae.close()
    assert vae._executor.open_bank_bytes("device") == 0
    for call in (lambda: stream.push(Z), stream.fork, stream.finish):
        with pytest.raises(InputError, match="this stream has ended"):
            call()
    stream.close()


LEAVES_A_STREAM_OPEN = """
import sys, torch, halovae
stream = halovae.load(sys.argv[1], backend="torch", device="cpu").open_stream("decoder")
stream.push(torch.zeros(1, 4, 3, 6, 2))
sys.kept = dict(sys.modules)  # Python empties the modules that a host still holds, one by one
"""


def test_a_stream_may_be_open_at_exit(few_layers_bundle):
    ended = subprocess.run([sys.executable, "-c", LEAVES_A_STREAM_OPEN, few_layers_bundle()], capture_output=True)
    assert (ended.returncode, ended.stderr) == (0, b"")


@pytest.mark.parametrize(
    ("part", "options", "message"),
    [
        ("decode", {}, "part"),
        ("encoder", {"output": "uint8"}, "for the decoder"),
        ("decoder", {"output": "bytes"}, "output"),
        ("decoder", {"timestep": 0.1}, "no timestep"),
    ],
)
def test_wrong_options(vae, part, options, message):
    with pytest.raises(InputError, match=message):
        vae.open_stream(part, **options)
