"""The executor takes what the planner lays out, and every arrangement gives the same result."""

import itertools
from unittest import mock

import pytest
import torch
from support import error, noise, plan_for, quick_vae, run_part, slow_except

from halovae.bundle.folder import Bundle
from halovae.bundle.manifest import evaluate
from halovae.errors import MemoryLimitError
from halovae.runtime.planning.division import Arrangement, Division
from halovae.runtime.planning.instructions import AsyncCopy, RunStage, Wait
from halovae.runtime.planning.plan import PlanRequest, RankPlan
from halovae.runtime.planning.schedule import unroll

INPUTS = {"encoder": noise(1, 3, 13, 192, 96), "decoder": noise(1, 4, 4, 24, 12)}


def run_within(vae, part, x, budget):
    """The result, the plan, and the peaks of the device's pool and the host's."""
    executor = vae._executor
    executor.release(keep_weights=True)
    for pool in executor.pools.values():
        pool.peak_bytes = 0
    executor.budget = budget
    result = run_part(vae, part, x)
    return result, executor.last_plan, *(pool.peak_bytes for pool in executor.pools.values())


@pytest.mark.parametrize("part", slow_except(INPUTS, "decoder"))
def test_offload_changes_nothing_and_keeps_the_budget(model, exported, part):
    vae = quick_vae(exported(parts=(part,)), tiles=6)
    resident, plan, device, host = run_within(vae, part, INPUTS[part], None)
    assert error(resident, model.run(part, INPUTS[part])) < 1e-4 and (device, host) == (plan.pooled_bytes, 0)
    for offload in (False, True):
        budget = plan.device_bytes - 1
        result, plan, device, host = run_within(vae, part, INPUTS[part], budget)
        assert (plan.arrangement.caches, plan.arrangement.offload_activations) == ("host", offload)
        assert torch.equal(result, resident)
        assert (
            device == plan.pooled_bytes <= budget - plan.weight_bytes - plan.scratch_bytes
            and host == plan.host_bytes > 0
        )
    with pytest.raises(MemoryLimitError, match=r"needs at least .* more GPUs.* tiles"):
        run_within(vae, part, INPUTS[part], plan.min_device_bytes - 1)


def run_offloaded(group, bundle, x):
    vae = quick_vae(bundle, group, tiles=4)
    _, plan, *_ = run_within(vae, "decoder", x, None)
    for _ in range(2):
        result, plan, *_ = run_within(vae, "decoder", x, plan.device_bytes - 1)
    assert plan.arrangement.offload_activations
    return result


@pytest.mark.exhaustive
def test_offload_over_ranks(model, exported, ranks):
    for result in ranks.run(2, run_offloaded, exported(parts=("decoder",)), INPUTS["decoder"]):
        assert error(result, model.decode(INPUTS["decoder"])) < 1e-4


@pytest.mark.exhaustive
def test_a_falling_budget_takes_tiles_then_caches_then_activations(bundle):
    manifest, steps, budget = Bundle(bundle).manifest, [], None
    with pytest.raises(MemoryLimitError):
        while True:
            plan = plan_for(manifest, "decoder", (96, 512), budget=budget)
            steps.append(
                (
                    plan.arrangement.offload_activations,
                    plan.arrangement.caches == "host",
                    plan.arrangement.bands_per_rank,
                )
            )
            budget = plan.device_bytes - 1
    assert steps == sorted(steps) and steps[:2] == [(False, False, 1), (False, False, 2)]
    assert {step[:2] for step in steps} == {(False, False), (False, True), (True, True)}


def test_transfers_start_a_stage_before_they_are_needed(bundle):
    manifest = Bundle(bundle).manifest
    budget = plan_for(manifest, "decoder", (96, 96), tiles=4).device_bytes - 1
    schedule = plan_for(manifest, "decoder", (96, 96), tiles=4, budget=budget).schedules[-1]
    waits = [i for i, step in enumerate(schedule) if isinstance(step, Wait) and isinstance(step.started, AsyncCopy)]
    exposed = [
        i for i in waits if not any(isinstance(s, RunStage) for s in schedule[schedule.index(schedule[i].started) : i])
    ]
    assert len(waits) > 200 and len(exposed) == 2  # the chunk's first fetch, and its last store


