"""Clips keep their times, shape, fields and sound through `encode` and `decode`. Only PyAV makes and measures them."""

import random
from dataclasses import dataclass
from fractions import Fraction
from itertools import accumulate

import av
import numpy as np
import pytest
import torch
from masters import SAMPLE_RATE, click_time
from media_files import field_order, filtered, pass_through_vae, played, swapped_profile
from PIL import Image, ImageSequence
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from halovae.errors import InputError
from halovae.io.decoding import decode_file
from halovae.io.encoding import encode_file

HEIGHT, WIDTH = 48, 96
LEVEL_STEP = 8  # frame i is a flat grey of 20 + 8 i, by which it is known again
NTSC = Fraction(30000, 1001)

# The suffix, the encoder, the clock's tick, the sound's encoder, and whether it can state an aspect and fields.
SOURCES = [
    (".mp4", "libx264", Fraction(1, 90000), "aac", True, True),
    (".mp4", "libx265", Fraction(1, 15360), "aac", True, False),
    (".mov", "libx264", Fraction(1, 600), "pcm_s16le", True, True),
    (".mov", "prores_ks", Fraction(1, 30000), "pcm_s24le", True, True),
    (".mkv", "libx264", Fraction(1, 1000), "flac", True, True),
    (".mkv", "ffv1", Fraction(1, 1000), "pcm_s16le", False, True),
    (".webm", "libvpx-vp9", Fraction(1, 1000), "libopus", False, False),
    (".ts", "libx264", Fraction(1, 90000), "mp2", True, True),
    (".ts", "libx264", Fraction(1, 90000), "ac3", True, True),
    (".flv", "libx264", Fraction(1, 1000), "aac", True, True),
    (".avi", "mpeg4", Fraction(1, 60), "pcm_s16le", True, False),
]
# The suffix, --codec, and whether that output can state fields.
OUTPUTS = [(".mp4", "h264", True), (".mp4", "hevc", False), (".mov", "h264", True), (".mov", "prores", True)]
OUTPUTS += [(".mkv", "h264", True), (".mkv", "ffv1", True), (".webm", "vp9", False), (".webm", "av1", False)]


@pytest.fixture(scope="module")
def vae(tmp_path_factory):
    with pass_through_vae(tmp_path_factory.mktemp("pass_through")) as vae:
        yield vae


@dataclass
class Clip:
    times: list  # of each frame and then of the end, in seconds
    codec: str = "libx264"
    tick: Fraction = Fraction(1, 90000)
    rate: Fraction = Fraction(25)  # what the header says
    aspect: Fraction = Fraction(1)
    order: str | None = None
    b_frames: int = 0
    sound: str | None = None
    click: Fraction = Fraction(0)

    def write(self, path):
        with av.open(str(path), "w") as container:
            stream = self._add_video(container)
            track = self.sound and container.add_stream(self.sound, SAMPLE_RATE, layout="stereo")
            stamps = [round(time / self.tick) for time in self.times]
            packets = [
                packet for index, stamp in enumerate(stamps[:-1]) for packet in self._coded(stream, index, stamp)
            ]
            for packet in packets + stream.encode():
                packet.duration = stamps[stamps.index(packet.pts) + 1] - packet.pts
                container.mux(packet)
            if track:
                self._write_sound(container, track)
        return path

    def _add_video(self, container):
        options = {"libx265": {"x265-params": "log-level=none"}, "mpeg4": {"qmax": "2"}}.get(self.codec, {"crf": "10"})
        options |= {"flags": "+ildct"} if self.order else {}
        stream = container.add_stream(self.codec, self.rate, options, width=WIDTH, height=HEIGHT)
        stream.pix_fmt = "yuv422p10le" if self.codec == "prores_ks" else "yuv420p"
        coder = stream.codec_context
        coder.time_base, coder.sample_aspect_ratio, coder.max_b_frames = self.tick, self.aspect, self.b_frames
        return stream

    def _coded(self, stream, index, stamp):
        pixels = np.full((HEIGHT, WIDTH, 3), 20 + LEVEL_STEP * index, np.uint8)
        frame = av.VideoFrame.from_ndarray(pixels).reformat(format=stream.pix_fmt)
        frame.pts, frame.time_base = stamp, self.tick
        return stream.encode(filtered(frame, "setfield", self.order) if self.order else frame)

    def _write_sound(self, container, track):
        start, click, end = (round(time * SAMPLE_RATE) for time in (self.times[0], self.click, self.times[-1]))
        samples = np.zeros((2, end - start), np.float32)
        samples[:, click - start : click - start + 480] = 0.8 * np.cos(np.arange(480) * 2 * np.pi / 48)
        for first in range(0, end - start, 960):
            piece = av.AudioFrame.from_ndarray(samples[:, first : first + 960].copy(), "fltp", "stereo")
            piece.sample_rate, piece.time_base, piece.pts = SAMPLE_RATE, Fraction(1, SAMPLE_RATE), start + first
            container.mux(track.encode(piece))
        container.mux(track.encode())


