"""The commands, on real files."""

import itertools
import json
import os
import subprocess
import sys
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
import torch
from media_files import read_frames
from PIL import Image
from safetensors.torch import load_file
from support import TINY, cli, error, noise, slow

from halovae.bundle.folder import Bundle
from halovae.bundle.manifest import evaluate
from halovae.demo import TOY
from halovae.demo.scenes import scenes
from halovae.io.media import read_clip, write_clip
from halovae.tools import bench


def psnr(result, reference):
    return float(-10 * (result - reference).square().mean().log10())


def make_clip(path, frames, size, rate=None):
    pixels = scenes(1, frames, size, torch.Generator().manual_seed(1))[0]
    write_clip(path, ((pixels + 1) / 2).permute(1, 2, 3, 0).numpy(), rate)


@pytest.mark.exhaustive
def test_the_demo_gives_a_recognisable_video_and_a_picture(tmp_path, monkeypatch):
    """Without tensorrt-rtx, whose builds test_build.py covers."""
    demo = tmp_path / "a d\u00e9mo"
    monkeypatch.setattr("halovae.cli.demo.can_build", lambda: False)
    assert cli("demo", "-o", demo) == 0
    assert TOY.stat().st_size <= 3_000_000
    assert psnr(read_frames(demo / "output.mp4"), read_frames(demo / "input.mp4")) > 22
    assert Image.open(demo / "demo.png").width > 1000


def test_a_clip_comes_back_at_its_own_length_size_and_rate(tmp_path):
    toy = tmp_path / "a b\u00fcndle"
    assert cli("export", TOY, "-o", toy, "--dtype", "float32") == 0
    make_clip(tmp_path / "in.mp4", 11, (45, 70), Fraction(30000, 1001))
    assert cli("encode", toy, tmp_path / "in.mp4", "-o", tmp_path / "z.safetensors") == 0
    assert load_file(tmp_path / "z.safetensors")["latents"].shape == (1, 16, 4, 6, 9)
    assert cli("decode", toy, tmp_path / "z.safetensors", "-o", tmp_path / "out.mp4", "--tiles", 2) == 0
    before, after = read_clip(tmp_path / "in.mp4")[0], read_clip(tmp_path / "out.mp4")[0]
    source, result = read_frames(tmp_path / "in.mp4"), read_frames(tmp_path / "out.mp4")
    assert after == before and result.shape == (11, 45, 70, 3)
    assert psnr(result[-1], source[-1]) > 20


def test_a_picture_matches_the_eager_model(model, bundle, tmp_path):
    make_clip(tmp_path / "in.png", 1, (24, 40))
    assert cli("encode", bundle, tmp_path / "in.png", "-o", tmp_path / "z.safetensors") == 0
    latents = load_file(tmp_path / "z.safetensors")["latents"]
    assert (
        error(latents, model.encode(read_frames(tmp_path / "in.png").permute(3, 0, 1, 2)[None] * 2 - 1)[:, :4]) < 1e-4
    )
    assert cli("decode", bundle, tmp_path / "z.safetensors", "-o", tmp_path / "out.png") == 0
    expected = ((model.decode(latents)[0] + 1) / 2).clamp(0, 1).permute(1, 2, 3, 0)
    assert (read_frames(tmp_path / "out.png") - expected).abs().max() < 0.51 / 255


def test_export_prints_its_dtype_and_inspect_counts_the_work(tmp_path, capsys):
    assert cli("export", TINY, "-o", tmp_path / "b", "--parts", "decoder", "--no-rewrite", "all") == 0
    assert "in float16, with rewrites: none" in capsys.readouterr().err
    assert cli("inspect", tmp_path / "b", "--size", "64x32", "--gpus", 2, "--json") == 0
    ((name, part),) = json.loads(capsys.readouterr().out)["parts"].items()
    assert name == "decoder" and part["conv_multiplications"] == part["conv_multiplications_before"]
    assert part["exchanges"] == 35 and part["bytes_sent"] > 0
    assert cli("inspect", tmp_path / "b") == 0
    assert "predicted peak" in capsys.readouterr().out


