"""`halovae bench`: how fast a bundle runs here, and where the time goes."""

import os
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from halovae._util.devices import full_precision
from halovae._util.quantities import format_bytes
from halovae.bundle.folder import Bundle
from halovae.bundle.manifest import Part, evaluate
from halovae.bundle.traits import PartName
from halovae.runtime.execution.tracing import Step
from halovae.runtime.vae import VAE, load
from halovae.tools.measuring import Workload, peak_memory, run_part, seconds, title_of_workload

_REPEATS = 3


def measure(
    bundle: str | os.PathLike[str], size: tuple[int, int] | None, frames: int | None, **options: Any
) -> dict[str, Any]:
    """Returns the figures of this rank, which any others must follow. The options are those of `load`."""
    with load(bundle, **options) as vae:
        manifest = Bundle(bundle).manifest
        workload = Workload(manifest, vae.device, size, frames)
        parts = {name: _measure_part(vae, name, part, workload) for name, part in manifest.parts.items()}
    flops = matmul_ceiling(vae.device, vae.dtype)
    return {**workload.describe(), "backend": vae.backend, "ranks": vae.ranks, "matmul_flops": flops, "parts": parts}


def matmul_ceiling(device: torch.device, dtype: torch.dtype) -> float:
    """Returns the FLOP/s of a large matrix product. A CPU is measured in float32, which its backends compute in."""
    side = 8192
    if device.type == "cpu":
        side, dtype = 2048, torch.float32
    matrix = torch.randn(side, side, device=device, dtype=dtype)
    with full_precision():
        fastest = min(seconds(lambda: matrix @ matrix, device) for _ in range(6))
    return 2 * side**3 / fastest


def _profile(vae: VAE, part: Part, run: Callable[[], object]) -> tuple[dict[str, Counter[Any]], int]:
    """Traces a call. Returns the seconds of its steps by kind and title, and its floating-point operations."""
    spent: dict[str, Any] = defaultdict(Counter)
    flop = 0

    def add(step: Step) -> None:
        nonlocal flop
        spent[step.kind][step.title] += step.seconds
        if step.call is not None:
            stage = part.stages[step.call.stage]
            for multiplications in (stage.conv_multiplications, stage.matmul_multiplications):
                flop += 2 * evaluate(multiplications, step.call.sizes)

    with vae.trace(add):
        run()
    return spent, flop


def _measure_part(vae: VAE, name: PartName, part: Part, workload: Workload) -> dict[str, Any]:
    run = partial(run_part, vae, name, workload.input(name).to(vae.device))
    vae.release()
    with peak_memory(vae.device) as growth:
        first_seconds = seconds(run, vae.device)
        peak_bytes = growth()
    warm_seconds = statistics.median(seconds(run, vae.device) for _ in range(_REPEATS))
    spent, flop = _profile(vae, part, run)

    plan = vae.last_plan
    assert plan is not None
    return {
        "arrangement": plan.arrangement,
        "first_seconds": first_seconds,
        "warm_seconds": warm_seconds,
        "frames_per_second": workload.frames / warm_seconds,
        "peak_bytes": peak_bytes,
        "predicted_bytes": plan.device_bytes,
        "flops": flop / warm_seconds,
        "stage_seconds": dict(spent["stage"].most_common()),
        "exchange_seconds": dict(spent["exchange"].most_common()),
        "copy_seconds": spent["copy"].total(),
    }


def render(figures: dict[str, Any]) -> str:
    lines = [f"{title_of_workload(figures)}, on {figures['backend']}, {figures['ranks']} x {figures['hardware']}"]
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
        lines += _render_slowest("stages", part["stage_seconds"], count=8)
        lines += _render_slowest("exchanges", part["exchange_seconds"], count=3)
    return "\n".join(lines)


def _render_slowest(name: str, seconds_by_title: dict[str, float], count: int) -> list[str]:
    if not seconds_by_title:
        return []
    slowest = list(seconds_by_title.items())[:count]
    heading = f"  {name} {sum(seconds_by_title.values()):.3f} s, the slowest:"
    return [heading, *(f"    {spent:8.3f} s  {title}" for title, spent in slowest)]