def index_of(pixels):
    return round((np.asarray(pixels).mean() - 20) / LEVEL_STEP)


def indices(frames):
    return [index_of(frame.to_ndarray(format="rgb24")) for frame in frames]


def round_trip(vae, source, out, **options):
    encode_file(vae, source, source.with_name("z.safetensors"))
    decode_file(vae, source.with_name("z.safetensors"), out, **options)
    return out


def random_clip(rng):
    suffix, codec, tick, sound, has_aspect, has_fields = rng.choice(SOURCES)
    rate = Fraction(rng.choice(["24000/1001", "24", "25", "30000/1001", "30", "50", "60000/1001"]))
    steps = {
        "even": lambda index: 1 / rate,
        "dropped frames": lambda index: rng.choice([1, 1, 1, 2, 5]) / rate,
        "pulldown": lambda index: Fraction(3 - index % 2, 2) / rate,
        "jitter": lambda index: 1 / rate + Fraction(rng.randint(0, 1500), 10**6),
        "anything": lambda index: Fraction(rng.randint(17_000, 400_000), 10**6),
    }
    kind = rng.choice(list(steps))
    start = 0 if suffix == ".avi" else Fraction(rng.choice([0, rng.randint(1, 3000)]), 1000)
    times = list(accumulate(map(steps[kind], range(rng.randint(12, 28))), initial=start))
    clip = Clip([round(time / tick) * tick for time in times], codec, tick, rate, sound=sound)
    clip.click = clip.times[rng.randrange(5, len(times) - 5)]
    clip.aspect = Fraction(rng.choice(["1", "32/27", "8/9", "4/3", "64/45", "2"]) if has_aspect else 1)
    clip.order = rng.choice([None, "tff", "bff"]) if has_fields else None
    clip.b_frames = rng.choice([0, 2]) if codec in ("libx264", "libx265") and (kind == "even" or suffix == ".ts") else 0
    return suffix, clip, kind == "even" and tick <= Fraction(1, 1000)


