"""`halovae.build`, which builds each part's engines for the tallest bands that fit the budget, and records them.

The plan depends on the engines' scratch, which is known only once they are built. So the first plan rests on a guess,
the hungriest stages are built first, and the part is planned again whenever an engine needs more than the plan allows.
"""

import hashlib
import logging
import os
from collections.abc import Iterable, Sized
from typing import Annotated, Any

from msgspec import Meta, Struct

from halovae._util.arguments import Count, FrameSize, check_type, checked, converted
from halovae._util.files import exclusive, sha256, write_atomically, writing
from halovae._util.progress import progress
from halovae._util.quantities import format_bytes, parse_bytes
from halovae.bundle.engine_records import ENGINE_NAME, Build, Engine, Limits, engine_name
from halovae.bundle.folder import Bundle, digest, write_record
from halovae.bundle.manifest import FORMAT, Stage
from halovae.bundle.traits import PartName
from halovae.engines.compiler import Compiler, Profile, profile
from halovae.errors import check_choice, reporting_memory
from halovae.runtime.backends.names import OPTIMIZATION_LEVELS, TENSORRT_MODULES
from halovae.runtime.planning.division import Division
from halovae.runtime.planning.footprint import UNFUSED, RecordedScratch
from halovae.runtime.planning.plan import RankPlan
from halovae.runtime.planning.planner import plan_offline

# Of the manifest's estimate. It is a little less than TensorRT-RTX takes, since only a low guess gets corrected.
_GUESSED_SHARE = 0.25
log = logging.getLogger("halovae")


class PartBuild:
    """One part's engines for one size. The constructor plans, and so refuses a size before anything is built."""

    def __init__(self, division: Division, part: PartName, max_size: tuple[int, int], budget: int | None) -> None:
        self._division = division
        self._part = part
        self._max_size = max_size
        self._budget = budget
        self._footprint = RecordedScratch(unknown_share=_GUESSED_SHARE)
        self.plan = self._make_plan()
        self.engines: dict[str, Engine] = {}

    @property
    def limits(self) -> Limits:
        plan, geometry = self.plan, self.plan.geometry
        lines = (plan.band_lines, plan.slice_lines)
        return Limits(geometry.full, geometry.across, *lines, geometry.batch, geometry.frames)

    def build(self, compiler: Compiler) -> None:
        """Fills `engines`. The plan then fits the budget by the builder's own figures."""
        while len(self.engines) < len(self.plan.stages):
            self._build_while_limits_hold(compiler)

    def _build_while_limits_hold(self, compiler: Compiler) -> None:
        manifest, stages, limits = self.plan.manifest, self.plan.stages, self.limits
        estimates = {key: UNFUSED.scratch_bytes(stage, limits.sizes(manifest, stage)) for key, stage in stages.items()}
        with progress(f"build {self._part}", len(stages), "engines") as advance:
            for key in sorted(stages, key=lambda key: -estimates[key]):
                stage = stages[key]
                engine = _find_or_build(compiler, stage, profile(manifest, self.plan.part, stage, limits))
                self.engines[key] = engine
                advance(1)

                planned_scratch = self.plan.scratch_bytes
                self._footprint.add(stage, limits.sizes(manifest, stage), engine.scratch)
                if engine.scratch is not None and engine.scratch > planned_scratch:
                    self.plan = self._make_plan()
                    if self.limits != limits:
                        self.engines = {}
                        return

    def _make_plan(self) -> RankPlan:
        return plan_offline(self._division, self._part, self._max_size, self._budget, self._footprint)


def _find_or_build(compiler: Compiler, stage: Stage, shapes: Profile) -> Engine:
    """Returns the intact engine that an earlier build has left for this stage, or else a new one."""
    key, root = compiler.key(stage, shapes), compiler.bundle.path
    for path in compiler.folder.glob(f"{key}-*.engine"):
        name = ENGINE_NAME.fullmatch(path.name)
        if name is None:  # a user's copy
            continue
        content_hash = sha256(path)
        if content_hash.startswith(name["hash"]):
            scratch = None if name["scratch"] is None else int(name["scratch"])
            return Engine(path.relative_to(root).as_posix(), content_hash, scratch)
        path.unlink()  # it is damaged

    compiled = compiler.compile(stage, shapes)
    content_hash = hashlib.sha256(compiled.engine).hexdigest()
    path = compiler.folder / engine_name(key, content_hash, compiled.scratch_bytes)
    write_atomically(path, compiled.engine)
    return Engine(path.relative_to(root).as_posix(), content_hash, compiled.scratch_bytes)


