"""Measured memory on the CPU. Every measurement has a fresh process.

planner     the process's growth, beside the planner's prediction
eager       growth above the weights, beside eager PyTorch run in chunks
length      encode and decode of a long file of uneven rate, beside a short one
delay       the same for a decode of LTX-2.3, whose decoder looks ahead
timestamps  what those of a million frames take, in a latent file and while it is written
"""

import argparse
import importlib
import multiprocessing
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file

import halovae
from benchmarks.arms import Case, eager
from halovae.bundle.traits import PartName
from halovae.demo import TOY
from halovae.demo.scenes import scenes
from halovae.io.latents import FORMAT, Provenance, write_latents
from halovae.io.media import write_clip
from halovae.io.timing import Clock
from halovae.tools.inspect import describe
from halovae.tools.measuring import peak_memory

CPU, MIB = torch.device("cpu"), 2**20
PLANNER_CASES: list[tuple[str, PartName, int, tuple[int, int], int]] = [
    ("seedvr2", "decoder", 9, (128, 128), 1),
    ("seedvr2", "decoder", 9, (128, 192), 4),
    ("seedvr2", "encoder", 9, (128, 192), 2),
    ("wan2.1", "decoder", 9, (192, 192), 1),
    ("wan2.1", "decoder", 9, (256, 192), 3),
    ("wan2.1", "encoder", 9, (256, 192), 1),
    ("flux", "decoder", 1, (512, 512), 1),
    ("flux", "decoder", 1, (512, 384), 4),
]


def fresh(function: Callable[..., Any], *args: Any) -> Any:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, args)


def run_ours(bundle: Path, frames: int, size: tuple[int, int], tiles: int) -> tuple[int, int]:
    """Returns the process's growth, and the planner's prediction of it."""
    importlib.import_module("onnxruntime")  # before the measurement starts
    with peak_memory(CPU) as growth, halovae.load(bundle, backend="onnxruntime", device="cpu", tiles=tiles) as vae:
        vae.warmup(size, frames=frames)
        assert vae.last_plan is not None
        return growth(), vae.last_plan.device_bytes


def run_eager(case: Case) -> int:
    run = eager(case, chunked=case.models()[1] is None)  # diffusers works in chunks by itself
    with torch.no_grad(), peak_memory(CPU) as growth:
        run()
        return growth()


def planner(folder: Path) -> None:
    print("| Case | Tiles | Process, MiB | Predicted | Ratio |\n|---|---|---|---|---|")
    for model, part, frames, size, tiles in PLANNER_CASES:
        bundle = Case(model, part, frames, size, "cpu", "float32", folder).bundle()
        growth, predicted = fresh(run_ours, bundle, frames, size, tiles)
        figures = f"{growth / MIB:.0f} | {predicted / MIB:.0f} | {growth / predicted:.2f}"
        print(f"| {model} {part} {frames}x{size[0]}x{size[1]} | {tiles} | {figures} |", flush=True)


def against_eager(folder: Path) -> None:
    for model in ("seedvr2", "wan2.1"):
        case = Case(model, "decoder", 17, (256, 256), "cpu", "float32", folder)
        theirs = fresh(run_eager, case)
        growth, _ = fresh(run_ours, case.bundle(), case.frames, case.size, 8)
        planned = describe(case.bundle(), case.size, tiles=8)["parts"]["decoder"]["memory"]
        ours = growth - planned["weights"]
        shares = f"caches {planned['caches'] / MIB:.0f}, activations {planned['activations'] / MIB:.0f}"
        print(
            f"{model}: eager {theirs / MIB:.0f} MiB; 8 tiles {ours / MIB:.0f} MiB ({shares}): {ours / theirs:.0%}",
            flush=True,
        )


def length(folder: Path) -> None:
    bundle = halovae.export(TOY, folder / "toy", dtype="float32")
    clip = (scenes(1, 50, (64, 96), torch.Generator().manual_seed(0))[0].permute(1, 2, 3, 0).numpy() + 1) / 2
    for frames in (101, 1001, 10_001):
        video, latents = folder / f"{frames}.mp4", folder / f"{frames}.safetensors"
        times = np.cumsum([0, *(40_000 if index % 3 else 55_000 for index in range(frames))])
        pictures = (clip[index % len(clip)] for index in range(frames))
        write_clip(video, pictures, Fraction(24), timestamps=times)
        for command, source, out in (("encode", video, latents), ("decode", latents, folder / "out.mp4")):
            measure_command(f"{command} of {frames} frames", command, bundle, source, "-o", out)


def timestamps(folder: Path) -> None:
    frames, path = 1_000_000, folder / "times.safetensors"
    tracemalloc.start()
    clock = Clock()
    for index in range(frames):
        clock.add(Fraction(index + index // 7, 30), Fraction(1, 30))
    timing = clock.finish([Fraction(30)])
    provenance = Provenance(FORMAT, "vae", "toy", frames, 8, 8, (30, 1))
    write_latents(path, [torch.zeros(1, 1, 1, 1, 1)], lambda: provenance, False, timestamps=lambda: timing.timestamps)
    _, peak = tracemalloc.get_traced_memory()
    print(f"{frames} frames: {path.stat().st_size} bytes in the file, and a peak of {peak} in memory")


def delay(folder: Path) -> None:
    for frames in (249, 1001):
        case = Case("ltx2.3", "decoder", frames, (256, 256), "cpu", "float32", folder)
        latents = folder / f"{frames}.safetensors"
        save_file({"latents": case.input()}, latents)
        arguments = (case.bundle(), latents, "-o", folder / "out.mp4", "--latent-space=vae")
        measure_command(f"decode of {frames} frames", "decode", *arguments)


def measure_command(title: str, *arguments: str | Path) -> None:
    started = time.perf_counter()
    peak = watch(subprocess.Popen([sys.executable, "-m", "halovae", *arguments, "-q", "--device=cpu"]))
    print(f"{title}: {peak / MIB:.0f} MiB, {time.perf_counter() - started:.1f} s", flush=True)


def watch(child: "subprocess.Popen[bytes]") -> int:
    """The child's own high-water mark. Its rusage would start from this process's."""
    peak = 0
    while child.poll() is None:
        marks = [line for line in Path(f"/proc/{child.pid}/status").read_text().splitlines() if "VmHWM" in line]
        peak = int(marks[0].split()[1]) * 1024 if marks else peak
        time.sleep(0.05)
    if child.returncode:
        sys.exit(child.returncode)
    return peak


if __name__ == "__main__":
    measurements = {
        "planner": planner,
        "eager": against_eager,
        "length": length,
        "delay": delay,
        "timestamps": timestamps,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=measurements)
    parser.add_argument("--keep", type=Path, help="a folder in which to keep exports, and to find them next time")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        measurements[args.what](args.keep or Path(temporary))
