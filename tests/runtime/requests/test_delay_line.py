"""A decoder that looks ahead in time runs in chunks, and gives what it gives on the whole clip."""

import pytest
import torch
from layer_bundles import layer_vae, load
from support import buffers_of_nan, error, noise, stream_part
from torch import nn

from halovae.bundle.folder import Bundle
from halovae.errors import CheckpointError
from halovae.exporters.rewrites.table import REWRITES
from halovae.nn import (
    Causal,
    CausalAttention,
    Chain,
    Conv,
    GroupNorm,
    PixelNorm,
    Resnet,
    Style,
    drop_frames,
    rearrange,
)

CENTRED = Style(
    conv=lambda inputs, outputs: Conv(inputs, outputs, causal=False), norm=lambda width: GroupNorm(2, width)
)
# Three filters lag by a latent frame each, which is two frames. One frame is dropped, and two more filters follow.
LAG = 3 * 2 + 1 + 2


class DoubleTime(Causal):
    def forward(self, x, past=None):
        y = rearrange(x, "b (c dt) t h w -> b c (t dt) h w", dt=2)
        return drop_frames(y, 1) if past is None else y, None


def layers():
    head = (CENTRED.conv(4, 4), nn.SiLU(), Conv(4, 4), CENTRED.conv(4, 3))  # one of them is causal
    return Chain(CENTRED.conv(4, 4), Resnet(CENTRED, 4, 8), DoubleTime(), *head)


@pytest.fixture(scope="module", params=["planar", "channels-last"])
def decoder(request, tmp_path_factory):
    return layer_vae(
        tmp_path_factory.mktemp("delay"), layers, (4, 3), time_stride=2, rewrites=REWRITES, layout=request.param
    )


def clip(latents, batch=1, seed=0):
    return noise(batch, 4, latents, 6, 4, seed=seed).double()


@pytest.mark.parametrize("tiles", [1, 3])
def test_clips_of_every_length(decoder, tiles):
    model, bundle = decoder
    assert Bundle(bundle).part("decoder").delay == LAG
    with buffers_of_nan(), load(bundle, tiles=tiles) as vae:
        for latents in range(1, LAG):
            x = clip(latents, batch=1 + latents % 2)
            assert error(vae.decode(x), model.decode(x)) < 1e-12


def test_a_stream_gives_each_frame_as_soon_as_it_can_and_flushes_in_chunks(decoder):
    model, bundle = decoder
    x, received = clip(9), []

    def source():
        for given, latents in enumerate(x.split(1, dim=2)):
            assert sum(frames.shape[2] for frames in received) == max(2 * given - LAG, 0)
            yield latents

    with load(bundle) as vae:
        for frames in vae.decode_stream(source()):
            received.append(frames)
    assert [frames.shape[2] for frames in received] == [1] + [2] * 8
    assert error(torch.cat(received, dim=2), model.decode(x)) < 1e-12


def test_a_stage_runs_only_while_it_has_frames_of_the_clip(decoder):
    _, bundle = decoder
    chunks, calls = set(), []

    def note(step):
        chunks.add(step.chunk)
        calls.append(step.call is not None)

    with load(bundle, tiles=1) as vae, vae.trace(note):
        vae.decode(clip(2))
    (program,) = Bundle(bundle).part("decoder").programs
    runs = sum(hasattr(step, "stage") for step in program.steps)
    assert len(chunks) == 2 + LAG // 2 and sum(calls) < 0.6 * len(chunks) * runs


@pytest.mark.parametrize("backend", ["torch", "onnxruntime"])
def test_stills_take_one_chunk_of_one_frame(tmp_path, backend):
    model, bundle = layer_vae(tmp_path, layers, (4, 3), time_stride=2, rewrites=REWRITES, dtype="float32")
    x, outputs = clip(1, batch=3), []
    with buffers_of_nan(), load(bundle, backend=backend, tiles=2) as vae:
        with vae.trace(lambda step: step.call and outputs.extend(step.call.outputs.values())):
            assert error(vae.decode(x), model.decode(x)) < 1e-5
        assert vae.estimate("decoder", (6, 4), frames=1) < vae.estimate("decoder", (6, 4), frames=3)
        assert error(stream_part(vae, "decoder", x, [1]), model.decode(x)) < 1e-5  # which cannot know that it is one
    assert {len(output) for output in outputs if output.ndim == 4} <= {3, 2 * 3}  # the three items, as one batch


