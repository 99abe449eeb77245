"""Attention to earlier frames: its keys grow with the clip, are planned for, and have a limit."""

import pytest
import torch
from layer_bundles import layer_vae, load
from support import buffers_of_nan, error, noise, run_on_rank, stream_part

from halovae.errors import CheckpointError, InputError
from halovae.exporters.rewrites.table import REWRITES
from halovae.nn import CausalAttention, Chain, Conv, GroupNorm, PixelNorm, ShuffleUp, TimeAttention

LIMIT = 12


def layers():
    return Chain(conv_in=Conv(4, 8), attention=CausalAttention(8, PixelNorm(8)), conv_out=Conv(8, 4))


def layers_along_time():
    return Chain(conv_in=Conv(4, 8), attention=TimeAttention(8, GroupNorm(2, 8), 4, rate=1), conv_out=Conv(8, 4))


DECODERS = {
    "plain": (layers, "planar", ()),
    "rewritten": (layers, "channels-last", REWRITES),
    "along time": (layers_along_time, "channels-last", REWRITES),
}


@pytest.fixture(scope="module", params=DECODERS)
def decoder(request, tmp_path_factory):
    make, layout, rewrites = DECODERS[request.param]
    options = {"time_stride": 1, "rewrites": rewrites, "layout": layout, "max_latent_frames": LIMIT}
    return layer_vae(tmp_path_factory.mktemp("keys"), make, (4, 4), **options)


def clip(latents, batch=1, seed=0):
    return noise(batch, 4, latents, 6, 4, seed=seed).double()


@pytest.mark.parametrize("tiles", [1, 3])
def test_clips_of_every_length(decoder, tiles):
    model, bundle = decoder
    with buffers_of_nan(), load(bundle, tiles=tiles) as vae:
        for latents in range(1, LIMIT + 1):
            x = clip(latents, batch=1 + latents % 2)
            assert error(vae.decode(x), model.decode(x)) < 1e-12


def test_interleaved_streams_keep_their_own_keys(decoder):
    model, bundle = decoder
    clips = [clip(5, seed=seed) for seed in range(2)]
    with load(bundle, tiles=2) as vae:
        streams = [vae.decode_stream(x.split(1, dim=2)) for x in clips]
        results = [torch.cat(chunks, dim=2) for chunks in zip(*zip(*streams, strict=True), strict=True)]
    assert all(error(result, model.decode(x)) < 1e-12 for result, x in zip(results, clips, strict=True))


def test_the_planner_counts_the_keys(decoder):
    _, bundle = decoder
    frame_of_keys = 6 * 4 * 8 * torch.float64.itemsize
    with load(bundle, tiles=1) as vae:
        planned = {}
        for latents in (8, LIMIT):
            vae.decode(clip(latents))
            planned[latents] = vae.last_plan.device_bytes
            assert planned[latents] == vae.estimate("decoder", (6, 4), frames=latents)
        stream_part(vae, "decoder", clip(2), 1)  # which may go on to any length
        assert vae.last_plan.device_bytes == planned[LIMIT] == vae.estimate("decoder", (6, 4))
    assert planned[LIMIT] - planned[8] >= (LIMIT - 8) * frame_of_keys


def test_a_clip_past_the_limit_is_refused_before_any_work(decoder):
    model, bundle = decoder
    x, message = clip(LIMIT + 1), f"may have {LIMIT} frames.*larger max_latent_frames"
    with load(bundle) as vae:
        with pytest.raises(InputError, match=message):
            vae.decode(x)
        with pytest.raises(InputError, match=message):
            vae.estimate("decoder", (6, 4), frames=LIMIT + 1)
        assert vae.last_plan is None

        received = []
        with pytest.raises(InputError, match=message):
            received.extend(vae.decode_stream(x.split(1, dim=2)))
        assert error(torch.cat(received, dim=2), model.decode(x[:, :, :LIMIT])) < 1e-12


@pytest.mark.parametrize("layout", ["planar", "channels-last"])
@pytest.mark.parametrize("make", [layers, layers_along_time])
def test_a_model_must_state_its_limit(tmp_path, make, layout):
    with pytest.raises(CheckpointError, match="must state `max_latent_frames`"):
        layer_vae(tmp_path, make, (4, 4), time_stride=1, layout=layout)


def faster_decoder(folder, rate=3, axis="height"):
    """Its attention gets three frames for each latent frame, and its norm needs no exchange."""

    def make():
        return Chain(ShuffleUp(4, rate=3), TimeAttention(4, PixelNorm(4), head_width=2, rate=rate))

    options = {"rewrites": REWRITES, "layout": "channels-last", "axis": axis, "max_latent_frames": LIMIT}
    return layer_vae(folder, make, (4, 4), stride=2, time_stride=3, **options)


@pytest.fixture(scope="module", params=["height", "width"])
def faster(request, tmp_path_factory):
    return faster_decoder(tmp_path_factory.mktemp("keys"), axis=request.param)


def test_a_bands_own_keys_in_unequal_bands_long_chunks_and_forks(faster):
    model, bundle = faster
    x, other = noise(1, 4, 8, 5, 4).double(), noise(1, 4, 2, 5, 4, seed=1).double()
    with buffers_of_nan(), load(bundle, tiles=3) as vae:
        assert error(vae.decode(x), model.decode(x)) < 1e-12
        with vae.open_stream("decoder") as stream:
            stream.push(x[:, :, :3])
            with stream.fork() as fork:
                forked = fork.push(other)
            assert error(stream.push(x[:, :, 3:]), model.decode(x)[:, :, 7:]) < 1e-12
    assert error(forked, model.decode(torch.cat([x[:, :, :3], other], dim=2))[:, :, 7:]) < 1e-12


def test_a_rank_with_no_lines_has_no_keys(faster, ranks):
    model, bundle = faster
    x = noise(1, 4, 3, 1, 1).double()
    for result in ranks.run(2, run_on_rank, bundle, "decoder", x, backend="torch"):
        assert error(result, model.decode(x)) < 1e-12


def test_a_wrong_rate_is_refused(tmp_path):
    with pytest.raises(CheckpointError, match="`rate`, it must get 2 frames in this chunk, found 3"):
        faster_decoder(tmp_path, rate=2)
