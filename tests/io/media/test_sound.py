"""Sound that is taken from another file."""

import os
from fractions import Fraction

import av
import numpy as np
import pytest
from masters import FLASH, RATE, click_time, flash_time, sound_end, write_master
from media_files import flat

from halovae.errors import InputError
from halovae.io.media import WriteOptions, read_clip, write_clip

A_TICK = 0.002  # Matroska counts in milliseconds, and the flash and the click are each rounded to one


def with_sound(path, source, frames=25, **options):
    clip = [flat(1 if index == FLASH else 0.2) for index in range(frames)]
    write_clip(path, clip, Fraction(RATE), options=WriteOptions(audio_from=source, **options))
    return path


def codecs_of(path):
    with av.open(str(path)) as container:
        return [stream.codec.canonical_name for stream in container.streams.audio]


@pytest.mark.parametrize(
    ("source", "video", "codec", "written"),
    [
        ("a.mov", "mpeg4", "pcm_s24le", {".mov": "pcm_s24le", ".mkv": "pcm_s24le", ".mp4": "aac", ".webm": "opus"}),
        ("a.mp4", "libx264", "aac", {".mov": "aac", ".mkv": "aac", ".mp4": "aac", ".webm": "opus"}),
        ("a.mkv", "ffv1", "libopus", {".mov": "pcm_s24le", ".mkv": "opus", ".mp4": "opus", ".webm": "opus"}),
        ("a.ts", "libx264", "aac", {".mov": "aac", ".mkv": "aac", ".mp4": "aac", ".webm": "opus"}),
    ],
)
@pytest.mark.parametrize(("video_start", "sound_start"), [(0, 0), (10, 0), (0, 7), (250, 250)])
def test_sound_is_in_sync(tmp_path, caplog, source, video, codec, written, video_start, sound_start):
    master = write_master(tmp_path / source, video, [codec], video_start=video_start, sound_start=sound_start)
    lead = click_time(master) - flash_time(master)
    assert abs(lead) < A_TICK
    for suffix, expected_codec in written.items():
        out = with_sound(tmp_path / f"out{suffix}", master)
        assert codecs_of(out) == [expected_codec]
        assert click_time(out) - flash_time(out) == pytest.approx(lead, abs=A_TICK), suffix
        assert len(list(read_clip(out)[1])) == 25
    assert "lasts" not in caplog.text


@pytest.mark.parametrize(("source", "codec"), [("a.wav", "pcm_s16le"), ("a.mp3", "libmp3lame"), ("a.flac", "flac")])
@pytest.mark.parametrize("name", ["out.mov", "out.mp4"])
def test_a_file_of_sound_alone(tmp_path, source, codec, name):
    out = with_sound(tmp_path / name, write_master(tmp_path / source, None, [codec]))
    assert click_time(out) == pytest.approx(flash_time(out), abs=A_TICK)


def test_every_track_is_kept_with_its_language(tmp_path, caplog):
    out = with_sound(tmp_path / "out.mp4", write_master(tmp_path / "a.mkv", sound=["pcm_s16le", "flac"]))
    with av.open(str(out)) as container:
        assert [stream.language for stream in container.streams.audio] == ["fra", "deu"]
    assert codecs_of(out) == ["aac", "flac"]
    assert [click_time(out, track) for track in (0, 1)] == pytest.approx([flash_time(out)] * 2, abs=A_TICK)
    (warning,) = caplog.messages
    assert "pcm_s16le" in warning and "compressed with aac" in warning


@pytest.mark.parametrize(("frames", "end", "lengths"), [(20, 0.8, "2.00 s and the video 0.80"), (75, 2, "video 3.00")])
def test_sound_of_another_length(tmp_path, caplog, frames, end, lengths):
    out = with_sound(tmp_path / "out.mov", write_master(tmp_path / "a.mkv", frames=50), frames)
    assert sound_end(out) == pytest.approx(end, abs=1 / RATE)
    assert len(list(read_clip(out)[1])) == frames and lengths in caplog.text


def test_the_output_may_replace_its_source(tmp_path):
    master = write_master(tmp_path / "a.mkv")
    assert click_time(with_sound(master, master)) == pytest.approx(flash_time(master), abs=A_TICK)