def test_bench_times_every_stage(exported, capsys, monkeypatch):
    """With a clock that ticks once each time that it is read, a stage takes as many seconds as it has calls."""
    path, ticks = exported(parts=("decoder",)), itertools.count()
    monkeypatch.setattr("halovae.runtime.execution.tracing.synchronized_clock", lambda _: next(ticks))
    flags = ("--size", "16x16", "--frames", 5, "--tiles", 2)
    assert cli("bench", path, *flags, "--json") == 0
    figures = json.loads(capsys.readouterr().out)
    measured, part = figures["parts"]["decoder"], Bundle(path).part("decoder")
    stages = [part.stages[run.stage] for program in part.programs[:2] for run in program.runs] * 2  # for each band
    assert measured["stage_seconds"] == Counter(stage.title for stage in stages)
    one_band = {"h": 1, "w": 2, "full": 2, "n": 1}
    counts = [size for stage in stages for size in (stage.conv_multiplications, stage.matmul_multiplications)]
    flop = 2 * sum(evaluate(size, one_band) for size in counts)
    assert measured["flops"] * measured["warm_seconds"] == pytest.approx(flop)
    assert measured["frames_per_second"] * measured["warm_seconds"] == pytest.approx(5)
    assert measured["arrangement"] == "2 tiles, all resident" and measured["copy_seconds"] > 0

    printed = bench.render(figures)
    assert all(word in printed for word in ("first call", "frames/s", "GFLOP/s", "peak memory"))
    assert f"stages {len(stages):.3f} s" in printed and f"s  {next(iter(measured['stage_seconds']))}" in printed


def test_bench_on_two_ranks(few_layers_bundle, capsys, monkeypatch):
    monkeypatch.setattr(bench, "matmul_ceiling", lambda device, dtype: 1e12)
    flags = ("--size", "16x8", "--frames", 1, "--gpus", 2, "--device", "cpu", "--backend", "torch", "--json")
    assert cli("bench", few_layers_bundle(), *flags) == 0
    figures = json.loads(capsys.readouterr().out)
    assert figures["ranks"] == 2 and all(part["exchange_seconds"] for part in figures["parts"].values())


@pytest.mark.exhaustive
def test_under_torchrun_only_rank_0_reads_the_input(few_layers, few_layers_bundle, tmp_path):
    z = noise(1, 4, 3, 4, 2) / 4
    torch.save(z, tmp_path / "z0.pt")  # and there is no z1.pt
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    line = '"$0" -m halovae decode "$1" "$2/z$RANK.pt" -o "$2/out" --device=cpu --backend=torch --latent-space=vae'
    words = ["--no-python", "sh", "-c", line, sys.executable, few_layers_bundle(), tmp_path]
    subprocess.run([sys.executable, *torchrun, *words], check=True, timeout=180)
    expected = (few_layers.decode(z)[0].permute(1, 2, 3, 0).clamp(-1, 1) + 1) / 2
    assert (read_frames(tmp_path / "out") - expected).abs().max() <= 1 / 255


def test_doctor_says_why_a_backend_cannot_run(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    assert cli("doctor") == 0
    printed = capsys.readouterr().out
    assert "[tensorrt] extra" in printed and "ready on cpu" in printed


@pytest.mark.exhaustive
def test_the_triton_backend_in_tritons_own_interpreter(few_layers, few_layers_bundle, tmp_path):
    z = noise(1, 4, 2, 2, 3) / 4
    torch.save(z, tmp_path / "z.pt")
    words = ["decode", few_layers_bundle(), tmp_path / "z.pt", "-o", tmp_path / "out", "--latent-space", "vae"]
    command = [sys.executable, "-m", "halovae", *words, "--backend", "triton", "--device", "cpu"]
    subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)
    expected = (few_layers.decode(z)[0].permute(1, 2, 3, 0).clamp(-1, 1) + 1) / 2
    assert (read_frames(tmp_path / "out") - expected).abs().max() <= 1 / 255


