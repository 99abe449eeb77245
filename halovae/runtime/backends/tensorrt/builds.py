"""Finds the builds of a bundle that can run here, and chooses the one that serves a size."""

import logging
from collections.abc import Sequence

from halovae.bundle.engine_records import Build, build_command, read_builds
from halovae.bundle.folder import Bundle
from halovae.bundle.traits import PartName
from halovae.errors import BackendError, BundleError, InputError
from halovae.runtime.backends.tensorrt.library import Gpu
from halovae.runtime.backends.tensorrt.runtime import EngineRuntime
from halovae.runtime.planning.division import Geometry

log = logging.getLogger("halovae")


class BeyondEnginesError(InputError):
    """No build takes frames of this size."""


def usable_builds(bundle: Bundle, backend: str, runtime: EngineRuntime, gpu: Gpu) -> list[Build]:
    """Returns the intact builds that can run here, portable ones last. Raises BackendError if there are none.

    The engines' files are checked now and not on first use, while there is still time to choose another backend.
    """
    usable, refusals = [], []
    for build in _matching_builds(bundle, backend, runtime.trt.__version__, gpu):
        engines, remedy = build.engines_for(bundle.manifest), f"run {build.command(bundle)}"
        try:
            paths = [bundle.verified(engine.path, engine.sha256, remedy) for engine in engines]
            runtime.check_engines(paths, build.command(bundle, portable=False))
        except (BundleError, BackendError) as error:
            refusals.append(str(error))
        else:
            usable.append(build)
    if not usable:
        raise BackendError(refusals[0])
    for refusal in refusals:
        log.warning("passing over a build: %s", refusal)
    return sorted(usable, key=lambda build: build.gpu is None)


def best_build(builds: Sequence[Build], part: PartName, geometry: Geometry) -> Build | None:
    """Returns the build that suits a size best, or None if the size is beyond all of them.

    The best is tuned for the nearest number of GPUs. Among equals, it is the one for the smallest frames.
    """

    def mismatch(build: Build) -> tuple[int, int]:
        limits = build.limits[part]
        return abs(build.gpus - geometry.ranks), limits.full * limits.across

    large_enough = [build for build in builds if covers(build, part, geometry)]
    return min(large_enough, key=mismatch, default=None)


def covers(build: Build, part: PartName, geometry: Geometry) -> bool:
    """Whether the engines take frames of this size. The planner keeps the bands and the batch within their limits."""
    limits = build.limits[part]
    return geometry.full <= limits.full and geometry.across <= limits.across


def _matching_builds(bundle: Bundle, backend: str, version: str, gpu: Gpu) -> list[Build]:
    """Returns the builds for this export, version and GPU, intact or not. Raises BackendError if there are none."""
    try:
        builds = read_builds(bundle, backend)
    except BundleError as error:
        raise BackendError(str(error)) from error
    if not builds:
        raise BackendError(f"{bundle.quoted} has no {backend} engines; run {build_command(bundle, backend)}")
    current = [build for build in builds if build.fits(bundle.manifest)]
    if not current:
        raise BackendError(f"the engines were built for an earlier export; run {_command_here(bundle, builds[0], gpu)}")
    matching = [build for build in current if build.version == version and _runs_on(build, gpu)]
    if not matching:
        other = current[0]
        raise BackendError(
            f"the engines were built with {backend} {other.version} for {other.target}, "
            f"and this is {version} on {gpu}; run {_command_here(bundle, other, gpu)}"
        )
    return matching


def _runs_on(build: Build, gpu: Gpu) -> bool:
    if build.gpu is None:
        return gpu.is_ampere_or_later
    return build.gpu in (str(gpu), gpu.architecture)


def _command_here(bundle: Bundle, build: Build, gpu: Gpu) -> str:
    """Returns the command that makes a build again, so that it runs on this GPU."""
    return build.command(bundle, portable=build.portable and gpu.is_ampere_or_later)
