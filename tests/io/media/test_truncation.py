"""A video that is damaged or cut short is refused, and a whole one or a recording that merely stops is not."""

import os

import av
import numpy as np
import pytest
from media_files import assert_refused, encode, noise, read, rgb_frames
from PIL import Image

from halovae.errors import InputError
from halovae.io.media import read_clip

MATROSKA_CLUSTER_ID = bytes.fromhex("1f43b675")


def eight_frames(path, codec, muxer=None):
    """Writes a video with several key frames, so that it has several clusters or fragments."""
    return encode(path, rgb_frames(noise(8, 64, 64, 3)), codec, muxer=muxer, pix_fmt="yuv420p", gop_size=4)


def packet_ranges(path):
    with av.open(str(path)) as container:
        return [range(packet.pos, packet.pos + packet.size) for packet in container.demux(video=0) if packet.size]


@pytest.mark.parametrize(
    ("name", "codec", "muxer"),
    [
        ("a.mp4", "libx264", None),
        ("a.mp4", "libx264", {"movflags": "faststart"}),
        ("a.mp4", "libx264", {"movflags": "frag_keyframe+empty_moov"}),
        ("a.mkv", "libx264", None),
        ("a.webm", "libvpx", None),
        ("a.avi", "mpeg4", None),
        ("a.wmv", "wmv2", None),
    ],
)
def test_truncated_video(tmp_path, name, codec, muxer):
    path = encode(tmp_path / name, rgb_frames(noise(40, 64, 64, 3)), codec, muxer=muxer, pix_fmt="yuv420p")
    info, clip = read(path)
    assert (len(clip), info.rate) == (40, 25)
    os.truncate(path, path.stat().st_size * 7 // 10)
    assert_refused(path, "cut short")


@pytest.mark.parametrize(
    ("name", "codec", "muxer"),
    [
        ("a.mp4", "libx264", None),
        ("a.mp4", "libx264", {"movflags": "faststart"}),
        ("a.mov", "libx264", {"movflags": "faststart"}),
        ("a.mkv", "libx264", None),
        ("a.webm", "libvpx", None),
        ("a.avi", "mpeg4", None),
    ],
)
def test_a_cut_at_any_packet_is_refused(tmp_path, name, codec, muxer):
    path = eight_frames(tmp_path / name, codec, muxer)
    content = path.read_bytes()
    for packet in packet_ranges(path)[1:]:
        for length in (packet.start, packet.start + len(packet) // 2, packet.stop - 1):
            path.write_bytes(content[:length])
            assert_refused(path, "cut short")


@pytest.mark.parametrize("into_cluster", [0, 10], ids=["between clusters", "inside a checksum"])
def test_a_cut_that_leaves_whole_frames_is_refused_before_decoding(tmp_path, into_cluster):
    path = eight_frames(tmp_path / "a.mkv", "libx264")
    os.truncate(path, path.read_bytes().rindex(MATROSKA_CLUSTER_ID) + into_cluster)
    with pytest.raises(InputError, match=r"cut short.*--allow-damaged"):
        read_clip(path)


@pytest.mark.parametrize(
    ("name", "codec", "muxer"),
    [("a.mp4", "mpeg4", {"movflags": "faststart"}), ("a.mkv", "ffv1", None), ("a.avi", "mjpeg", None)],
)
def test_what_is_left_of_a_cut_file_can_be_taken(tmp_path, caplog, name, codec, muxer):
    pixel_format = "yuvj420p" if codec == "mjpeg" else "yuv420p"
    path = encode(tmp_path / name, rgb_frames(noise(8, 64, 64, 3)), codec, muxer=muxer, pix_fmt=pixel_format)
    whole, sixth = read(path)[1], packet_ranges(path)[5]
    os.truncate(path, sixth.start + len(sixth) // 2)
    info, clip = read(path, allow_damaged=True)
    assert np.array_equal(clip, whole[:5]) and (info.rate, info.timestamps) == (25, None)
    assert "cut short" in caplog.text


@pytest.mark.parametrize(("name", "codec"), [("a.flv", "libx264"), ("a.mxf", "mpeg2video")])
def test_a_file_that_states_only_its_duration_is_reported(tmp_path, caplog, name, codec):
    path = encode(tmp_path / name, rgb_frames(noise(40, 64, 64, 3)), codec, pix_fmt="yuv420p")
    assert len(read(path)[1]) == 40 and not caplog.records
    os.truncate(path, path.stat().st_size * 7 // 10)
    assert len(read(path)[1]) < 40 and "may be cut short" in caplog.text


@pytest.mark.parametrize("name", ["a.flv", "a.mkv", "a.ts"])
def test_slow_reordered_frames_are_no_cut_and_no_seam(tmp_path, caplog, name):
    frames, times = rgb_frames(noise(1, 16, 16, 3).repeat(9, axis=0)), list(range(0, 9000, 1000))
    info, _ = read(encode(tmp_path / name, frames, "libx264", times=times, pix_fmt="yuv420p", framerate=1))
    assert (info.rate, info.timestamps) == (1, None) and not caplog.records


def test_a_whole_file_whose_end_is_blank_is_reported(tmp_path, caplog):
    """A download that reserves its room leaves it so."""
    path = encode(tmp_path / "a.mkv", rgb_frames(noise(40, 16, 16, 3)), pix_fmt="bgr0")
    size = path.stat().st_size
    os.truncate(path, path.read_bytes().index(MATROSKA_CLUSTER_ID, size // 3))
    os.truncate(path, size)
    assert len(read(path)[1]) < 40 and "of its 1.60 seconds" in caplog.text


def recording(path, codec, muxer=None):
    """Writes 24 frames that need several blocks each, with a key frame at every sixth."""
    frames = rgb_frames(noise(1, 96, 96, 3) // 2 + noise(24, 96, 96, 3) // 4)
    return encode(path, frames, codec, muxer=muxer, pix_fmt="yuv420p", gop_size=6, max_b_frames=0)


@pytest.mark.parametrize(
    ("name", "codec", "muxer"),
    [
        ("a.ts", "mpeg2video", None),
        ("a.ts", "libx264", None),
        ("a.ts", "libx264", {"omit_video_pes_length": "0"}),
        ("a.ts", "libx265", None),
        ("a.ts", "libx265", {"omit_video_pes_length": "0"}),
        ("a.m2ts", "libx265", None),
        ("a.hevc", "libx265", None),
        ("a.m2ts", "libx264", None),
        ("a.mpg", "mpeg2video", None),
        ("a.m2v", "mpeg2video", None),
        ("a.mkv", "libx264", {"live": "1"}),
    ],
)
@pytest.mark.parametrize("share", [0.41, 0.6, 0.77, 0.98])
def test_a_recording_that_stops_gives_its_whole_frames(tmp_path, name, codec, muxer, share):
    path = recording(tmp_path / name, codec, muxer)
    whole = read(path)[1]
    os.truncate(path, int(path.stat().st_size * share))
    with av.open(str(path)) as container:
        begun = sum(packet.size > 0 for packet in container.demux(video=0))
    info, clip = read(path)
    assert begun - 1 <= len(clip) <= begun and np.array_equal(clip, whole[: len(clip)])
    assert (info.rate, info.timestamps) == (25, None)


@pytest.mark.parametrize(
    ("pixel_format", "settings"),
    [("yuv420p", "open-gop=1:bframes=3:b-adapt=0"), ("yuv422p10le", "slices=2:hash=1"), ("yuv420p", "wpp=0:aud=1")],
)
def test_a_last_frame_of_hevc_is_left_out_only_if_it_is_cut(tmp_path, caplog, pixel_format, settings):
    frames = rgb_frames(noise(1, 256, 192, 3) // 2 + noise(14, 256, 192, 3) // 4)
    options = {"x265-params": f"log-level=none:keyint=8:crf=12:{settings}"}
    path = encode(tmp_path / "a.hevc", frames, "libx265", pix_fmt=pixel_format, options=options)
    whole, content = {frame.tobytes() for frame in read(path)[1]}, path.read_bytes()
    for before, packet in enumerate(packet_ranges(path)[1:], 1):
        for length, count in ((packet.stop, before + 1), (packet.stop - len(packet) // 4, before)):
            caplog.clear()
            path.write_bytes(content[:length])
            clip = read(path)[1]
            assert len(clip) == count and {frame.tobytes() for frame in clip} <= whole
            assert ("stops inside its last frame" in caplog.text) == (count == before)


@pytest.mark.parametrize("missing", [1, 70_000, 143_000])
def test_a_tape_that_stops_gives_its_whole_frames(tmp_path, caplog, missing):
    path = encode(tmp_path / "a.dv", rgb_frames(noise(3, 576, 720, 3)), "dvvideo", pix_fmt="yuv420p")
    whole = read(path)[1]
    assert len(whole) == 3 and not caplog.records
    os.truncate(path, path.stat().st_size - missing)
    assert np.array_equal(read(path)[1], whole[:2]) and "stops inside its last frame" in caplog.text


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "BMP", "PPM"])
@pytest.mark.parametrize("share", [0.3, 0.6, 0.95])
def test_a_stream_of_pictures_that_stops_gives_its_whole_pictures(tmp_path, caplog, kind, share):
    path = tmp_path / f"a.{kind}"
    with path.open("wb") as file:
        for pixels in noise(4, 64, 64, 3):
            last_start = file.tell()
            Image.fromarray(pixels).save(file, kind)
    whole = read(path)[1]
    assert len(whole) == 4 and not caplog.records
    os.truncate(path, last_start + int((path.stat().st_size - last_start) * share))
    assert np.array_equal(read(path)[1], whole[:3]) and "stops inside its last frame" in caplog.text


@pytest.mark.parametrize("codec", ["mpeg2video", "libx264", "libx265"])
def test_a_recording_may_start_between_key_frames(tmp_path, caplog, codec):
    path = recording(tmp_path / "a.ts", codec)
    whole = read(path)[1]
    path.write_bytes(path.read_bytes()[packet_ranges(path)[2].start + 1000 :])
    assert np.array_equal(read(path)[1], whole[6:]) and not caplog.records


@pytest.mark.parametrize("codec", ["mpeg2video", "libx264", "libx265"])
@pytest.mark.parametrize("frame", [1, 13, 21])
def test_damage_in_mid_clip_needs_the_flag(tmp_path, caplog, codec, frame):
    path = recording(tmp_path / "a.ts", codec)
    whole, content, lost = read(path)[1], path.read_bytes(), packet_ranges(path)[frame].start + 188
    path.write_bytes(content[:lost] + content[lost + 188 :])
    assert_refused(path, "--allow-damaged")
    info, clip = read(path, allow_damaged=True)
    (warning,) = caplog.messages
    assert "damaged near frame" in warning
    times = np.arange(24) / 25 if info.timestamps is None else info.timestamps[:-1] / 1e6
    unharmed = [index for index in range(24) if not frame <= index < frame + 6 - frame % 6]  # up to the next key frame
    for index in unharmed:
        assert np.array_equal(clip[np.abs(times - index / 25).argmin()], whole[index])


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".avi"])
@pytest.mark.parametrize("times", [[0, 40, 400, 2000], [0, 1000, 1040], [2000, 2040, 2080]], ids=str)
def test_uneven_timestamps_are_no_cut(tmp_path, caplog, suffix, times):
    frames = rgb_frames(noise(len(times), 16, 16, 3))
    path = encode(tmp_path / f"a{suffix}", frames, "mpeg4", times=times, pix_fmt="yuv420p")
    assert len(read(path)[1]) == len(times)
    assert not caplog.records


@pytest.mark.parametrize(
    ("name", "muxer"), [("a.mov", None), ("a.mkv", None), ("a.mkv", {"live": "1"}), ("a.avi", None)]
)
def test_audio_that_outlasts_the_video_is_no_cut(tmp_path, caplog, name, muxer):
    with av.open(str(tmp_path / name), "w", container_options=muxer) as container:
        video = container.add_stream("mpeg4", 25, width=16, height=16)
        audio = container.add_stream("pcm_s16le", 8000, layout="mono")
        for frame in [*rgb_frames(noise(3, 16, 16, 3)), None]:
            container.mux(video.encode(frame))
        two_seconds = av.AudioFrame.from_ndarray(np.zeros((1, 16000), np.int16), "s16", "mono")
        two_seconds.sample_rate = 8000
        container.mux(audio.encode(two_seconds))
    assert len(read(tmp_path / name)[1]) == 3
    assert not caplog.records