@pytest.fixture(scope="module")
def with_long_chunks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    return layer_vae(folder, layers, (4, 3), time_stride=2, rewrites=REWRITES, layout="channels-last")


@pytest.mark.parametrize("tiles", [1, 3])
def test_long_chunks_at_every_distance_from_the_clips_end(with_long_chunks, tiles):
    model, bundle = with_long_chunks
    with buffers_of_nan(), load(bundle, tiles=tiles) as vae:
        for latents, length in [(3, 1), (4, 2), (7, 2), (8, 4), (9, 4), (10, 4), (11, 4), (35, 4)]:
            x = clip(latents)
            assert error(vae.decode(x), model.decode(x)) < 1e-12
            assert vae.last_plan.chunk_length == length


@pytest.mark.parametrize("lengths", [[35], [1, 34], [18, 3, 13, 1]])
def test_long_chunks_do_not_show_in_a_streams_outputs(with_long_chunks, lengths):
    model, bundle = with_long_chunks
    x, steps = clip(35), set()
    with buffers_of_nan(), load(bundle) as vae, vae.trace(lambda step: steps.add(len(step.latents))):
        received = list(vae.decode_stream(x.split(lengths, dim=2)))
    assert 4 in steps and [frames.shape[2] for frames in received] == [1] + [2] * 34
    assert error(torch.cat(received, dim=2), model.decode(x)) < 1e-12


def test_long_chunks_on_the_kernels(tmp_path, triton_device):
    options = {"time_stride": 2, "rewrites": REWRITES, "dtype": "float32", "layout": "channels-last"}
    model, bundle = layer_vae(tmp_path, layers, (4, 3), **options)
    x = clip(33)[..., :2, :2]
    with buffers_of_nan(), load(bundle, backend="triton", device=triton_device) as vae:
        assert error(vae.decode(x), model.decode(x)) < 1e-5 and vae.last_plan.chunk_length == 4


def test_memory_does_not_grow_with_the_clip(decoder):
    _, bundle = decoder
    with load(bundle) as vae:
        assert vae.estimate("decoder", (6, 4), frames=201) == vae.estimate("decoder", (6, 4), frames=2001)


def test_interleaved_streams_and_one_that_is_closed_early(decoder):
    model, bundle = decoder
    clips = [clip(7, seed=seed) for seed in range(2)]
    with load(bundle) as vae:
        abandoned = vae.decode_stream([clips[0]])
        next(abandoned)
        abandoned.close()
        streams = [vae.decode_stream(x.split(1, dim=2)) for x in clips]
        results = [torch.cat(chunks, dim=2) for chunks in zip(*zip(*streams, strict=True), strict=True)]
    assert all(error(result, model.decode(x)) < 1e-12 for result, x in zip(results, clips, strict=True))


def test_with_its_caches_on_the_host(decoder):
    model, bundle = decoder
    x, memory, caches = clip(7), None, None
    while caches != "host":
        with buffers_of_nan(), load(bundle, tiles=3, memory=memory) as vae:
            assert error(stream_part(vae, "decoder", x, [3, 4]), model.decode(x)) < 1e-12
            plan = vae._executor.last_plan
        caches, memory = plan.arrangement.caches, plan.device_bytes - 1


def test_as_cuda_graphs(decoder, cuda):
    model, bundle = decoder
    with buffers_of_nan(), load(bundle, device="cuda", tiles=2, cuda_graphs=True) as vae:
        for x in (clip(12), clip(9, seed=1), clip(2), clip(40)):
            assert error(vae.decode(x), model.decode(x)) < 1e-12
    assert cuda.replays > 0


class CutsTime(Causal):
    def forward(self, x, past=None):
        return torch.cat([x, x], dim=2)[:, :, 1:], None


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Conv(4, 4, causal=False, time="zeros"), "padded by replication"),
        (lambda: CausalAttention(4, PixelNorm(4)), "only a Conv"),
        (CutsTime, "multiplied by a pattern"),
    ],
)
def test_what_a_delay_line_cannot_hold(tmp_path, make, message):
    with pytest.raises(CheckpointError, match=rf"decoder\.culprit.*{message}"):
        layer_vae(tmp_path, lambda: Chain(conv=CENTRED.conv(4, 4), culprit=make()), (4, 4), time_stride=1)
