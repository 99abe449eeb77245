"""`halovae inspect`: a bundle's work, exchanges and memory, without running it."""

import os
from typing import Any

from halovae._util.units import format_bytes
from halovae.bundle.engine_records import read_builds
from halovae.bundle.folder import Bundle
from halovae.bundle.manifest import Exchange, Run
from halovae.bundle.sizes import evaluate
from halovae.runtime.backends.names import TENSORRT_MODULES
from halovae.runtime.backends.triton.backend import require_fused_operators
from halovae.runtime.planning.division import plan_for
from halovae.runtime.planning.footprint import UNFUSED, Footprint, SharedWeights
from halovae.runtime.planning.instructions import Send
from halovae.runtime.planning.planner import Plan

DEFAULT_SIZE = (720, 1280)
_MEMORY = ("weights", "caches", "activations", "scratch", "attention", "frames", "device", "host")


def describe(
    path: str | os.PathLike[str],
    size: tuple[int, int] | None = None,
    gpus: int = 1,
    tiles: int | None = None,
    memory: int | None = None,
    strategy: str = "exact",
    backend: str | None = None,
) -> dict[str, Any]:
    bundle, size = Bundle(path), size or DEFAULT_SIZE
    manifest = bundle.manifest
    builds = [build for backend in TENSORRT_MODULES for build in read_builds(bundle, backend)]
    footprint = _footprint(bundle, backend)
    return {
        "vae": manifest.traits.title,
        "family": manifest.family,
        "dtype": manifest.dtype,
        "format": manifest.format,
        "layout": manifest.layout,
        "checkpoint": manifest.checkpoint.hub_id or manifest.checkpoint.sha256,
        "rewrites": manifest.rewrites,
        "engines": [
            f"{b.backend} {b.version}, {b.max_size[0]}x{b.max_size[1]} on {b.gpus} x {b.gpu or 'any GPU'}"
            for b in builds
        ],
        "size": size,
        "gpus": gpus,
        "backend": backend,
        "parts": {
            part: _part(plan_for(manifest, part, size, gpus, tiles, memory, strategy, footprint))
            for part in manifest.parts
        },
    }


def _footprint(bundle: Bundle, backend: str | None) -> Footprint:
    if backend == "triton":
        from halovae.runtime.backends.triton.footprint import FusedFootprint

        require_fused_operators(bundle)
        return FusedFootprint(bundle)
    return SharedWeights(bundle) if backend == "torch" else UNFUSED


def _part(plan: Plan) -> dict[str, Any]:
    """Multiplications are those of one chunk of the whole frame, or of one batch of jobs."""
    geometry, program = plan.job.geometry, plan.programs[-1]
    sizes = geometry.sizes(plan.manifest, geometry.full)
    stages = [plan.stages[step.stage] for step in program.steps if isinstance(step, Run)]
    exchanges = sum(isinstance(step, Exchange) for step in program.steps)
    sends = [step for step in plan.schedules[-1] if isinstance(step, Send)]
    return {
        "programs": [each.name for each in plan.programs],
        "stages": len(plan.stages),
        "chunk_frames": program.frames,
        "conv_multiplications_before": evaluate(plan.part.plain_multiplications, sizes),
        "conv_multiplications": sum(evaluate(stage.conv_multiplications, sizes) for stage in stages),
        "matmul_multiplications": sum(evaluate(stage.matmul_multiplications, sizes) for stage in stages),
        "exchanges": exchanges,
        "rounds": exchanges + 2,  # with the agreement, and the gathering of the result
        "bytes_sent": sum(buffer.nbytes for send in sends for _, buffer in send.sends),
        "arrangement": str(plan.arrangement),
        "memory": {name: getattr(plan, name) for name in _MEMORY},
    }


def render(facts: dict[str, Any]) -> str:
    lines = [
        f"{facts['vae']} in {facts['dtype']}, format {facts['format']}, from {facts['checkpoint']}",
        f"rewrites: {', '.join(facts['rewrites']) or 'none'}",
        f"engines: {'; '.join(facts['engines']) or 'none'}",
        f"memory: as counted for {facts['backend'] or 'a backend that fuses nothing; see --backend'}",
    ]
    for name, part in facts["parts"].items():
        before, after = part["conv_multiplications_before"], part["conv_multiplications"]
        memory = {key: format_bytes(value) for key, value in part["memory"].items()}
        lines += [
            "",
            f"{name} at {facts['size'][0]}x{facts['size'][1]} on {facts['gpus']} GPU{'s' * (facts['gpus'] > 1)}",
            f"  programs         {', '.join(part['programs'])}; {part['stages']} stages",
            f"  last program     {part['chunk_frames'][0]} frames in, {part['chunk_frames'][1]} out",
            f"  multiplications  {before / 1e9:,.1f} G in convolutions, rewritten to {after / 1e9:,.1f} G "
            f"({before / max(after, 1):.2f}x fewer); {part['matmul_multiplications'] / 1e9:,.1f} G in matrix products",
            f"  exchanges        {part['exchanges']} ({part['rounds']} rounds in all); "
            f"the tallest rank sends {format_bytes(part['bytes_sent'])} in them",
            f"  arrangement      {part['arrangement']}",
            f"  predicted peak   {memory['device']} on each device, {memory['host']} pinned on the host",
            *(f"    {key:<13}  {memory[key]}" for key in ("weights", "caches", "activations", "frames")),
            f"    scratch        {memory['scratch']}"
            + f", of which attention needs {memory['attention']}" * bool(part["memory"]["attention"]),
        ]
    return "\n".join(lines)
