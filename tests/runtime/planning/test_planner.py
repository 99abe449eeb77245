"""The planner tells the truth, and every arrangement gives the same result."""

import pytest
import torch
from support import error, noise, run_part, shared_vae

from halovae._util.units import parse_bytes
from halovae.bundle.folder import Bundle
from halovae.bundle.sizes import evaluate
from halovae.errors import InputError, MemoryLimitError
from halovae.runtime.planning.division import plan_for
from halovae.runtime.planning.instructions import Call, Transfer, Wait

INPUTS = {"encoder": noise(1, 3, 13, 192, 96), "decoder": noise(1, 4, 4, 24, 12)}


def run_within(vae, part, x, budget):
    """The result, the plan, and the peaks of the device's pool and the host's."""
    executor = vae._executor
    executor.trim()
    for pool in executor.pools.values():
        pool.peak = 0
    executor.memory = budget
    try:
        result = run_part(vae, part, x)
    finally:
        executor.memory = None
    return result, executor.last_plan, *(pool.peak for pool in executor.pools.values())


@pytest.mark.parametrize("part", INPUTS)
def test_offload_changes_nothing_and_keeps_the_budget(model, exported, part):
    vae = shared_vae(exported(parts=(part,)), tiles=6)
    resident, plan, device, host = run_within(vae, part, INPUTS[part], None)
    assert error(resident, model.run(part, INPUTS[part])) < 1e-4 and (device, host) == (plan.pooled, 0)
    for park in (False, True):
        budget = plan.device - 1
        result, plan, device, host = run_within(vae, part, INPUTS[part], budget)
        assert (plan.arrangement.caches, plan.arrangement.park) == ("host", park)
        assert torch.equal(result, resident)
        assert device == plan.pooled <= budget - plan.weights - plan.scratch and host == plan.host > 0
    with pytest.raises(MemoryLimitError, match=r"needs at least .* more GPUs.* tiles"):
        run_within(vae, part, INPUTS[part], plan.at_least - 1)


def run_parked(group, bundle, x):
    vae = shared_vae(bundle, group, tiles=4)
    _, plan, *_ = run_within(vae, "decoder", x, None)
    for _ in range(2):
        result, plan, *_ = run_within(vae, "decoder", x, plan.device - 1)
    assert plan.arrangement.park
    return result


def test_offload_over_ranks(model, exported, ranks):
    for result in ranks.run(2, run_parked, exported(parts=("decoder",)), INPUTS["decoder"]):
        assert error(result, model.decode(INPUTS["decoder"])) < 1e-4


def test_a_falling_budget_takes_tiles_then_caches_then_activations(bundle):
    manifest, steps, budget = Bundle(bundle).manifest, [], None
    with pytest.raises(MemoryLimitError):
        while True:
            plan = plan_for(manifest, "decoder", (96, 512), budget=budget)
            steps.append((plan.arrangement.park, plan.arrangement.caches == "host", plan.arrangement.tiles))
            budget = plan.device - 1
    assert steps == sorted(steps) and steps[:2] == [(False, False, 1), (False, False, 2)]
    assert {step[:2] for step in steps} == {(False, False), (False, True), (True, True)}


def test_transfers_start_a_stage_before_they_are_needed(bundle):
    manifest = Bundle(bundle).manifest
    budget = plan_for(manifest, "decoder", (96, 96), tiles=4).device - 1
    schedule = plan_for(manifest, "decoder", (96, 96), tiles=4, budget=budget).schedules[-1]
    waits = [i for i, step in enumerate(schedule) if isinstance(step, Wait) and isinstance(step.started, Transfer)]
    exposed = [
        i for i in waits if not any(isinstance(s, Call) for s in schedule[schedule.index(schedule[i].started) : i])
    ]
    assert len(waits) > 200 and len(exposed) == 2  # the chunk's first fetch, and its last store


@pytest.mark.parametrize("name", ["wan2.1", "wan2.2", "sdxl"])
@pytest.mark.parametrize("tiles", [1, 3])
def test_the_pool_is_as_predicted_from_the_manifest(family_bundle, name, tiles):
    vae = shared_vae(family_bundle(name), tiles=tiles)
    traits = vae._manifest.traits
    *_, device, _ = run_within(vae, "decoder", noise(1, traits.latent_channels, 4, 5, 3), None)
    assert device == plan_for(vae._manifest, "decoder", (5 * traits.stride, 3 * traits.stride), tiles=tiles).pooled


def test_one_bank_and_no_growth_over_a_long_stream(model, bundle):
    vae, z = shared_vae(bundle, tiles=3), noise(1, 4, 40, 3, 1)
    pool = vae._executor.pools["device"]
    chunks, used = zip(*((chunk, pool.held) for chunk in vae.decode_stream(z.split(1, dim=2))), strict=True)
    assert error(torch.cat(chunks, dim=2), model.decode(z)) < 1e-4 and len(set(used)) == 1
    plan = vae._executor.last_plan
    assert plan.bank < 1.15 * sum(plan.slots.values())


def test_a_still_keeps_no_caches(bundle):
    _, plan, device, _ = run_within(shared_vae(bundle), "decoder", noise(1, 4, 4, 4), None)
    assert plan.bank == 0 and device == plan.activations


def test_full_size_seedvr2_fits_24_gib(hollow):
    manifest = hollow("seedvr2").manifest
    for size, offloads in (((1080, 1920), False), ((2160, 3840), True)):
        plan = plan_for(manifest, "decoder", size, budget=24 * 2**30)
        assert plan.device <= 24 * 2**30 and bool(plan.host) == offloads
        for call in (step for step in plan.schedules[-1] if isinstance(step, Call)):
            sizes = manifest.sizes(len(call.lines), size[1] // 8, size[0] // 8)
            assert max(evaluate(count, sizes) for count in plan.stages[call.step.stage].largest) < 2**31


def test_amounts_of_memory():
    assert [parse_bytes(text) for text in ("20GiB", "1.5 gb", "512M", 4096)] == [20 * 2**30, 15 * 10**8, 2**29, 4096]
    for text in ("", "-1GiB", "0", "20 apples"):
        with pytest.raises(InputError):
            parse_bytes(text)
