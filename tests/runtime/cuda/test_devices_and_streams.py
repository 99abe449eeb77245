"""Devices, streams and pinned memory, on the stand-in for CUDA and on a real GPU."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from support import error, noise, run_part, stream_part

import halovae
from halovae._util.collector import collector_paused
from halovae.bundle.metrics import TOLERANCES
from halovae.errors import InputError
from halovae.runtime.execution.executor import Executor
from halovae.runtime.ranks.transport import Transport

INPUTS = {"encoder": noise(1, 3, 5, 12, 8), "decoder": noise(1, 4, 3, 6, 4)}
Z = INPUTS["decoder"]
BACKENDS = ["torch", "triton"]


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_last_gpu_from_a_thread_that_is_on_the_first(gpu, few_layers, few_layers_bundle, backend):
    last = torch.device("cuda", torch.cuda.device_count() - 1)
    with (
        halovae.load(few_layers_bundle(), backend=backend, device=last, tiles=2) as vae,
        ThreadPoolExecutor(1) as other,
    ):
        whole = other.submit(vae.decode, Z.cuda()).result()
        streamed = other.submit(stream_part, vae, "decoder", Z, 2).result()
    assert whole.device == streamed.device == last and torch.cuda.current_device() == 0
    assert error(whole, few_layers.decode(Z)) < 1e-4 and error(streamed, few_layers.decode(Z)) < 1e-4


@pytest.mark.parametrize("backend", BACKENDS)
def test_work_is_ordered_with_the_callers_stream(gpu, few_layers, few_layers_bundle, backend):
    with halovae.load(few_layers_bundle(), backend=backend) as vae, torch.cuda.stream(torch.cuda.Stream()):
        for run in (vae.decode, lambda z: stream_part(vae, "decoder", z, 1), vae.decode):
            source, late = Z.cuda(), torch.zeros_like(Z, device="cuda")
            torch.cuda._sleep(500_000_000)
            late.copy_(source)
            assert error(run(late), few_layers.decode(Z)) < 1e-4


@pytest.mark.parametrize("backend", BACKENDS)
def test_offload_changes_nothing(gpu, few_layers, few_layers_bundle, backend):
    z, budget, results, arrangements = noise(1, 4, 2, 32, 4), None, [], []
    for _ in range(3):
        with halovae.load(few_layers_bundle(), backend=backend, tiles=4, memory=budget) as vae:
            results.append(vae.decode(z))
            plan, pools = vae._executor.last_plan, vae._executor.pools
            assert pools["host"].peak_bytes == plan.host_bytes
            assert budget is None or (pools["device"].peak_bytes <= budget and pools["host"]._idle.is_pinned())
        arrangements.append((plan.arrangement.caches, plan.arrangement.offload_activations))
        budget = plan.device_bytes - 1
    assert arrangements == [("in-place", False), ("host", False), ("host", True)]
    assert error(results[0], few_layers.decode(z)) < 1e-4
    assert torch.equal(results[0], results[1]) and torch.equal(results[0], results[2])


@pytest.mark.parametrize("lengths", [1, 3])
def test_a_stream_delivers_frames_to_the_host(gpu, few_layers_bundle, lengths):
    with halovae.load(few_layers_bundle("float16"), backend="torch") as vae:
        wanted = torch.cat(list(vae.decode_stream(Z.split(lengths, dim=2), output="uint8")), dim=1)
        pieces = list(vae.decode_stream(Z.split(lengths, dim=2), output="uint8", device="cpu"))
    assert all(piece.is_pinned() for piece in pieces) and torch.equal(torch.cat(pieces, dim=1), wanted.cpu())


def test_frames_of_bytes_from_the_host(gpu, few_layers, few_layers_bundle):
    frames = (255 * noise(1, 5, 12, 8, 3).sigmoid()).byte()
    with halovae.load(few_layers_bundle(), backend="torch") as vae:
        assert error(vae.encode(frames).moments, few_layers.encode(frames.movedim(-1, 1) / 127.5 - 1)) < 1e-4


def test_a_clip_for_the_host_does_not_hold_up_each_chunk(cuda, few_layers, few_layers_bundle):
    waits = []
    with halovae.load(few_layers_bundle(), backend="torch") as vae:
        for frames in (3, 3, 6):
            z, before = noise(1, 4, frames, 2, 2), cuda.stream_waits
            result = vae.decode(z, device="cpu")
            waits.append(cuda.stream_waits - before)
            assert result.is_cpu and error(result, few_layers.decode(z)) < 1e-4
    assert waits[1] == waits[2]


def test_the_next_chunk_runs_while_a_result_is_copied_to_the_host(cuda, few_layers, few_layers_bundle, monkeypatch):
    copies, waits_for_the_copy = [], []
    start_to_host, run = Transport.start_to_host, Executor.run

    def noted_copy(transport, title, tensor):
        copy, queue = start_to_host(transport, title, tensor), torch.cuda.current_stream().queue
        if title == "the result of a chunk":
            copies.append((queue, queue.steps))
        return copy

    def noted_run(executor, *arguments):
        run(executor, *arguments)
        waits_for_the_copy.extend(executor.stream.queue.comes_after(*copy) for copy in copies[-1:])

    monkeypatch.setattr(Transport, "start_to_host", noted_copy)
    monkeypatch.setattr(Executor, "run", noted_run)
    z = noise(1, 4, 4, 2, 2)
    with halovae.load(few_layers_bundle(), backend="torch") as vae:
        assert error(vae.decode(z, device="cpu"), few_layers.decode(z)) < 1e-4
    assert waits_for_the_copy == [False] * 3


@pytest.mark.parametrize("cuda_graphs", [False, True])
@pytest.mark.parametrize("backend", BACKENDS)
def test_release_and_close_give_the_memory_back_at_once(gpu, few_layers_bundle, backend, cuda_graphs):
    with collector_paused():
        with halovae.load(few_layers_bundle(), backend=backend, cuda_graphs=cuda_graphs) as vae:
            vae.decode(Z[:, :, :1], device="cpu")  # cuBLAS takes a workspace for the stream, and keeps it
            vae.release()
            before = torch.cuda.memory_allocated()
            vae.decode(Z[:, :, :2])
            list(vae.decode_stream([Z[:, :, :2]]))
            assert torch.cuda.memory_allocated() > before
        assert torch.cuda.memory_allocated() == before


def test_stages_are_nvtx_ranges(gpu, few_layers_bundle, monkeypatch):
    titles, push = [], torch.cuda.nvtx.range_push
    monkeypatch.setattr(torch.cuda.nvtx, "range_push", lambda title: titles.append(title) or push(title))
    halovae.load(few_layers_bundle(), backend="torch").decode(noise(1, 4, 2, 2))
    assert (titles[0], titles[-1]) == ("decoder.0", "decoder.5")


def test_a_traced_step_is_complete_when_its_hook_sees_it(gpu, few_layers_bundle):
    seen = []
    with halovae.load(few_layers_bundle(), backend="torch") as vae, vae.trace(seen.append):
        vae.decode(Z[:, :, :1])
    assert len(seen) > 3 and all(step.seconds > 0 for step in seen)


def refuse_and_then_run(group, bundle, part, tiles, backend):
    rank, x = dist.get_rank(group), INPUTS[part]
    with halovae.load(bundle, backend=backend, group=group, tiles=tiles, timeout=60) as vae:
        with pytest.raises(halovae.HalovaeError, match=r"rank 1.*NaN") as raised:
            run_part(vae, part, x * torch.nan if rank == 1 else x)
        assert (type(raised.value) is InputError) == (rank == 1)
        return run_part(vae, part, x).cpu(), stream_part(vae, part, x, 2).cpu()


@pytest.mark.parametrize(
    ("backend", "dtype", "part", "tiles"), [("triton", "float32", "decoder", 1), ("torch", "float16", "encoder", 2)]
)
def test_three_ranks(gpu, few_layers, few_layers_bundle, backend, dtype, part, tiles):
    for results in gpu.on_ranks(3, refuse_and_then_run, few_layers_bundle(dtype), part, tiles, backend):
        assert all(error(result, few_layers.run(part, INPUTS[part])) < TOLERANCES[dtype] for result in results)


def test_tiles_that_are_blended(gpu, family_bundle):
    import families

    z = families.sample("h3", "decoder", 7, 17, 2)
    with halovae.load(family_bundle("h3"), backend="torch") as vae:
        assert error(vae.decode(z), families.expected("h3", "decoder", z)) < 1e-4


def test_a_gpu_that_does_not_exist(gpu, few_layers_bundle):
    with pytest.raises(halovae.HalovaeError, match="cuda:99"):
        halovae.load(few_layers_bundle(), device="cuda:99")
