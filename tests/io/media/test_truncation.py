"""A video that is cut short is refused or warned of, and a whole one is neither."""

import os

import av
import numpy as np
import pytest
from media_files import assert_refused, encode, noise, read, rgb_frames

from halovae.errors import InputError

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
        ("a.flv", "libx264", None),
        ("a.ts", "libx264", None),
        ("a.h264", "libx264", None),
    ],
)
def test_truncated_video(tmp_path, name, codec, muxer):
    path = encode(tmp_path / name, rgb_frames(noise(8, 64, 64, 3)), codec, muxer=muxer, pix_fmt="yuv420p")
    info, clip = read(path)
    assert (len(clip), info.rate) == (8, 25)
    os.truncate(path, path.stat().st_size * 7 // 10)
    assert_refused(path, "cut short")


@pytest.mark.parametrize(
    ("name", "codec", "muxer"),
    [
        ("a.mp4", "libx264", None),
        ("a.mp4", "libx264", {"movflags": "faststart"}),
        ("a.mov", "libx264", {"movflags": "faststart"}),
        ("a.mkv", "libx264", None),
        ("a.mkv", "libx264", {"live": "1"}),
        ("a.webm", "libvpx", None),
        ("a.avi", "mpeg4", None),
    ],
)
def test_a_cut_at_any_packet_is_never_silent(tmp_path, caplog, name, codec, muxer):
    path = eight_frames(tmp_path / name, codec, muxer)
    content = path.read_bytes()
    for packet in packet_ranges(path)[1:]:
        for length in (packet.start, packet.start + len(packet) // 2, packet.stop - 1):
            path.write_bytes(content[:length])
            caplog.clear()
            try:
                read(path)
            except InputError as error:
                assert "cut short" in str(error)
            else:
                assert "cut short" in caplog.text, length


def test_a_cut_between_matroska_clusters_is_an_error(tmp_path):
    path = eight_frames(tmp_path / "a.mkv", "libx264")
    os.truncate(path, path.read_bytes().rindex(MATROSKA_CLUSTER_ID))
    assert_refused(path, "cut short")


def test_a_cut_that_ffmpeg_does_not_log_is_a_warning(tmp_path, caplog):
    path = eight_frames(tmp_path / "a.mkv", "libx264")
    content = path.read_bytes()
    second_cluster = content.index(MATROSKA_CLUSTER_ID, content.index(MATROSKA_CLUSTER_ID) + 1)
    inside_checksum = second_cluster + 10
    os.truncate(path, inside_checksum)
    assert len(read(path)[1]) < 8
    assert "may be cut short" in caplog.text and "of its 0.32 seconds" in caplog.text


def test_a_recording_that_was_not_closed_still_opens(tmp_path, caplog):
    path = eight_frames(tmp_path / "a.mkv", "libx264", {"live": "1"})
    os.truncate(path, path.stat().st_size - 100)
    assert len(read(path)[1]) == 7
    assert "not closed" in caplog.text


def test_the_settings_of_ffmpegs_log_are_restored(tmp_path):
    before = av.logging.get_level(), av.logging.get_skip_repeated()
    path = eight_frames(tmp_path / "a.mkv", "libx264")
    os.truncate(path, path.stat().st_size * 7 // 10)
    assert_refused(path, "cut short")
    assert (av.logging.get_level(), av.logging.get_skip_repeated()) == before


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
