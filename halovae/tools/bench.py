"""`halovae bench`: how fast a bundle runs here, and where the time goes."""

import os
import statistics
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import psutil
import torch

from halovae._util.units import format_bytes
from halovae.bundle.sizes import evaluate
from halovae.bundle.traits import PartName
from halovae.runtime.backends.torch.backend import full_precision
from halovae.runtime.execution.executor import Clip, title_of
from halovae.runtime.planning.instructions import Call, Instruction
from halovae.runtime.vae import VAE, load
from halovae.tools.environment import describe_host

_REPEATS = 3


def seconds(work: Callable[[], object], device: torch.device) -> float:
    def now() -> float:
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        return time.perf_counter()

    started = now()
    work()
    return now() - started


@contextmanager
def peak_memory(device: torch.device) -> Iterator[Callable[[], int]]:
    """Yield a function that gives the growth so far: of the whole GPU's use, or of this process's resident memory."""
    process, done = psutil.Process(), threading.Event()

    def used() -> int:
        return -torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else process.memory_info().rss

    start = peak = used()

    def watch() -> None:
        nonlocal peak
        while not done.wait(0.005):
            peak = max(peak, used())

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield lambda: max(peak, used()) - start
    finally:
        done.set()
        watcher.join()


def matmul_ceiling(device: torch.device, dtype: torch.dtype) -> float:
    """FLOP/s of a large matrix product. A CPU is measured in float32, which its backends compute in."""
    side, dtype = (2048, torch.float32) if device.type == "cpu" else (8192, dtype)
    a = torch.randn(side, side, device=device, dtype=dtype)
    with full_precision():
        return 2 * side**3 / min(seconds(lambda: a @ a, device) for _ in range(6))


def measure(
    bundle: str | os.PathLike[str], size: tuple[int, int] | None, frames: int | None, **options: Any
) -> dict[str, Any] | None:
    """With a group, rank 0 gets its own figures and the others None."""
    with load(bundle, **options) as vae:
        traits = vae._manifest.traits
        size = size or ((720, 1280) if vae.device.type == "cuda" else (128, 128))
        rows, columns = traits.latent_size(size)
        latents = traits.latent_frames(frames or (17 if traits.time_stride else 1))
        parts = {part: _measure_part(vae, part, latents, rows, columns) for part in vae._manifest.parts}
    if vae._link.rank != 0:
        return None
    return {
        "vae": traits.title,
        "dtype": vae._manifest.dtype,
        "backend": vae.backend,
        "ranks": vae._link.size,
        "shape": (traits.pixel_frames(latents), rows * traits.stride, columns * traits.stride),
        **describe_host(vae.device),
        "matmul_flops": matmul_ceiling(vae.device, vae.dtype),
        "parts": parts,
    }


def _measure_part(vae: VAE, part: PartName, latents: int, rows: int, columns: int) -> dict[str, Any]:
    traits, executor = vae._manifest.traits, vae._executor
    frames, scale = traits.pixel_frames(latents), traits.input_scale(part)
    shape = (1, traits.input_channels(part), frames if part == "encoder" else latents, rows * scale, columns * scale)
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(vae.device, vae.dtype)

    def run() -> None:
        vae._whole(part, x, None)

    vae.release()
    with peak_memory(vae.device) as peak:
        first = seconds(run, vae.device)
        memory = peak()
    warm = statistics.median(seconds(run, vae.device) for _ in range(_REPEATS))

    spent: dict[str, Counter[str]] = {"stages": Counter(), "exchanges": Counter(), "copies": Counter()}
    flops = 0

    def observe(clip: Clip, instruction: Instruction, step: Callable[[], Any]) -> None:
        nonlocal flops
        title = title_of(clip.plan, instruction)
        kind = "stages" if isinstance(instruction, Call) else "exchanges" if title else "copies"
        spent[kind][title or ""] += seconds(step, vae.device)  # type: ignore[assignment]
        if isinstance(instruction, Call):
            stage, geometry = clip.plan.stages[instruction.step.stage], clip.plan.job.geometry
            sizes = geometry.sizes(vae._manifest, len(instruction.lines))
            flops += 2 * (evaluate(stage.conv_multiplications, sizes) + evaluate(stage.matmul_multiplications, sizes))

    executor.observer = observe
    try:
        run()
    finally:
        executor.observer = None
    assert executor.last_plan is not None
    return {
        "arrangement": str(executor.last_plan.arrangement),
        "first_seconds": first,
        "warm_seconds": warm,
        "frames_per_second": frames / warm,
        "peak_bytes": memory,
        "predicted_bytes": executor.last_plan.device,
        "flops": flops / warm,
        "stage_seconds": dict(spent["stages"].most_common()),
        "exchange_seconds": dict(spent["exchanges"].most_common()),
        "copy_seconds": spent["copies"].total(),
    }


def render(figures: dict[str, Any]) -> str:
    lines = [
        f"{figures['vae']} in {figures['dtype']}, {'x'.join(map(str, figures['shape']))}, on {figures['backend']}, "
        f"{figures['ranks']} x {figures['hardware']}"
    ]
    for name, part in figures["parts"].items():
        lines += [
            "",
            f"{name}: {part['arrangement']}",
            f"  first call {part['first_seconds']:.3f} s, warm {part['warm_seconds']:.3f} s "
            f"(median of {_REPEATS}), {part['frames_per_second']:.2f} frames/s",
            f"  peak memory {format_bytes(part['peak_bytes'])}, predicted {format_bytes(part['predicted_bytes'])}",
            f"  {part['flops'] / 1e9:,.0f} GFLOP/s on this rank, {part['flops'] / figures['matmul_flops']:.0%} of a "
            f"matrix product's {figures['matmul_flops'] / 1e9:,.0f}",
            f"  timed one by one: copies and merges {part['copy_seconds']:.3f} s",
        ]
        for kind, shown in (("stage", 8), ("exchange", 3)):
            times = part[f"{kind}_seconds"]
            lines += [f"  {kind}s {sum(times.values()):.3f} s, the slowest:"] * bool(times)
            lines += [f"    {spent:8.3f} s  {title}" for title, spent in list(times.items())[:shown]]
    return "\n".join(lines)
