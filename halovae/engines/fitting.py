"""Builds a part's engines for the tallest bands that fit the budget.

The plan depends on the engines' scratch, which is known only once they are built. So the first plan rests on a guess,
the hungriest stages are built first, and the part is planned again whenever an engine needs more than the plan allows.
"""

import hashlib

from halovae._util.files import sha256, write_atomically
from halovae._util.progress import progress
from halovae.bundle.engine_records import ENGINE_NAME, Engine, Limits, engine_name
from halovae.bundle.manifest import Stage
from halovae.bundle.traits import PartName
from halovae.engines.compiler import Compiler, Profile, profile
from halovae.runtime.planning.division import Division
from halovae.runtime.planning.footprint import UNFUSED, RecordedScratch
from halovae.runtime.planning.plan import RankPlan
from halovae.runtime.planning.planner import plan_offline

# Of the manifest's estimate. It is a little less than TensorRT-RTX takes, since only a low guess gets corrected.
_GUESSED_SHARE = 0.25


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
