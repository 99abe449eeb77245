"""Chunks of several latent frames: the same result in fewer calls, and no frame of a live stream held back."""

import pytest
import torch
from layer_bundles import layer_vae, load
from support import buffers_of_nan, error, noise, stream_part

from halovae.bundle.folder import Bundle
from halovae.exporters.rewrites.table import REWRITES
from halovae.models.nn.layers import Chain, Conv, GroupNorm, PixelNorm, ShuffleUp


def decoder_layers():
    return Chain(Conv(4, 8), GroupNorm(2, 8), Conv(8, 8), ShuffleUp(8, 2), PixelNorm(8), Conv(8, 8), Conv(8, 3))


def encoder_layers():
    return Chain(Conv(3, 8), GroupNorm(2, 8), Conv(8, 8), Conv(8, 8, stride=(2, 2)), PixelNorm(8), Conv(8, 8))


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    """A model and its bundle for each part, in float64, with a GPU's layout."""
    options = {"stride": 2, "time_stride": 2, "rewrites": REWRITES, "layout": "channels-last"}
    return {
        "decoder": layer_vae(tmp_path_factory.mktemp("long"), decoder_layers, (4, 3), "decoder", **options),
        "encoder": layer_vae(tmp_path_factory.mktemp("long"), encoder_layers, (3, 8), "encoder", **options),
    }


def clip(part, latents):
    return (noise(1, 4, latents, 6, 4) if part == "decoder" else noise(1, 3, 2 * latents - 1, 12, 8)).double()


def chunk_lengths(vae, request):
    """Makes the request, and returns its result and the latent frames of each chunk."""
    lengths = {}
    with vae.trace(lambda step: lengths.update({step.chunk: len(step.latents)})):
        return request(), list(lengths.values())


@pytest.mark.parametrize("part", ["decoder", "encoder"])
@pytest.mark.parametrize("tiles", [1, 3])
def test_clips_of_every_length(parts, part, tiles):
    model, bundle = parts[part]
    with buffers_of_nan(), load(bundle, tiles=tiles) as vae:
        for latents in range(1, 12):
            x = clip(part, latents)
            assert error(stream_part(vae, part, x, x.shape[2]), model.run(part, x)) < 1e-12


def test_a_clip_takes_the_longest_chunks_that_it_can_fill(parts):
    model, bundle = parts["decoder"]
    x = clip("decoder", 13)
    with load(bundle) as vae:
        result, lengths = chunk_lengths(vae, lambda: vae.decode(x))
        assert "4 latent frames at a time" in vae.last_plan.arrangement
    assert lengths == [1, 1, 4, 4, 2, 1] and error(result, model.decode(x)) < 1e-12


def test_the_planner_shortens_chunks_before_it_adds_tiles(parts):
    model, bundle = parts["decoder"]
    x, memory, plans = clip("decoder", 9), None, []
    for _ in range(4):
        with load(bundle, memory=memory) as vae:
            assert error(vae.decode(x), model.decode(x)) < 1e-12
            plan = vae._executor.last_plan
        plans.append((plan.request.chunk_length, plan.arrangement.bands_per_rank))
        memory = plan.device_bytes - 1
    assert plans == [(4, 1), (2, 1), (1, 1), (1, 2)]


@pytest.mark.parametrize("arrivals", [[1] * 7, [1, 3, 1, 6, 2], [9, 1]])
def test_a_live_stream_gets_every_frame_before_it_is_asked_for_more(parts, arrivals):
    model, bundle = parts["decoder"]
    x, received = clip("decoder", sum(arrivals)), []

    def source():
        given = 0
        for latents in x.split(arrivals, dim=2):
            assert sum(frames.shape[2] for frames in received) == max(2 * given - 1, 0)
            given += latents.shape[2]
            yield latents

    with load(bundle) as vae:
        for frames in vae.decode_stream(source()):
            received.append(frames)
    assert [frames.shape[2] for frames in received] == [1] + [2] * (sum(arrivals) - 1)
    assert error(torch.cat(received, dim=2), model.decode(x)) < 1e-12


def decode_with_budgets(group, bundle, x, budgets, as_stream):
    with load(bundle, group=group, tiles=1, memory=budgets[group.rank()]) as vae:
        request = (lambda: stream_part(vae, "decoder", x, x.shape[2])) if as_stream else (lambda: vae.decode(x))
        return *chunk_lengths(vae, request), vae.last_plan.device_bytes


@pytest.mark.parametrize("as_stream", [False, True])
def test_all_ranks_take_the_length_that_the_poorest_has_room_for(parts, ranks, as_stream):
    model, bundle = parts["decoder"]
    x = clip("decoder", 9)
    _, (_, lengths, needed) = ranks.run(2, decode_with_budgets, bundle, x, (None, None), as_stream)
    assert max(lengths) == 4
    for result, lengths, _ in ranks.run(2, decode_with_budgets, bundle, x, (None, needed - 1), as_stream):
        assert max(lengths) == 2 and error(result, model.decode(x)) < 1e-12


def test_only_a_gpus_layout_has_long_programs(exported):
    def lengths(dtype):
        part = Bundle(exported(dtype)).part("decoder")
        return [part.length(program) for program in part.long_programs]

    assert (lengths("float16"), lengths("float32")) == ([2, 4], [])