@pytest.mark.parametrize(
    "seed", [*range(24), *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(24, 600))]
)
def test_a_random_clip_comes_out_as_it_went_in(vae, tmp_path, seed):
    rng = random.Random(seed)
    suffix, clip, is_even = random_clip(rng)
    out_suffix, codec, holds_fields = rng.choice(OUTPUTS)
    source = clip.write(tmp_path / f"in{suffix}")
    out = round_trip(vae, source, tmp_path / f"out{out_suffix}", codec=codec, audio_from=source)

    frames, _, aspect = played(out)
    assert indices(frames) == list(range(len(clip.times) - 1))
    found, wanted = np.array([frame.pts * frame.time_base for frame in frames]), np.array(clip.times[:-1])
    assert np.abs((found - found[0]) - (wanted - wanted[0])).max() <= Fraction(1, 1000)
    # Matroska has no time before 0, so there a block of sound that starts before the first frame delays all tracks.
    assert found[0] == 0 or (out_suffix in (".mkv", ".webm") and found[0] < 0.15)
    if is_even and out_suffix in (".mp4", ".mov"):  # the others round to milliseconds
        assert len(set(np.diff(found))) == 1
    assert abs(aspect * HEIGHT - WIDTH * clip.aspect) <= 1  # a scaled width is even
    assert {field_order(frame) for frame in frames} == {clip.order if holds_fields else None}
    click_in_source = click_time(source) - played(source)[0][0].time
    assert abs(click_time(out) - found[0] - click_in_source) <= 0.002  # Matroska rounds each track to a millisecond


UNEVEN = [Fraction(time, 25) for time in (0, 1, 2, 3, 6, 7, 8, 12)]


@pytest.mark.parametrize("suffix", [".mp4", ".mov", ".mkv", ".webm"])
@pytest.mark.parametrize(("name", "codec"), [("in.mp4", "libx264"), ("in.avi", "mpeg4")])
def test_frames_that_are_held_stay_so_to_the_end(vae, tmp_path, name, codec, suffix):
    """AVI holds a frame by means of empty ones."""
    source = Clip(UNEVEN, codec, Fraction(1, 25)).write(tmp_path / name)
    with av.open(str(source)) as container:
        stated_end = container.streams.video[0].duration * container.streams.video[0].time_base
    frames, end, _ = played(round_trip(vae, source, tmp_path / f"out{suffix}"))
    assert [frame.pts * frame.time_base for frame in frames] == UNEVEN[:-1]
    assert end == pytest.approx(stated_end)


def test_fps_overrides_the_times(vae, tmp_path):
    frames, _, _ = played(round_trip(vae, Clip(UNEVEN).write(tmp_path / "in.mkv"), tmp_path / "out.mp4", fps=NTSC))
    assert [frame.pts * frame.time_base for frame in frames] == [index / NTSC for index in range(7)]


@pytest.mark.parametrize(
    ("times", "shown"),
    [
        (UNEVEN, [0, 1, 2, 3, 3, 3, 4, 5, 6, 6, 6, 6]),
        ([Fraction(time, 100) for time in (0, 4, 8, 9, 12, 16, 20, 24)], [0, 1, 2, 4, 5, 6]),
    ],
)
def test_y4m_keeps_time_aspect_and_fields(vae, tmp_path, capfdbinary, times, shown):
    source = Clip(times, tick=Fraction(1, 1000), aspect=Fraction(16, 11), order="bff").write(tmp_path / "in.mkv")
    round_trip(vae, source, None)
    (tmp_path / "out.y4m").write_bytes(capfdbinary.readouterr().out)
    frames, _, aspect = played(tmp_path / "out.y4m")
    assert indices(frames) == shown and frames[1].time == 1 / 25
    assert aspect == 2 * Fraction(16, 11) and field_order(frames[0]) == "bff"


