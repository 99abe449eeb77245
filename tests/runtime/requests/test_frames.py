"""Frames of bytes, out of the decoder and into the encoder. The references are diffusers' conversions."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from diffusers.image_processor import VaeImageProcessor
from families import expected, narrow, sample
from support import error, noise, quick_vae

import halovae
from halovae.errors import InputError
from halovae.runtime.execution.executor import Executor

Z = noise(2, 4, 6, 3, 2)


def as_bytes(pixels):
    return (VaeImageProcessor.denormalize(pixels.float()) * 255).round().byte().movedim(1, -1)


def assert_same_frames(frames, wanted):
    """A value on the edge between two levels may round either way."""
    assert frames.dtype == torch.uint8 and frames.shape == wanted.shape and frames.is_contiguous()
    difference = (frames.int() - wanted.int()).abs()
    assert wanted.float().std() > 5 and difference.max() <= 1 and difference.float().mean() < 0.01


def test_clips_stills_and_streams(model, bundle):
    vae = quick_vae(bundle, tiles=2)
    frames = vae.decode(Z, output="uint8")
    assert_same_frames(frames, as_bytes(model.decode(Z)))
    assert torch.equal(frames, as_bytes(vae.decode(Z)))
    assert_same_frames(vae.decode(Z[:, :, 0], output="uint8"), frames[:, 0])
    pieces = list(vae.decode_stream(Z.split(2, dim=2), output="uint8", device="cpu"))
    assert all(piece.is_contiguous() for piece in pieces)
    assert_same_frames(torch.cat(pieces, dim=1), frames)


def test_long_chunks_in_half_precision(few_layers_bundle):
    vae = quick_vae(few_layers_bundle("float16"), backend="torch")
    pieces = list(vae.decode_stream([Z[:1]], output="uint8"))
    assert [piece.shape[1] for piece in pieces] == [1, 2, 2, 2, 2, 2] and all(p.is_contiguous() for p in pieces)
    assert len(vae._executor.last_plan.programs) > 3
    assert torch.equal(torch.cat(pieces, dim=1), as_bytes(torch.cat(list(vae.decode_stream([Z[:1]])), dim=2)))


def test_tiles_and_windows_are_blended_first_and_have_their_own_range(family_bundle):
    vae, z = quick_vae(family_bundle("h3")), sample("h3", "decoder", 12, 2, 2)
    mean, std = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
    wanted = ((expected("h3", "decoder", z).movedim(1, -1) * std + mean).clamp(0, 1) * 255).round().byte()
    assert_same_frames(vae.decode(z, output="uint8"), wanted)
    assert_same_frames(torch.cat(list(vae.decode_stream([z], output="uint8")), dim=1), wanted)
    pixels = ((wanted[:, :22] / 255 - mean) / std).movedim(-1, 1)
    assert error(vae.encode(wanted[:, :22]).moments, expected("h3", "encoder", pixels)) < 1e-4


def test_an_upscaling_decoder_and_pixels_that_are_not_colours(tmp_path):
    module, z = narrow("flux1", in_channels=5, out_channels=12, block_out_channels=[8, 8]), noise(1, 4, 3, 2)
    with halovae.load(halovae.export(module, tmp_path, dtype="float32"), device="cpu", backend="torch") as vae:
        assert_same_frames(vae.decode(z, output="uint8"), as_bytes(torch.pixel_shuffle(module.decode(z).sample, 2)))
        with pytest.raises(InputError, match="encodes 5 channels"):
            vae.encode(torch.zeros(1, 4, 4, 5, dtype=torch.uint8))


def decode_to_bytes(group, bundle, gather):
    """Returns the frames, and the types in which their shares were gathered."""
    vae, dtypes, real = quick_vae(bundle, group, gather=gather), [], dist.all_to_all_single

    def record(incoming, outgoing, *args, **kwargs):
        dtypes.append(outgoing.dtype)
        return real(incoming, outgoing, *args, **kwargs)

    with mock.patch.object(dist, "all_to_all_single", record):
        frames = vae.decode(Z[:1], output="uint8")
    before_the_statuses = {dtypes[index - 1] for index, dtype in enumerate(dtypes) if dtype == torch.int32}
    return frames, before_the_statuses


def test_ranks_convert_their_shares_before_those_are_gathered(model, bundle, ranks):
    wanted = as_bytes(model.decode(Z[:1]))
    for frames, gathered_as in ranks.run(3, decode_to_bytes, bundle, "all"):
        assert_same_frames(frames, wanted)
        assert gathered_as == {torch.uint8}
    shares = [frames for frames, _ in ranks.run(3, decode_to_bytes, bundle, "none")]
    assert_same_frames(torch.cat(shares, dim=2), wanted)


def test_the_encoder_takes_frames(model, bundle):
    vae, frames = quick_vae(bundle), (noise(2, 9, 24, 16, 3).sigmoid() * 255).byte()
    wanted = model.run("encoder", VaeImageProcessor.normalize(frames.movedim(-1, 1) / 255))
    assert error(vae.encode(frames).moments, wanted) < 1e-4
    assert error(vae.encode(frames[:, 0]).moments, wanted[:, :, 0]) < 1e-4
    assert error(torch.cat([part.moments for part in vae.encode_stream(frames.split(2, dim=1))], dim=2), wanted) < 1e-4
    with pytest.raises(InputError, match=r"\(B, T, H, W, 3\)"):
        vae.encode(frames.movedim(-1, 1))
    with pytest.raises(InputError, match="must all be uint8"):
        list(vae.encode_stream([frames[:, :2], noise(2, 3, 3, 24, 16)]))


@pytest.mark.parametrize(
    ("lengths", "order"),
    [(3, "ran 0, ran 1, got 0, ran 2, got 1, got 2"), (1, "ran 0, got 0, ran 1, got 1, ran 2, got 2")],
)
def test_the_host_waits_for_a_chunk_only_once_the_gpu_has_the_next(
    cuda, few_layers_bundle, monkeypatch, lengths, order
):
    happened, run = [], Executor.run

    def noted_run(executor, state, *arguments):
        happened.append(f"ran {state.chunk_index}")
        run(executor, state, *arguments)

    monkeypatch.setattr(Executor, "run", noted_run)
    with halovae.load(few_layers_bundle(), backend="torch") as vae:
        for index, frames in enumerate(vae.decode_stream(Z[:1, :, :3].split(lengths, dim=2), device="cpu")):
            assert frames.is_pinned()
            happened.append(f"got {index}")
    assert ", ".join(happened) == order
