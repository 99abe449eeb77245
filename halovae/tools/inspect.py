"""`halovae inspect`: a bundle's work, exchanges, memory and builds, without running it."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

from halovae._util.quantities import format_bytes
from halovae.bundle.dtypes import describe_dtypes
from halovae.bundle.engine_records import Build, builds_by_path
from halovae.bundle.folder import Bundle
from halovae.bundle.manifest import Exchange, Manifest, evaluate
from halovae.runtime.backends.choice import offline_backend
from halovae.runtime.backends.names import TENSORRT_MODULES
from halovae.runtime.backends.tensorrt.builds import best_build, covers
from halovae.runtime.planning.division import Division, Geometry
from halovae.runtime.planning.footprint import UNFUSED, RecordedScratch
from halovae.runtime.planning.instructions import Communicate
from halovae.runtime.planning.plan import RankPlan
from halovae.runtime.planning.planner import plan_offline

DEFAULT_SIZE = (720, 1280)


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
    division = Division(manifest, strategy, gpus, tiles)
    geometry = division.busiest_geometry(manifest.traits.latent_size(size))
    builds = builds_by_path(bundle)
    counted_build = _build_to_count(manifest, builds.values(), backend, geometry)

    parts = {}
    for part in manifest.parts:
        footprint, joined = (UNFUSED, None) if backend is None else offline_backend(backend, bundle, part, memory)
        limits = None
        if counted_build is not None:
            footprint, limits = RecordedScratch.of(counted_build, manifest, part), counted_build.limits[part]
        parts[part] = _describe_plan(plan_offline(division, part, size, memory, footprint, limits, joined))
    return {
        "vae": manifest.traits.title,
        "family": manifest.family,
        "dtype": manifest.dtype,
        "dtypes": manifest.dtypes,
        "format": manifest.format,
        "layout": manifest.layout,
        "checkpoint": manifest.checkpoint.hub_id or manifest.checkpoint.sha256,
        "rewrites": manifest.rewrites,
        "engines": [_title_of(build) for build in builds.values()],
        "builds": [_describe_build(bundle, path, build, geometry) for path, build in builds.items()],
        "size": size,
        "gpus": gpus,
        "backend": backend,
        "counted_for": _counted_for(manifest, counted_build, backend),
        "parts": parts,
    }


def _build_to_count(
    manifest: Manifest, builds: Collection[Build], backend: str | None, geometry: Geometry
) -> Build | None:
    """Returns the build that a run would use, on a GPU that all of the bundle's builds suit."""
    any_part = next(iter(manifest.parts))  # the parts of a build take the same frames
    for name in TENSORRT_MODULES:
        candidates = [build for build in builds if build.backend == name and build.fits(manifest)]
        if backend in (None, name) and (best := best_build(candidates, any_part, geometry)):
            return best
    return None


def _counted_for(manifest: Manifest, build: Build | None, backend: str | None) -> str:
    if build is not None:
        if all(engine.scratch is None for engine in build.engines_for(manifest)):
            return "a backend that fuses nothing, since the build does not record its scratch"
        return f"the engines of {_title_of(build)}"
    if backend in TENSORRT_MODULES:
        return f"a backend that fuses nothing, since no {backend} build covers this size"
    return "a backend that fuses nothing; see --backend" if backend is None else backend


def _describe_plan(plan: RankPlan) -> dict[str, Any]:
    """Returns the facts of a plan. Multiplications are those of one chunk of the frame, or one batch of tiles."""
    program = plan.programs[-1]
    sizes = plan.geometry.sizes(plan.manifest, plan.geometry.full)
    stages = [plan.stages[run.stage] for run in program.runs]
    exchanges = sum(isinstance(step, Exchange) and bool(step.inputs) for step in program.steps)
    communications = [step for step in plan.schedules[-1] if isinstance(step, Communicate)]
    return {
        "programs": [each.name for each in plan.programs],
        "stages": len(plan.stages),
        "chunk_frames": program.frames,
        "conv_multiplications_before": plan.request.chunk_length * evaluate(plan.part.plain_multiplications, sizes),
        "conv_multiplications": sum(evaluate(stage.conv_multiplications, sizes) for stage in stages),
        "matmul_multiplications": sum(evaluate(stage.matmul_multiplications, sizes) for stage in stages),
        "exchanges": exchanges,
        "rounds": exchanges + 2,  # with the gathering of the result, and of the verdicts
        "bytes_sent": sum(step.outgoing.buffer.nbytes for step in communications),
        "arrangement": str(plan),
        "memory": {
            "weights": plan.weight_bytes,
            "caches": plan.device_cache_bytes,
            "activations": plan.activation_bytes,
            "scratch": plan.scratch_bytes,
            "attention": plan.attention_bytes,
            "frames": plan.chunk_bytes,
            "device": plan.device_bytes,
            "host": plan.host_bytes,
        },
    }


