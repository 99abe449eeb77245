"""A request that runs out of memory plans once more with less, on all ranks."""

import pytest
import torch
from gpus import on_its_own_gpu
from support import error, noise, slow, slow_except, stream_part

import halovae
from halovae.errors import MemoryLimitError, RankError

Z = noise(1, 4, 4, 32, 8)
REQUESTS = {
    "clip": lambda vae: vae.decode(Z, device="cpu"),
    "stream": lambda vae: stream_part(vae, "decoder", Z, 1).cpu(),
    "stream of one tensor": lambda vae: stream_part(vae, "decoder", Z, 4).cpu(),
}


def leave_less_than_it_takes(machine, vae, request, share):
    """After this, the GPU reports all its memory as free, and has only a share of what the request would take."""
    allocator = machine.gpu().allocator
    REQUESTS[request](vae)
    vae.release()
    allocator.unreported = allocator.total - int(share * allocator.peak)
    return allocator


@pytest.mark.parametrize("share", [0.97, 0.75], ids=["in a stage", "at the start"])
@pytest.mark.parametrize("request_", slow_except(REQUESTS, "clip", "stream"))
def test_it_tries_again_with_a_smaller_plan(cuda, few_layers, few_layers_bundle, caplog, request_, share):
    with halovae.load(few_layers_bundle(), backend="torch") as vae:
        allocator = leave_less_than_it_takes(cuda, vae, request_, share)
        first_plan = vae.last_plan
        assert error(REQUESTS[request_](vae), few_layers.decode(Z)) < 1e-4
        assert allocator.refusals > 0 and vae.last_plan.device_bytes < first_plan.device_bytes
    assert caplog.text.count("tries again with less") == 1


@pytest.mark.parametrize("request_", slow_except(REQUESTS, "clip"))
def test_it_tries_again_only_once_and_stays_usable(cuda, few_layers, few_layers_bundle, caplog, request_):
    with halovae.load(few_layers_bundle(), backend="torch") as vae:
        allocator = leave_less_than_it_takes(cuda, vae, request_, 0.1)
        with pytest.raises(MemoryLimitError, match="lower `memory`"):
            REQUESTS[request_](vae)
        assert caplog.text.count("tries again with less") == 1
        allocator.unreported = 0
        assert error(REQUESTS[request_](vae), few_layers.decode(Z)) < 1e-4


def run_out_on_rank_1(group, bundle, request, share):
    with on_its_own_gpu(group) as machine, halovae.load(bundle, backend="torch", group=group, timeout=60) as vae:
        allocator = leave_less_than_it_takes(machine, vae, request, share if group.rank() == 1 else 100)
        return REQUESTS[request](vae), allocator.refusals > 0


@pytest.mark.parametrize("request_", ["clip", slow("stream of one tensor")])
def test_all_ranks_try_again(few_layers, few_layers_bundle, ranks, request_):
    results, ran_out = zip(*ranks.run(2, run_out_on_rank_1, few_layers_bundle(), request_, 0.9), strict=True)
    assert ran_out == (False, True) and all(error(result, few_layers.decode(Z)) < 1e-4 for result in results)


def test_all_ranks_give_up(few_layers_bundle, ranks):
    first, second = ranks.run(2, run_out_on_rank_1, few_layers_bundle(), "clip", 0.1)
    assert isinstance(first, RankError) and isinstance(second, MemoryLimitError) and "rank 1" in str(first)


def run_out_on_a_follower(group, bundle, request):
    with on_its_own_gpu(group) as machine:
        allocator, result = machine.gpu().allocator, None
        for _ in range(2):
            with halovae.load(bundle, backend="torch", group=group, timeout=60) as vae:
                result = vae.follow() if vae.rank else REQUESTS[request](vae)
            if vae.rank == 1:
                allocator.unreported = allocator.total - int(0.9 * allocator.peak)
        return result, allocator.refusals > 0


@pytest.mark.parametrize("request_", [slow("clip"), "stream"])
def test_a_rank_that_follows_tries_again_too(few_layers, few_layers_bundle, ranks, request_):
    (result, _), (_, ran_out) = ranks.run(2, run_out_on_a_follower, few_layers_bundle(), request_)
    assert ran_out and error(result, few_layers.decode(Z)) < 1e-4


def test_the_result_gets_the_memory_that_an_earlier_request_has_left(cuda, few_layers, few_layers_bundle):
    long = noise(1, 4, 24, 2, 8)
    with halovae.load(few_layers_bundle(), backend="torch") as vae:
        vae.decode(Z, device="cpu")
        allocator = cuda.gpu().allocator
        allocator.unreported = allocator.total - allocator.allocated
        assert error(vae.decode(long), few_layers.decode(long)) < 1e-4


@pytest.mark.gpu
def test_a_limit_that_the_gpu_does_not_report(few_layers, few_layers_bundle, caplog):
    z, total = noise(1, 4, 4, 256, 32), torch.cuda.mem_get_info()[1]
    with halovae.load(few_layers_bundle(), backend="torch") as vae:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        expected = vae.decode(z, device="cpu")
        peak = torch.cuda.max_memory_reserved()
        vae.release()
        held = torch.cuda.memory_reserved()
        torch.cuda.set_per_process_memory_fraction((held + 0.7 * (peak - held)) / total)
        try:
            assert error(vae.decode(z, device="cpu"), expected) < 1e-4
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
    assert "tries again with less" in caplog.text
