"""What a VAE tells its host: its model, its memory, its progress and its steps."""

import einops
import pytest
import torch
from families import sample
from support import TINY, error, noise, quick_vae

import halovae
from halovae.bundle.folder import Bundle
from halovae.bundle.traits import LatentSpace, Traits
from halovae.errors import BundleError, InputError, MemoryLimitError
from halovae.runtime.tensors import from_diffusion, to_diffusion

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


@pytest.mark.parametrize("side", [1, 2])
@pytest.mark.parametrize("order", [(0, 1, 3, 4, 2), (0, 2, 3, 4, 1), (4, 3, 2, 1, 0)])
@pytest.mark.parametrize("shape", [(2, 4, 3, 4, 6), (1, 4, 3, 1, 1), (1, 4, 1, 1, 1)])
def test_latents_change_their_space_in_any_order_in_memory(side, order, shape):
    traits = Traits("packed", 4, 8, 4, "float16", LatentSpace(scale=0.5, pack=side))
    z = noise(*shape[:3], side * shape[3], side * shape[4])
    wanted = 0.5 * einops.rearrange(z, "b c t (h y) (w x) -> b (c y x) t h w", y=side, x=side)

    def in_that_order(x):
        return x.permute(order).contiguous().movedim(tuple(range(5)), order)

    assert torch.equal(to_diffusion(traits, in_that_order(z)), wanted)
    assert torch.equal(from_diffusion(traits, in_that_order(wanted)), z)


HUGE = 2**42  # frames, which no address space holds


@pytest.mark.parametrize(
    "call",
    [
        pytest.param(lambda vae: vae.warmup((64, 64), frames=HUGE), id="warmup"),
        pytest.param(lambda vae: vae.to_diffusion(noise(1, 4, 1, 8, 8).expand(1, 4, HUGE, 8, 8)), id="to_diffusion"),
        pytest.param(lambda vae: list(vae.decode_stream(torch.empty(HUGE, HUGE // 2**30) for _ in "a")), id="a stream"),
    ],
)
def test_running_out_of_memory_is_always_our_error(bundle, call):
    with halovae.load(bundle, backend="torch", device="cpu") as vae, pytest.raises(MemoryLimitError):
        call(vae)


def test_an_export_that_runs_out_of_memory_raises_our_error(tmp_path, monkeypatch):
    monkeypatch.setattr("halovae.exporters.bundles.export_part", lambda *arguments: torch.empty(2**55))
    with pytest.raises(MemoryLimitError):
        halovae.export(TINY, tmp_path / "out", dtype="float32")