def test_help_has_examples_and_does_not_import_torch():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "halovae", "--help"], capture_output=True, text=True
    )
    assert "halovae demo" in done.stdout and "argparse" in done.stderr and " torch" not in done.stderr


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        ("decode {tmp}/nothing {tmp}/z.npy -o {tmp}/out.mp4", 3, "does not exist"),
        ("decode {bundle} {tmp}/missing.npy -o {tmp}/out.mp4", 3, "cannot read"),
        ("decode {bundle} {tmp}/z.npy -o {tmp}/out.xyz --latent-space vae", 8, "xyz"),
        ("decode {bundle} {tmp}/z.npy -o {tmp}/out.mp4 --backend tensorrt-rtx --device cpu", 4, "needs a CUDA device"),
        ("decode {bundle} {tmp}/z.npy -o {tmp}/out.mp4 --device cuda:99", 3, "no device cuda:99"),
        ("decode {bundle} {tmp}/z.npy -o {tmp}/out.mp4 --gpus 99", 3, "add --device cpu"),
        ("decode {bundle} {tmp}/z.npy -o {tmp}/out.mp4 --latent-space vae --memory 1KiB", 5, "needs at least"),
        ("decode {bundle} {tmp}/z.npy -o {tmp}/out.mp4", 3, "give --latent-space diffusion if"),
        ("encode {bundle} {tmp}/z.npy -o {tmp}/out.safetensors", 3, "z.npy"),
        ("export {tmp}/z.npy -o {tmp}/out", 3, "not a checkpoint"),
        (f"export {TINY} -o {{tmp}}/out --no-rewrite winograd", 3, "winograd-4"),
    ],
)
def test_a_users_error_is_one_line_and_leaves_nothing(bundle, tmp_path, capsys, words, code, message):
    np.save(tmp_path / "z.npy", np.zeros((1, 4, 2, 2, 2), np.float32))
    assert cli(*(word.format(tmp=tmp_path, bundle=bundle) for word in words.split()), "--quiet") == code
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("halovae: error: ") and message in line
    assert [path.name for path in tmp_path.iterdir()] == ["z.npy"]


@pytest.mark.parametrize(("words", "code"), [(["inspect", "nowhere"], 3), (["export", TINY, "-o", TINY], 8)])
def test_verbose_adds_a_traceback_and_keeps_the_exit_code(words, code, capsys):
    assert cli(*words, "-v") == code
    assert "Traceback" in capsys.readouterr().err


@pytest.mark.parametrize("package", ["sympy", slow("onnx"), slow("filelock"), slow("einops"), slow("huggingface_hub")])
def test_export_names_the_extra_that_it_lacks(package, tmp_path):
    code = f"import sys; sys.modules[{package!r}] = None; from halovae.cli import main; sys.exit(main(sys.argv[1:]))"
    words = ["export", "owner/vae" if package == "huggingface_hub" else TINY, "-o", tmp_path]
    done = subprocess.run([sys.executable, "-c", code, *words], capture_output=True, text=True)
    assert done.returncode == 3 and f"needs the package {package}; install" in done.stderr, done.stderr


def test_no_command_writes_over_an_input(bundle, tmp_path, capsys):
    picture, latents, clip = tmp_path / "picture.npy", tmp_path / "latents.png", tmp_path / "clip.mkv"
    Image.new("RGB", (8, 8)).save(picture, "PNG")
    assert cli("encode", bundle, picture, "-o", tmp_path / "z.safetensors") == 0
    os.link(tmp_path / "z.safetensors", latents)
    write_clip(clip, np.zeros((2, 16, 16, 3), np.float32), Fraction(24))
    (tmp_path / "link.mkv").symlink_to(clip)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for words in (
        ["encode", bundle, picture, "-o", picture],
        ["decode", bundle, tmp_path / "z.safetensors", "-o", latents],
        ["decode", bundle, latents, "-o", tmp_path / "link.mkv", "--audio-from", clip],
    ):
        assert cli(*words) == 8 and "it is the input" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_the_demo_and_a_report_replace_only_their_own_files(bundle, tmp_path):
    for name in ("input.mp4", "index.html"):
        (tmp_path / name).write_text("mine")
    validate = ["validate", bundle, "--checkpoint", TINY, "--size=8x8", "--frames=1", "--report"]
    assert cli("demo", "-o", tmp_path) == cli(*validate, tmp_path) == 8
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine", "mine"]
    assert cli(*validate, tmp_path / "report") == cli(*validate, tmp_path / "report") == 0
