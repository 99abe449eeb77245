"""`halovae bench`: how fast a bundle runs here, and where the time goes."""

import os
import statistics
from collections import defaultdict
from typing import Any

import torch

from halovae._util.devices import describe_host
from halovae._util.quantities import format_bytes
from halovae.bundle.dtypes import describe_dtypes
from halovae.bundle.folder import Bundle
from halovae.bundle.manifest import Part, evaluate
from halovae.bundle.traits import PartName
from halovae.runtime.execution.tracing import Step
from halovae.runtime.vae import VAE, load
from halovae.tools.measuring import Workload, matmul_ceiling, peak_memory, run_part, seconds

_REPEATS = 3


def measure(
    bundle: str | os.PathLike[str], size: tuple[int, int] | None, frames: int | None, **options: Any
) -> dict[str, Any]:
    """Returns the figures of this rank, which any others must follow. The options are those of `load`."""
    with load(bundle, **options) as vae:
        manifest, traits = Bundle(bundle).manifest, vae.info.traits
        workload = Workload.of(traits, vae.device, size, frames)
        parts = {name: _measure_part(vae, name, part, workload) for name, part in manifest.parts.items()}
    return {
        "vae": traits.title,
        "dtype": manifest.dtype,
        "dtypes": manifest.dtypes,
        "backend": vae.backend,
        "ranks": vae.ranks,
        "shape": workload.shape,
        **describe_host(vae.device),
        "matmul_flops": matmul_ceiling(vae.device, vae.dtype),
        "parts": parts,
    }


class _Profile:
    """Adds up the steps of a traced call."""

    def __init__(self, part: Part) -> None:
        self._stages = part.stages
        self._seconds: dict[str, dict[str | None, float]] = defaultdict(lambda: defaultdict(float))  # by kind and title
        self.flop = 0

    def add(self, step: Step) -> None:
        self._seconds[step.kind][step.title] += step.seconds
        if step.call is not None:
            stage = self._stages[step.call.stage]
            for multiplications in (stage.conv_multiplications, stage.matmul_multiplications):
                self.flop += 2 * evaluate(multiplications, step.call.sizes)

    def slowest_first(self, kind: str) -> dict[str | None, float]:
        return dict(sorted(self._seconds[kind].items(), key=lambda item: item[1], reverse=True))


def _measure_part(vae: VAE, name: PartName, part: Part, workload: Workload) -> dict[str, Any]:
    x = workload.input(name, getattr(torch, part.dtype)).to(vae.device)

    def run() -> None:
        run_part(vae, name, x)

    vae.release()
    with peak_memory(vae.device) as growth:
        first_seconds = seconds(run, vae.device)
        peak_bytes = growth()
    warm_seconds = statistics.median(seconds(run, vae.device) for _ in range(_REPEATS))
    profile = _Profile(part)
    with vae.trace(profile.add):
        run()

    plan = vae.last_plan
    assert plan is not None
    return {
        "arrangement": plan.arrangement,
        "first_seconds": first_seconds,
        "warm_seconds": warm_seconds,
        "frames_per_second": workload.shape[0] / warm_seconds,
        "peak_bytes": peak_bytes,
        "predicted_bytes": plan.device_bytes,
        "flops": profile.flop / warm_seconds,
        "stage_seconds": profile.slowest_first("stage"),
        "exchange_seconds": profile.slowest_first("exchange"),
        "copy_seconds": sum(profile.slowest_first("copy").values()),
    }


def render(figures: dict[str, Any]) -> str:
    shape = "x".join(map(str, figures["shape"]))
    lines = [
        f"{figures['vae']} in {describe_dtypes(figures['dtypes'])}, {shape}, on {figures['backend']}, "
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
        lines += _render_slowest("stages", part["stage_seconds"], count=8)
        lines += _render_slowest("exchanges", part["exchange_seconds"], count=3)
    return "\n".join(lines)


def _render_slowest(name: str, seconds_by_title: dict[str, float], count: int) -> list[str]:
    if not seconds_by_title:
        return []
    slowest = list(seconds_by_title.items())[:count]
    heading = f"  {name} {sum(seconds_by_title.values()):.3f} s, the slowest:"
    return [heading, *(f"    {spent:8.3f} s  {title}" for title, spent in slowest)]