class _BuildArguments(Struct, frozen=True):
    gpus: Count
    tiles: Count | None
    optimization_level: Annotated[int, Meta(ge=min(OPTIMIZATION_LEVELS), le=max(OPTIMIZATION_LEVELS))] | None
    portable: bool


@reporting_memory()
def build(
    bundle: str | os.PathLike[str],
    *,
    backend: str,
    max_size: tuple[int, int] | Iterable[tuple[int, int]],
    gpus: int = 1,
    tiles: int | None = None,
    memory: int | str | None = None,
    strategy: str = "exact",
    workspace: int | str | None = None,
    optimization_level: int | None = None,
    portable: bool = False,
) -> None:
    """Builds engines for frames up to `max_size`, tuned for the bands that `gpus` GPUs will run.

    `max_size` is (height, width), or a list of them. `memory` is the budget on each GPU: by default most of the visible
    one's, and with none visible, no limit. Engines that are already there and intact are kept, so an interrupted build
    resumes.
    """
    check_choice("backend of a build", backend, TENSORRT_MODULES)
    given = checked(_BuildArguments, gpus=gpus, tiles=tiles, optimization_level=optimization_level, portable=portable)
    sizes = checked_sizes(max_size)
    stated_budget = None if memory is None else parse_bytes(memory)
    opened = Bundle(bundle)
    division = Division(opened.manifest, strategy, given.gpus, given.tiles)
    workspace = None if workspace is None else parse_bytes(workspace)
    compiler = Compiler(opened, backend, workspace, given.optimization_level, given.portable)

    budget = compiler.default_budget if stated_budget is None else stated_budget
    if stated_budget is None and budget is not None:
        log.info("building for a budget of %s, to suit %s", format_bytes(budget), compiler.visible)
    parts_by_size = {
        size: {part: PartBuild(division, part, size, budget) for part in opened.manifest.parts} for size in sizes
    }
    with writing(compiler.folder), exclusive(compiler.folder):
        for size, parts in parts_by_size.items():
            for name, part in parts.items():
                part.build(compiler)
                needs = format_bytes(part.plan.device_bytes)
                log.info("%s at %dx%d: %s, about %s per GPU", name, *size, part.plan.arrangement, needs)
            _write_record(compiler, division, size, stated_budget, parts)


def checked_sizes(max_size: Any) -> list[tuple[int, int]]:
    """Returns one size, or several, as a list."""
    check_type("max_size", max_size, Iterable, "(height, width) or a list of them")
    items = [max_size] if isinstance(max_size, str) else list(max_size)
    is_several = len(items) > 0 and isinstance(items[0], Sized)
    return [converted("max_size", size, FrameSize) for size in (items if is_several else [items])]


def _write_record(
    compiler: Compiler, division: Division, size: tuple[int, int], memory: int | None, parts: dict[PartName, PartBuild]
) -> None:
    """Writes a build's record, in place of any with the same size, number of GPUs, strategy, version and target."""
    record = Build(
        format=FORMAT,
        backend=compiler.backend,
        version=compiler.version,
        gpu=compiler.target,
        max_size=size,
        gpus=division.ranks,
        tiles=division.tiles,
        memory=memory,
        strategy=division.strategy,
        limits={name: part.limits for name, part in parts.items()},
        engines={name: part.engines for name, part in parts.items()},
        workspace=compiler.workspace,
        optimization_level=compiler.optimization_level,
        portable=compiler.portable,
        axis=division.manifest.axis,
    )
    height, width = size
    target_hash = digest([record.version, record.gpu])[:8]
    write_record(compiler.folder / f"{height}x{width}-{record.gpus}gpu-{record.strategy}-{target_hash}.json", record)
    log.info("the engines for %dx%d run on %s", height, width, record.target)
