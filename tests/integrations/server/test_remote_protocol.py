"""diffusers' own client, against `halovae serve` in processes of its own."""

import io
import json
import signal
from contextlib import closing

import av
import numpy as np
import pytest
import requests
import torch
from diffusers import FluxPipeline
from diffusers.image_processor import VaeImageProcessor
from diffusers.utils.remote_utils import remote_decode, remote_encode
from diffusers.video_processor import VideoProcessor
from families import expected, reference
from PIL import Image
from servers import begin, post, server_process
from support import error, has_ended, noise, quick_vae, slow, wait_until

from benchmarks.serving import metric

pytestmark = pytest.mark.filterwarnings("ignore:.*do_scaling")

TENSOR = {"output_type": "pt", "return_type": "pt"}
CLIP = noise(1, 4, 3, 2, 3)
LONG_CLIP = noise(1, 4, 12, 2, 2)


def levels(pictures):
    return torch.from_numpy(np.stack(pictures)).float()


def assert_same_bytes(found, wanted):
    assert found.shape == wanted.shape and wanted.float().std() > 5
    assert (found.float() - wanted.float()).abs().max() <= 1


def check_images(url, vae):
    decode, encode = f"{url}/decode", f"{url}/encode"
    z, config = noise(2, 4, 8, 12), reference("flux1").config
    scale, shift = config.scaling_factor, config.shift_factor
    pixels = vae.decode(z)
    assert error(remote_decode(decode, z, do_scaling=False, **TENSOR), pixels) < 1e-5
    assert error(pixels, expected("flux1", "decoder", z)) < 1e-4

    scaled = (z - shift) * scale
    for endpoint in (decode, url, f"{url}/"):
        assert error(remote_decode(endpoint, scaled, **TENSOR), pixels) < 1e-5
    assert error(remote_decode(decode, (z - 1) * 2, scaling_factor=2, shift_factor=1, **TENSOR), pixels) < 1e-5
    packed = FluxPipeline._pack_latents(scaled, 2, 4, 8, 12)
    assert error(remote_decode(decode, packed, height=16, width=24, **TENSOR), pixels) < 1e-5
    for dtype in (torch.float16, torch.bfloat16):
        assert error(remote_decode(decode, z.to(dtype), do_scaling=False, **TENSOR), vae.decode(z.to(dtype))) < 1e-5

    pictures = VaeImageProcessor().postprocess(pixels)
    png, jpeg = (remote_decode(decode, scaled[:1], image_format=kind) for kind in ("png", "jpg"))
    assert (png.format, jpeg.format) == ("png", "jpeg")
    assert_same_bytes(levels([png]), levels(pictures[:1]))
    assert (levels([jpeg]) - levels(pictures[:1])).abs().mean() < 5
    for options in ({"output_type": "pt", "partial_postprocess": True}, {"processor": VaeImageProcessor()}):
        assert_same_bytes(levels(remote_decode(decode, scaled, **options)), levels(pictures))

    assert error(remote_encode(encode, pixels), vae.encode(pixels).mean) < 1e-5
    latents = vae.encode(VaeImageProcessor(vae_scale_factor=2).preprocess(pictures[0])).mean
    assert error(remote_encode(encode, pictures[0], scale, shift), (latents - shift) * scale) < 1e-5
    with pytest.raises(RuntimeError, match="takes latents of 4 channels, found 3"):
        remote_decode(decode, noise(1, 3, 4, 4), do_scaling=False)


def check_video(url, vae):
    decode, encode = f"{url}/decode", f"{url}/encode"
    pixels, scaled = vae.decode(CLIP), vae.to_diffusion(CLIP).contiguous()
    assert error(remote_decode(decode, scaled, **TENSOR), pixels) < 1e-5
    assert error(pixels, expected("wan2.1", "decoder", CLIP)) < 1e-4

    frames = levels(VideoProcessor().postprocess_video(pixels, "pil")[0])
    assert_same_bytes(remote_decode(decode, scaled, partial_postprocess=True, **TENSOR), frames)
    floats = remote_decode(decode, torch.cat([scaled, scaled]), processor=VideoProcessor(), return_type="pt")
    assert error(floats, VideoProcessor().postprocess_video(pixels, "pt")[0].repeat(2, 1, 1, 1)) < 1e-5

    mp4 = remote_decode(f"{decode}?fps=16", scaled, output_type="mp4", return_type="mp4")
    with av.open(io.BytesIO(mp4)) as file:
        assert file.streams.video[0].average_rate == 16 and mp4.count(b"moof") > 1
        played = levels([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])
    luma = torch.tensor([0.2126, 0.7152, 0.0722])  # the colours of noise do not survive 4:2:0
    assert played.shape == frames.shape and (played @ luma - frames @ luma).abs().mean() < 4

    assert error(remote_encode(encode, pixels), vae.encode(pixels).mean) < 1e-5
    assert error(remote_encode(encode, frames.byte()[None]), vae.encode(frames.byte()[None]).mean) < 1e-5
    assert remote_encode(encode, Image.new("RGB", (24, 16))).shape == (1, 4, 2, 3)


