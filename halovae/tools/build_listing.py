"""The part of `halovae inspect` that lists a bundle's builds."""

from pathlib import Path
from typing import Any

from halovae._util.units import format_bytes
from halovae.bundle.engine_records import Build
from halovae.bundle.folder import Bundle
from halovae.runtime.backends.tensorrt.builds import covers
from halovae.runtime.planning.division import Geometry


def title_of(build: Build) -> str:
    height, width = build.max_size
    return f"{build.backend} {build.version}, {height}x{width} on {build.gpus} x {build.target}"


def describe_build(bundle: Bundle, record: Path, build: Build, geometry: Geometry) -> dict[str, Any]:
    """Builds may share engines, and each counts the bytes of all that it lists."""
    manifest = bundle.manifest
    listed = {bundle.path / engine.path for engines in build.engines.values() for engine in engines.values()}
    problem = None
    if not build.fits(manifest):
        problem = "for an earlier export"
    elif not all((bundle.path / engine.path).is_file() for engine in build.engines_for(manifest)):
        problem = "some engines are missing"
    return {
        "title": title_of(build),
        "record": record.relative_to(bundle.path).as_posix(),
        "command": build.command(bundle).strip("`"),
        "disk_bytes": sum(path.stat().st_size for path in listed if path.is_file()),
        "problem": problem,
        "covers_size": problem is None and all(covers(build, part, geometry) for part in manifest.parts),
    }


def render_builds(builds: list[dict[str, Any]], size: tuple[int, int]) -> list[str]:
    if not builds:
        return ["engines: none"]
    height, width = size
    count = sum(build["covers_size"] for build in builds)
    verdict = {0: "no build covers", 1: "1 build covers"}.get(count, f"{count} builds cover")
    lines = [f"engines: {verdict} {height}x{width}"]
    for build in builds:
        state = build["problem"] or ("covers it" if build["covers_size"] else "too small")
        lines.append(f"  {build['title']}: {format_bytes(build['disk_bytes'])} on disk, {state}")
        lines.append(f"    {build['record']}")
    return lines
