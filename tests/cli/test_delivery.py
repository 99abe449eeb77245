"""What a clip keeps on its way through `encode` and `decode`."""

import subprocess
import sys

import av
import pytest
from masters import click_time, flash_time, write_master

from halovae.cli import main

TAGS = {"color_primaries": 9, "color_trc": 18, "colorspace": 9}  # BT.2020 with HLG


def run(command, bundle, source, out, *flags):
    return main([str(word) for word in (command, bundle, source, "-o", out, "--device", "cpu", *flags)])


@pytest.fixture(scope="module")
def master(tmp_path_factory):
    path = tmp_path_factory.mktemp("delivery") / "master.mov"
    return write_master(path, "prores_ks", ["pcm_s24le"], frames=22, pix_fmt="yuv422p10le", **TAGS)


@pytest.fixture(scope="module")
def latents(bundle, master):
    path = master.with_name("z.safetensors")
    assert run("encode", bundle, master, path) == 0
    return path


@pytest.mark.parametrize(
    ("name", "flags", "codec", "pixel_format"),
    [
        ("out.mov", [], "prores", "yuv422p10le"),
        ("out.mp4", ["--codec", "h264", "--pix-fmt", "yuv444p10le", "--crf", "4"], "h264", "yuv444p10le"),
    ],
)
def test_depth_tags_and_sound_arrive(bundle, master, latents, tmp_path, name, flags, codec, pixel_format):
    out = tmp_path / name
    assert run("decode", bundle, latents, out, "--audio-from", master, *flags) == 0
    with av.open(str(out)) as container:
        assert container.streams.video[0].codec.canonical_name == codec
        frames = list(container.decode(video=0))
    assert [frame.time for frame in frames] == [index / 25 for index in range(22)]
    assert frames[0].format.name == pixel_format and {tag: getattr(frames[0], tag) for tag in TAGS} == TAGS
    assert click_time(out) == pytest.approx(flash_time(master), abs=1e-3)


def test_what_is_dropped_is_mentioned(bundle, master, latents, tmp_path, capsys):
    assert run("decode", bundle, latents, tmp_path / "out.mp4", "--pix-fmt", "yuv420p") == 0
    messages = capsys.readouterr().err
    assert "8 of the clip's 10 bits" in messages and "none of the clip's sound" in messages
    assert run("encode", bundle, master, tmp_path / "z.npy") == 0
    messages = capsys.readouterr().err
    assert "cannot record the clip's depth and colour tags" in messages and "latents hold no sound" in messages


def test_a_dash_is_standard_output(bundle, latents, tmp_path):
    command = [sys.executable, "-m", "halovae", "decode", bundle, latents, "-o", "-", "--device", "cpu"]
    with (tmp_path / "piped.y4m").open("wb") as pipe:
        subprocess.run(command, stdout=pipe, cwd=tmp_path, check=True)
    assert list(tmp_path.iterdir()) == [tmp_path / "piped.y4m"]
    with av.open(str(tmp_path / "piped.y4m")) as container:
        assert container.streams.video[0].average_rate == 25
        assert [frame.format.name for frame in container.decode(video=0)] == ["yuv422p10le"] * 22


@pytest.mark.parametrize("memory", ["0.8", "0", "0GB"])
def test_a_budget_of_no_bytes_is_refused(bundle, latents, tmp_path, capsys, memory):
    with pytest.raises(SystemExit) as caught:
        run("decode", bundle, latents, tmp_path / "out.mp4", "--memory", memory)
    assert caught.value.code == 2 and "--memory" in capsys.readouterr().err


def test_both_commands_take_a_damaged_recording_with_the_flag(bundle, tmp_path, capsys):
    source, latents = write_master(tmp_path / "tv.ts", "mpeg2video", ["mp2"], frames=50), tmp_path / "z.safetensors"
    content = source.read_bytes()
    middle = len(content) // 188 // 3 * 188
    source.write_bytes(content[:middle] + content[middle + 25 * 188 :])
    for command, *words in (
        ["encode", source, latents],
        ["decode", latents, tmp_path / "out.mp4", "--audio-from", source],
    ):
        assert run(command, bundle, *words) == 3
        assert "--allow-damaged" in capsys.readouterr().err and not words[1].exists()
        assert run(command, bundle, *words, "--allow-damaged") == 0