def begin_a_long_answer(url):
    connection = begin(f"{url}/decode", LONG_CLIP, output_type="pt", partial_postprocess=True)
    return connection, connection.getresponse()


def check_drains(server, vae):
    """A request that has begun, and one that waits behind it, are answered. The server then ends, with its ranks."""
    ranks = server.children(recursive=True)
    first, answer = begin_a_long_answer(server.url)
    waiting = begin(f"{server.url}/decode", CLIP, send_body=False, output_type="pt")
    with closing(first), closing(waiting):
        wait_until(lambda: metric(server.url, "halovae_queue_length") >= 1)
        for process in (server, *ranks):  # as a service manager does
            process.send_signal(signal.SIGTERM)
        wait_until(lambda: is_refused(server.url))
        waiting.send(CLIP.numpy().tobytes())
        frames = torch.frombuffer(bytearray(answer.read()), dtype=torch.uint8).view(json.loads(answer.headers["shape"]))
        pixels = torch.frombuffer(bytearray(waiting.getresponse().read()), dtype=torch.float32)
    assert_same_bytes(frames, vae.decode(LONG_CLIP, output="uint8")[0])
    assert error(pixels, vae.decode(CLIP).flatten()) < 1e-5
    server.wait(60)
    assert all(map(has_ended, ranks))


def is_refused(url):
    try:
        requests.get(f"{url}/health")
    except requests.ConnectionError:
        return True
    return False


@pytest.mark.exhaustive
def test_an_image_vae_on_one_rank(family_bundle):
    with server_process(family_bundle("flux1")) as server:
        assert server.url.startswith("http://127.0.0.1:")
        check_images(server.url, quick_vae(family_bundle("flux1")))
        server.send_signal(signal.SIGINT)
        assert (server.wait(60), server.news()) == (0, "")


def test_an_image_vae_on_two_ranks_until_one_is_lost(family_bundle):
    with server_process(family_bundle("flux1"), "--gpus=2") as server:
        assert requests.get(f"{server.url}/info").json()["ranks"] == 2
        check_images(server.url, quick_vae(family_bundle("flux1")))
        (rank,) = server.children()
        rank.kill()
        assert server.wait(60) == 6 and server.news().startswith("halovae: error: rank 1 was lost")


@pytest.mark.parametrize("ranks", [1, slow(2)])
def test_a_video_vae_until_it_is_drained(family_bundle, ranks):
    vae = quick_vae(family_bundle("wan2.1"))
    with server_process(family_bundle("wan2.1"), f"--gpus={ranks}", "--backend=torch") as server:
        connection, _ = begin_a_long_answer(server.url)
        connection.close()  # a client that hangs up must not break the requests after it
        check_video(server.url, vae)
        wait_until(lambda: metric(server.url, "halovae_queue_length") == 0)
        check_drains(server, vae)
        assert (server.returncode, server.news()) == (0, "")
        assert any(" route=/decode size=9x16x24 batch=1 received=288 " in line for line in server.log())


@pytest.mark.exhaustive
def test_under_torchrun_rank_0_serves(family_bundle):
    bundle, z = family_bundle("flux1"), noise(1, 4, 4, 4)
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    with server_process(bundle, "--backend=torch", launcher=torchrun) as server:
        pixels = torch.frombuffer(
            bytearray(post(f"{server.url}/decode", z, output_type="pt").content), dtype=torch.float
        )
        assert error(pixels, expected("flux1", "decoder", z).flatten()) < 1e-4
        ranks = server.children()
        for rank in ranks:
            rank.terminate()
        assert len(ranks) == 2 and server.wait(60) == 0
