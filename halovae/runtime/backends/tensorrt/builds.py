"""Finds the builds of a bundle that can run here, and chooses the one that serves a size."""

import logging
from collections.abc import Sequence

from halovae.bundle.engine_records import Build, build_command, read_builds
from halovae.bundle.folder import Bundle
from halovae.bundle.traits import PartName
from halovae.errors import BackendError, BundleError
from halovae.runtime.planning.geometry import Geometry

log = logging.getLogger("halovae")


def usable_builds(bundle: Bundle, backend: str, version: str, gpu: str) -> list[Build]:
    """Returns the intact builds for this version of TensorRT and this GPU. Raises BackendError if there are none.

    The engines' files are checked now and not on first use, while there is still time to choose another backend.
    """
    usable, damage_reports = [], []
    for build in _matching_builds(bundle, backend, version, gpu):
        try:
            _verify_engines(bundle, build)
        except BundleError as error:
            damage_reports.append(str(error))
        else:
            usable.append(build)
    if not usable:
        raise BackendError(damage_reports[0])
    for report in damage_reports:
        log.warning("passing over a build: %s", report)
    return usable


def best_build(builds: Sequence[Build], part: PartName, geometry: Geometry) -> Build | None:
    """Returns the build that suits a size best, or None if the size is beyond all of them.

    The best is tuned for the nearest number of GPUs. Among equals, it is the one for the smallest frames.
    """

    def mismatch(build: Build) -> tuple[int, int]:
        limits = build.limits[part]
        return abs(build.gpus - geometry.ranks), limits.full * limits.across

    large_enough = [build for build in builds if _covers(build, part, geometry)]
    return min(large_enough, key=mismatch, default=None)


def _matching_builds(bundle: Bundle, backend: str, version: str, gpu: str) -> list[Build]:
    """Returns the builds for this version and GPU, intact or not. Raises BackendError if there are none."""
    try:
        builds = read_builds(bundle, backend)
    except BundleError as error:
        raise BackendError(str(error)) from error
    if not builds:
        raise BackendError(f"{bundle.quoted} has no {backend} engines; run {build_command(bundle, backend)}")
    matching = [build for build in builds if build.version == version and build.gpu in (None, gpu)]
    if not matching:
        other = builds[0]
        other_gpu = "any GPU" if other.gpu is None else other.gpu
        raise BackendError(
            f"the engines were built with {backend} {other.version} for {other_gpu}, "
            f"and this is {version} on {gpu}; run {other.command(bundle)}"
        )
    return matching


def _verify_engines(bundle: Bundle, build: Build) -> None:
    remedy = f"run {build.command(bundle)}"
    for engines in build.engines.values():
        for engine in engines.values():
            bundle.verified(engine.path, engine.sha256, remedy)


def _covers(build: Build, part: PartName, geometry: Geometry) -> bool:
    if part not in build.limits:
        return False
    limits = build.limits[part]
    return geometry.full <= limits.full and geometry.across <= limits.across and geometry.batch <= limits.batch