@pytest.mark.parametrize("name", ["wan2.1", "wan2.2", "sdxl"])
@pytest.mark.parametrize("tiles", [1, 3])
def test_a_request_takes_the_pool_that_is_planned_offline(family_bundle, name, tiles):
    vae = quick_vae(family_bundle(name), tiles=tiles)
    traits = vae.info.traits
    *_, device, _ = run_within(vae, "decoder", noise(1, traits.latent_channels, 4, 5, 3), None)
    assert (
        device
        == plan_for(
            Bundle(family_bundle(name)).manifest, "decoder", (5 * traits.stride, 3 * traits.stride), tiles=tiles
        ).pooled_bytes
    )


def test_one_bank_and_no_growth_over_a_long_stream(model, bundle):
    vae, z = quick_vae(bundle, tiles=3), noise(1, 4, 40, 3, 1)
    pool = vae._executor.pools["device"]
    chunks, used = zip(*((chunk, pool.held_bytes) for chunk in vae.decode_stream(z.split(1, dim=2))), strict=True)
    assert error(torch.cat(chunks, dim=2), model.decode(z)) < 1e-4 and len(set(used)) == 1
    plan = vae._executor.last_plan
    assert plan.bank_bytes < 1.15 * sum(plan.cache_sizes.values())


def test_a_still_keeps_no_caches(bundle):
    _, plan, device, _ = run_within(quick_vae(bundle), "decoder", noise(1, 4, 4, 4), None)
    assert plan.bank_bytes == 0 and device == plan.activation_bytes


@pytest.mark.parametrize("part", INPUTS)
@pytest.mark.parametrize("ranks", [1, 3])
def test_the_bounds_that_rule_arrangements_out_are_never_too_high(bundle, part, ranks):
    manifest = Bundle(bundle).manifest
    request = PlanRequest(part, Division(manifest, ranks=ranks).frame_geometry((22, 5), rank=ranks // 2))
    places = [("in-place", False), ("copied", False), ("host", False), ("host", True)]
    for bands, (caches, offload) in itertools.product((2, 3, 7), places):
        plan = RankPlan(manifest, request, Arrangement(bands, 2, caches, offload))
        assert 0.7 * plan.device_bytes < plan.rough_device_bytes <= plan.min_device_bytes <= plan.device_bytes


def test_alternating_sizes_are_planned_once(bundle, monkeypatch):
    """Without a stated budget, each request is planned for the memory that happens to be free."""
    vae, schedules = quick_vae(bundle), mock.Mock(side_effect=unroll)
    monkeypatch.setattr("halovae.runtime.planning.plan.unroll", schedules)
    written = []
    for free in (2**33, 2**33 - 4096):
        monkeypatch.setattr("halovae.runtime.execution.executor.available_bytes", lambda *_, free=free: free)
        for size in ((2, 11), (11, 2)):
            vae.decode(noise(1, 4, 3, *size))
        written.append(schedules.call_count)
    assert written[0] == written[1] > 0


def test_a_new_4k_plan_writes_few_schedules(hollow, monkeypatch):
    schedules = mock.Mock(side_effect=unroll)
    monkeypatch.setattr("halovae.runtime.planning.plan.unroll", schedules)
    plan = plan_for(hollow("seedvr2").manifest, "decoder", (2160, 3840), budget=24 * 2**30)
    assert len(plan.programs) <= schedules.call_count <= 2 * len(plan.programs)


def test_full_size_seedvr2_fits_24_gib(hollow):
    manifest = hollow("seedvr2").manifest
    for size, offloads in (((1080, 1920), False), ((2160, 3840), True)):
        plan = plan_for(manifest, "decoder", size, budget=24 * 2**30)
        assert plan.device_bytes <= 24 * 2**30 and bool(plan.host_bytes) == offloads
        for call in (step for step in plan.schedules[-1] if isinstance(step, RunStage)):
            sizes = manifest.sizes(len(call.lines), size[1] // 8, size[0] // 8)
            assert max(evaluate(count, sizes) for count in plan.stages[call.run.stage].largest) < 2**31
