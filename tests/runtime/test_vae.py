"""What a VAE tells its host: its model, its memory, its progress and its steps."""

import pytest
import torch
from families import sample
from support import error, noise, quick_vae

import halovae
from halovae.bundle.folder import Bundle
from halovae.errors import BundleError, InputError, MemoryLimitError

Z = noise(1, 4, 3, 4, 2)


def test_info(bundle, family_bundle):
    info = quick_vae(bundle).info
    assert (info.family, info.parts) == ("seedvr2", ("encoder", "decoder"))
    assert (info.latent_channels, info.stride, info.time_stride, info.min_side) == (4, 8, 4, 8)
    image = quick_vae(family_bundle("sdxl")).info
    assert (image.stride, image.time_stride, image.config["scaling_factor"]) == (4, None, 0.13025)
    assert quick_vae(family_bundle("h3")).info.min_side == 32  # it reflects at the edge, which takes two lines


@pytest.mark.parametrize("frames", [1, 9])
def test_an_estimate_is_what_the_request_then_plans(bundle, frames):
    vae = quick_vae(bundle, tiles=2)
    estimate = vae.estimate("decoder", (30, 16), frames=frames)
    vae.decode(Z[:, :, : 1 + frames // 4])
    assert (vae.last_plan.tiles, vae.last_plan.device_bytes) == (2, estimate)
    assert (estimate < vae.estimate("decoder", (32, 16))) == (frames == 1)


def test_an_estimate_counts_a_batch_of_the_models_tiles(family_bundle):
    vae = quick_vae(family_bundle("h3"))
    estimate = vae.estimate("decoder", (17 * 16, 32))
    vae.decode(sample("h3", "decoder", 2, 17, 2))
    assert vae.last_plan.device_bytes == estimate > vae.estimate("decoder", (16 * 16, 32))


def test_an_estimate_keeps_to_the_budget_and_takes_no_memory(exported):
    path, size = exported(parts=("decoder",)), (256, 256)
    unbounded = quick_vae(path).estimate("decoder", size)
    with halovae.load(path, device="cpu", memory=unbounded - 1) as vae:
        assert vae.estimate("decoder", size) < unbounded
        assert vae.last_plan is None and vae._executor.pools["device"].peak_bytes == 0
        for arguments, kind in (
            (("decoder", (8, 16384)), MemoryLimitError),
            (("decoder", (0, 8)), InputError),
            (("decode", size), InputError),
            (("encoder", size), BundleError),
        ):
            with pytest.raises(kind):
                vae.estimate(*arguments)


def estimate_on_rank_0_then_decode(group, bundle):
    vae = quick_vae(bundle, group)
    estimate = vae.estimate("decoder", (40, 16)) if vae.rank == 0 else None
    vae.decode(noise(1, 4, 3, 5, 2))
    return estimate, vae.last_plan.device_bytes


def test_an_estimate_is_for_the_busiest_rank_and_needs_no_other(bundle, ranks):
    (estimate, two_rows), (_, three_rows) = ranks.run(2, estimate_on_rank_0_then_decode, bundle)
    assert estimate == three_rows > two_rows


def test_progress_counts_the_chunks_of_all_items(bundle):
    vae, calls = quick_vae(bundle), []
    vae.decode(torch.cat([Z, Z]), progress=lambda *call: calls.append(call))
    assert calls == [(done, 6) for done in range(7)]
    calls.clear()
    vae.encode(noise(1, 3, 7, 16, 16), progress=lambda *call: calls.append(call))  # the last chunk is padded
    assert calls == [(done, 3) for done in range(4)]


def test_progress_cancels_by_raising(model, bundle):
    vae, chunks = quick_vae(bundle), set()

    def cancel(done, total):
        if done == 2:
            raise InterruptedError

    with vae.trace(lambda step: chunks.add(step.chunk)), pytest.raises(InterruptedError):
        vae.decode(Z, progress=cancel)
    assert chunks == {0, 1} and vae._executor.open_bank_bytes("device") == 0
    assert error(vae.decode(Z), model.decode(Z)) < 1e-4


def test_a_trace_sees_every_stage_on_every_band_with_its_tensors(model, bundle):
    vae, part = quick_vae(bundle, tiles=2), Bundle(bundle).part("decoder")
    calls, results = [], []

    def hook(step):
        if step.kind == "stage":
            calls.append((step.part, step.chunk, step.call.stage, step.call.lines))
            if part.program(step.chunk).output in step.call.outputs:
                results.append(step.call.outputs[part.program(step.chunk).output].clone())

    with vae.trace(hook):
        vae.decode(Z)
    vae.decode(Z)  # no longer traced
    bands = (range(2), range(2, 4))
    assert calls == [
        ("decoder", i, run.stage, band) for i in range(3) for run in part.program(i).runs for band in bands
    ]
    frames = torch.cat([torch.cat(results[first : first + 2], dim=2) for first in (0, 2, 4)])
    assert error(frames.transpose(0, 1), model.decode(Z)[0]) < 1e-4


def traced_exchanges(group, bundle):
    vae, steps = quick_vae(bundle, group), []
    with vae.trace(steps.append):
        vae.decode(Z[:, :, :1])
    return [step.title for step in steps if step.kind == "exchange"]


def test_a_trace_sees_each_exchange_start_and_end(bundle, ranks):
    program = Bundle(bundle).part("decoder").programs[0]
    for titles in ranks.run(2, traced_exchanges, bundle):
        assert len(titles) == 2 * (len(program.steps) - len(program.runs))
        assert titles[:2] == ["exchange before decoder.conv_in"] * 2


def test_release_can_keep_the_weights(bundle):
    vae = quick_vae(bundle)
    vae.decode(Z)
    vae.release(keep_weights=True)
    assert vae._executor.pools["device"].held_bytes == 0 < vae._executor.backend.weight_bytes()