@pytest.mark.parametrize(
    ("name", "source", "cause"),
    [
        ("out.mp4", "silent.mkv", "holds no sound"),
        ("out.mp4", "missing.mkv", "No such file"),
        ("out.mp4", "text.wav", "known format"),
        ("out.png", "a.mkv", "pictures take no --audio-from"),
        ("out", "a.mkv", "pictures take no --audio-from"),
    ],
)
def test_sound_is_checked_before_the_first_frame(tmp_path, name, source, cause):
    write_master(tmp_path / "a.mkv")
    write_master(tmp_path / "silent.mkv", sound=[])
    (tmp_path / "text.wav").write_text("not sound")
    frames = iter([flat(0)])
    with pytest.raises(InputError, match=cause):
        write_clip(tmp_path / name, frames, None, options=WriteOptions(audio_from=tmp_path / source))
    assert len(list(frames)) == 1 and not (tmp_path / name).exists()


@pytest.mark.parametrize("name", ["out.mp4", "out"])
def test_sound_that_is_left_behind_is_mentioned(tmp_path, caplog, name):
    info, frames = read_clip(write_master(tmp_path / "a.mkv"))
    write_clip(tmp_path / name, frames, info.rate, info.format)
    (warning,) = caplog.messages
    assert "none of the clip's sound" in warning and "--audio-from" in warning


@pytest.mark.parametrize("codec", ["mp2", "ac3", "libmp3lame"])
@pytest.mark.parametrize("name", ["out.mp4", "out.mov", "out.mkv", "out.webm"])
def test_the_sound_of_a_broadcast(tmp_path, name, codec):
    master = write_master(tmp_path / "a.ts", "libx264", [codec])
    out = with_sound(tmp_path / name, master)
    assert click_time(out) - flash_time(out) == pytest.approx(click_time(master) - flash_time(master), abs=A_TICK)


def test_sound_that_changes_its_channels(tmp_path):
    with av.open(str(tmp_path / "a.ac3"), "w") as container:
        stream = container.add_stream("ac3", 48_000, layout="5.1(side)")
        silence = av.AudioFrame.from_ndarray(np.zeros((6, 15360), np.float32), "fltp", "5.1(side)")
        silence.sample_rate = 48_000
        container.mux(stream.encode(silence) + stream.encode())
    first, second = tmp_path / "a.ac3", write_master(tmp_path / "b.ac3", None, ["ac3"])
    expected = sound_end(first) + click_time(second)
    first.write_bytes(first.read_bytes() + second.read_bytes())
    assert click_time(with_sound(tmp_path / "out.webm", first)) == pytest.approx(expected, abs=0.01)


def sound_blocks(path):
    with av.open(str(path)) as container:
        return [packet.pos for packet in container.demux(audio=0) if packet.pos is not None]


@pytest.mark.parametrize("name", ["out.mp4", "out.mkv"], ids=["converted", "copied"])
def test_a_recording_may_stop_inside_its_sound(tmp_path, name):
    master = write_master(tmp_path / "a.ts", "libx264", ["mp2"], frames=50)
    lead = click_time(master) - flash_time(master)
    os.truncate(master, sound_blocks(master)[-2] + 700)
    out = with_sound(tmp_path / name, master, 50)
    assert click_time(out) - flash_time(out) == pytest.approx(lead, abs=A_TICK)


def test_damaged_sound_needs_the_flag_and_stays_in_sync(tmp_path, caplog):
    master = write_master(tmp_path / "a.ts", "libx264", ["mp2"], frames=50)
    lead, content, lost = click_time(master) - flash_time(master), master.read_bytes(), sound_blocks(master)[2] + 376
    master.write_bytes(content[:lost] + content[lost + 188 :])
    with pytest.raises(InputError, match=r"its sound is damaged.*--allow-damaged"):
        with_sound(tmp_path / "out.mp4", master, 50)
    out = with_sound(tmp_path / "out.mp4", master, 50, allow_damaged=True)
    assert click_time(out) - flash_time(out) == pytest.approx(lead, abs=A_TICK)
    assert "its sound is damaged" in caplog.text
