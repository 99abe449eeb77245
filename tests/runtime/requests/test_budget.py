"""`memory` holds for all that a VAE has on the device at once."""

import pytest
import torch
from families import sample
from live_bytes import LiveBytes
from support import error, noise, quick_vae

from halovae.errors import MemoryLimitError

LARGE, SMALL = noise(1, 4, 3, 8, 8), noise(1, 4, 3, 2, 8, seed=1)


@pytest.fixture
def vae(exported):
    return quick_vae(exported(parts=("decoder",)), tiles=1)


def bytes_in_a_chunk(vae, plan):
    """What the pool holds, and what the plan needs besides."""
    executor = vae._executor
    return executor.pools["device"].held_bytes + executor.backend.weight_bytes() + plan.scratch_bytes + plan.chunk_bytes


def test_a_stream_can_go_on_within_the_budget_whatever_has_opened_since(model, vae):
    executor = vae._executor
    budget = executor.budget = int(1.05 * vae.estimate("decoder", (64, 64)))
    large = vae.decode_stream(LARGE.split(1, dim=2))
    frames = [next(large)]
    plan = executor.last_plan

    small = vae.decode_stream(SMALL.split(1, dim=2))
    small_frames = [next(small)]
    assert executor.last_plan.arrangement.caches == "host"
    frames.append(next(large))
    assert bytes_in_a_chunk(vae, plan) <= budget

    vae.decode(SMALL)  # its caches are on the device, and the pool keeps their block for the next request
    assert executor.last_plan.arrangement.caches == "in-place"
    frames.append(next(large))
    assert bytes_in_a_chunk(vae, plan) <= budget
    assert error(torch.cat(frames, dim=2), model.decode(LARGE)) < 1e-4
    assert error(torch.cat([*small_frames, *small], dim=2), model.decode(SMALL)) < 1e-4
    large.close()


def test_a_stream_that_would_leave_an_open_one_no_room_is_refused(model, vae):
    vae._executor.budget = vae.estimate("decoder", (64, 64))
    large = vae.decode_stream(LARGE.split(1, dim=2))
    first = next(large)
    with pytest.raises(MemoryLimitError, match="open streams"):
        next(vae.decode_stream([SMALL]))
    assert error(torch.cat([first, *large], dim=2), model.decode(LARGE)) < 1e-4


@pytest.mark.parametrize(
    ("name", "options", "size"), [("sdxl", {"strategy": "tile"}, (1, 40, 40)), ("h3", {}, (17, 30, 17))]
)
def test_the_plan_of_a_grid_counts_its_whole_frames(family_bundle, name, options, size):
    vae, z = quick_vae(family_bundle(name), **options), sample(name, "decoder", *size)
    with LiveBytes() as live:
        for _ in vae.decode_stream([z]):
            pass
    plan = vae._executor.last_plan
    in_torch = plan.device_bytes - plan.weight_bytes - plan.scratch_bytes  # ONNX Runtime holds those two
    assert 0.4 * in_torch < live.peak <= in_torch