def render(facts: dict[str, Any]) -> str:
    lines = [
        f"{facts['vae']} in {describe_dtypes(facts['dtypes'])}, format {facts['format']}, from {facts['checkpoint']}",
        f"rewrites: {', '.join(facts['rewrites']) or 'none'}",
        *_render_builds(facts["builds"], facts["size"]),
        f"memory: as counted for {facts['counted_for']}",
    ]
    height, width = facts["size"]
    gpus = "1 GPU" if facts["gpus"] == 1 else f"{facts['gpus']} GPUs"
    for name, part in facts["parts"].items():
        lines += ["", f"{name} at {height}x{width} on {gpus}", *_render_part(part)]
    return "\n".join(lines)


def _render_part(part: dict[str, Any]) -> list[str]:
    frames_in, frames_out = part["chunk_frames"]
    before, after = part["conv_multiplications_before"], part["conv_multiplications"]
    memory = {key: format_bytes(value) for key, value in part["memory"].items()}
    scratch = memory["scratch"]
    if part["memory"]["attention"]:
        scratch += f", of which attention needs {memory['attention']}"
    return [
        f"  programs         {', '.join(part['programs'])}; {part['stages']} stages",
        f"  last program     {frames_in} frames in, {frames_out} out",
        f"  multiplications  {before / 1e9:,.1f} G in convolutions, rewritten to {after / 1e9:,.1f} G "
        f"({before / max(after, 1):.2f}x fewer); {part['matmul_multiplications'] / 1e9:,.1f} G in matrix products",
        f"  exchanges        {part['exchanges']} ({part['rounds']} rounds in all); "
        f"the tallest rank sends {format_bytes(part['bytes_sent'])} in them",
        f"  arrangement      {part['arrangement']}",
        f"  predicted peak   {memory['device']} on each device, {memory['host']} pinned on the host",
        f"    weights        {memory['weights']}",
        f"    caches         {memory['caches']}",
        f"    activations    {memory['activations']}",
        f"    frames         {memory['frames']}",
        f"    scratch        {scratch}",
    ]


def _title_of(build: Build) -> str:
    height, width = build.max_size
    return f"{build.backend} {build.version}, {height}x{width} on {build.gpus} x {build.target}"


def _describe_build(bundle: Bundle, record: Path, build: Build, geometry: Geometry) -> dict[str, Any]:
    """Returns the facts of one build. Builds may share engines, and each counts the bytes of all that it lists."""
    manifest = bundle.manifest
    listed = {bundle.path / engine.path for engines in build.engines.values() for engine in engines.values()}
    problem = None
    if not build.fits(manifest):
        problem = "for an earlier export"
    elif not all((bundle.path / engine.path).is_file() for engine in build.engines_for(manifest)):
        problem = "some engines are missing"
    return {
        "title": _title_of(build),
        "record": record.relative_to(bundle.path).as_posix(),
        "command": build.command(bundle).strip("`"),
        "disk_bytes": sum(path.stat().st_size for path in listed if path.is_file()),
        "at_once": {name: limits.describe_at_once() for name, limits in build.limits.items()},
        "problem": problem,
        "covers_size": problem is None and all(covers(build, part, geometry) for part in manifest.parts),
    }


def _render_builds(builds: list[dict[str, Any]], size: tuple[int, int]) -> list[str]:
    if not builds:
        return ["engines: none"]
    height, width = size
    count = sum(build["covers_size"] for build in builds)
    verdict = {0: "no build covers", 1: "1 build covers"}.get(count, f"{count} builds cover")
    lines = [f"engines: {verdict} {height}x{width}"]
    for build in builds:
        state = build["problem"] or ("covers it" if build["covers_size"] else "too small")
        lines.append(f"  {build['title']}: {format_bytes(build['disk_bytes'])} on disk, {state}")
        lines += [f"    {part}: {words}" for part, words in build["at_once"].items() if words]
        lines.append(f"    {build['record']}")
    return lines