@pytest.mark.parametrize("name", ["out.gif", "out.webp"])
@pytest.mark.parametrize(
    ("times", "milliseconds"),
    [(UNEVEN, [40, 40, 40, 120, 40, 40, 160]), ([Fraction(index, 10) for index in range(5)], [100] * 4)],
)
def test_an_animation_is_a_loop_with_the_clips_times_and_shape(vae, tmp_path, name, times, milliseconds):
    source = Clip(times, aspect=Fraction(3, 2)).write(tmp_path / "in.mp4")
    with Image.open(round_trip(vae, source, tmp_path / name)) as image:
        found = [(index_of(frame.convert("RGB")), frame.info["duration"]) for frame in ImageSequence.Iterator(image)]
        assert found == list(enumerate(milliseconds))
        assert image.size == (WIDTH * 3 // 2, HEIGHT) and image.info["loop"] == 0


def test_a_gif_has_no_frame_that_browsers_would_slow_down(vae, tmp_path):
    source = Clip([Fraction(index, 120) for index in range(25)], rate=Fraction(120)).write(tmp_path / "in.mp4")
    with Image.open(round_trip(vae, source, tmp_path / "out.gif")) as image:
        durations = [frame.info["duration"] for frame in ImageSequence.Iterator(image)]
    assert min(durations) >= 20 and abs(sum(durations) - 200) <= 20


@pytest.mark.parametrize("name", ["out.mp4", "out.mkv"])
@pytest.mark.parametrize("second_start", [2, 5000])
def test_recordings_that_were_joined_play_one_after_the_other(vae, tmp_path, name, second_start):
    def part(file, start):
        clip = Clip([start + Fraction(index, 25) for index in range(26)], sound="mp2", click=start + Fraction(12, 25))
        return clip.write(tmp_path / file).read_bytes()

    (tmp_path / "joined.ts").write_bytes(part("a.ts", 100) + part("b.ts", second_start))
    lead = click_time(tmp_path / "b.ts") - played(tmp_path / "b.ts")[0][12].time
    options = {"audio_from": tmp_path / "joined.ts", "allow_damaged": True}  # the seam looks like a lost packet
    encode_file(vae, tmp_path / "joined.ts", tmp_path / "z.safetensors", allow_damaged=True)
    decode_file(vae, tmp_path / "z.safetensors", tmp_path / name, **options)
    frames, end, _ = played(tmp_path / name)
    assert indices(frames) == [*range(25)] * 2 and end == pytest.approx(2, abs=0.05)
    assert click_time(tmp_path / name, after=1) - frames[37].time == pytest.approx(lead, abs=0.002)


@pytest.mark.parametrize(
    "damage",
    [lambda stamps: stamps[:-1], lambda stamps: stamps.flip(0), lambda stamps: stamps + 5, torch.Tensor.double],
)
def test_timestamps_that_do_not_fit_are_refused(vae, tmp_path, damage):
    path = tmp_path / "z.safetensors"
    encode_file(vae, Clip(UNEVEN).write(tmp_path / "in.mp4"), path)
    tensors = load_file(path)
    assert tensors["timestamps"].tolist() == [time * 10**6 for time in UNEVEN]
    with safe_open(path, "pt") as file:
        save_file(tensors | {"timestamps": damage(tensors["timestamps"])}, tmp_path / "bad", file.metadata())
    with pytest.raises(InputError, match="must be 8 int64 values that rise from 0"):
        decode_file(vae, tmp_path / "bad", tmp_path / "out.mp4")


def test_a_latent_file_of_another_program_says_what_it_cannot_hold(vae, tmp_path, caplog):
    encode_file(vae, Clip(UNEVEN, aspect=Fraction(2), order="tff").write(tmp_path / "in.mp4"), tmp_path / "z.npy")
    assert "cannot record the clip's pixel aspect, field order, uneven times" in caplog.text


@pytest.mark.parametrize(("latents", "colour"), [("z.latent", (200, 90, 30)), ("z.pt", (30, 90, 200))])
def test_a_latent_file_carries_a_profile_or_has_it_applied(vae, tmp_path, latents, colour):
    profile = swapped_profile()
    Image.new("RGB", (8, 8), (200, 90, 30)).save(tmp_path / "in.png", icc_profile=profile)
    encode_file(vae, tmp_path / "in.png", tmp_path / latents, latent_space="vae")
    decode_file(vae, tmp_path / latents, tmp_path / "out.png", latent_space="vae")
    with Image.open(tmp_path / "out.png") as image:
        assert image.getpixel((4, 4)) == pytest.approx(colour, abs=1)
        assert image.info.get("icc_profile") == (profile if latents == "z.latent" else None)
