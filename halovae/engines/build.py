"""`halovae.build`, which builds each part's engines for the tallest bands that fit the budget, and records them.

The plan depends on the engines' scratch, which is known only once they are built. So the first plan rests on a guess,
the hungriest stages are built first, and the part is planned again whenever an engine needs more than the plan allows.
"""

import hashlib
import logging
import os
from collections import defaultdict
from collections.abc import Iterable, Sized
from functools import partial
from typing import Annotated, Any

from msgspec import Meta, Struct

from halovae._util.arguments import Count, FrameSize, check_type, checked, converted
from halovae._util.files import exclusive, sha256, write_atomically, writing
from halovae._util.progress import progress
from halovae._util.quantities import format_bytes, parse_bytes
from halovae.bundle.engine_records import ENGINE_NAME, Build, Engine, engine_name
from halovae.bundle.folder import Bundle, digest, write_record
from halovae.bundle.manifest import FORMAT, Sizes, Stage
from halovae.bundle.traits import PartName
from halovae.engines.compiler import Compiler, Profile, profile
from halovae.engines.part_plans import AtOnce, plan_part
from halovae.errors import check_choice, reporting_memory
from halovae.runtime.backends.names import OPTIMIZATION_LEVELS, TENSORRT_MODULES
from halovae.runtime.planning.division import Division
from halovae.runtime.planning.footprint import UNFUSED, Footprint, RecordedScratch
from halovae.runtime.planning.planner import ANY_LENGTH

# Of the manifest's estimate. It is a little less than TensorRT-RTX takes, since only a low guess gets corrected.
_GUESSED_SHARE = 0.25
_DEFAULT_STILLS = 8
log = logging.getLogger("halovae")


class _LearntScratch(Footprint):
    """The builder's figures so far, and a guess for the other stages.

    Each number of items has figures of its own. So a batch that turns out too hungry never costs a lone clip its band.
    """

    pooled_scratch = True

    def __init__(self) -> None:
        self._by_items: dict[int, RecordedScratch] = defaultdict(lambda: RecordedScratch(unknown_share=_GUESSED_SHARE))

    def add(self, stage: Stage, sizes: Sizes, scratch_bytes: int | None) -> None:
        self._by_items[sizes["n"]].add(stage, sizes, scratch_bytes)

    def scratch_bytes(self, stage: Stage, sizes: Sizes) -> int:
        return self._by_items[sizes["n"]].scratch_bytes(stage, sizes)


class PartBuild:
    """One part's engines for one size. The constructor plans, and so refuses a size before anything is built."""

    def __init__(
        self, division: Division, part: PartName, max_size: tuple[int, int], budget: int | None, most: AtOnce
    ) -> None:
        self._manifest, self._part = division.manifest, part
        self._footprint = _LearntScratch()
        self._make_plans = partial(plan_part, division, part, max_size, budget, most, self._footprint)
        self.plans = self._make_plans()
        self.engines: dict[str, Engine] = {}

    def __str__(self) -> str:
        words = [str(self.plans.clip.arrangement), self.plans.limits.describe_at_once()]
        return ", ".join([*filter(None, words), f"about {format_bytes(self.plans.device_bytes)} per GPU"])

    def build(self, compiler: Compiler) -> None:
        """Fills `engines`. The plans then fit the budget by the builder's own figures."""
        while not self.engines:
            self.engines = self._build_while_limits_hold(compiler)

    def _build_while_limits_hold(self, compiler: Compiler) -> dict[str, Engine]:
        """Returns all engines, or none if the limits have had to change."""
        manifest, part, limits = self._manifest, self._manifest.parts[self._part], self.plans.limits
        stages, engines = limits.stages(part), {}
        sizes = {key: limits.largest_sizes(manifest, part, stage) for key, stage in stages.items()}
        with progress(f"build {self._part}", len(stages), "engines") as advance:
            for key in sorted(stages, key=lambda key: -UNFUSED.scratch_bytes(stages[key], sizes[key])):
                stage = stages[key]
                engines[key] = _find_or_build(compiler, stage, profile(manifest, part, stage, limits))
                advance(1)

                self._footprint.add(stage, sizes[key], engines[key].scratch)
                if self.plans.lacks_scratch_for(key):
                    self.plans = self._make_plans()
                    if self.plans.limits != limits:
                        return {}
        return engines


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
    max_batch: Count | None
    max_chunk: Count | None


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
    max_batch: int | None = None,
    max_chunk: int | None = None,
) -> None:
    """Builds engines for frames up to `max_size`, tuned for the bands that `gpus` GPUs will run.

    `max_size` is (height, width), or a list of them. `memory` is the budget on each GPU: by default most of the visible
    one's, and with none visible, no limit. Engines that are already there and intact are kept, so an interrupted build
    resumes.

    As far as the budget allows, the engines take `max_batch` stills at once, and chunks of `max_chunk` latent frames.
    The defaults are 8 stills for an image model, and the bundle's longest chunk for a video model.
    """
    check_choice("backend of a build", backend, TENSORRT_MODULES)
    given = checked(
        _BuildArguments,
        gpus=gpus,
        tiles=tiles,
        optimization_level=optimization_level,
        portable=portable,
        max_batch=max_batch,
        max_chunk=max_chunk,
    )
    sizes = checked_sizes(max_size)
    stated_budget = None if memory is None else parse_bytes(memory)
    opened = Bundle(bundle)
    division = Division(opened.manifest, strategy, given.gpus, given.tiles)
    workspace = None if workspace is None else parse_bytes(workspace)
    compiler = Compiler(opened, backend, workspace, given.optimization_level, given.portable)

    budget = compiler.default_budget if stated_budget is None else stated_budget
    if stated_budget is None and budget is not None:
        log.info("building for a budget of %s, to suit %s", format_bytes(budget), compiler.visible)
    most = _most_at_once(compiler, given)
    parts_by_size = {
        size: {part: PartBuild(division, part, size, budget, most) for part in opened.manifest.parts} for size in sizes
    }
    with writing(compiler.folder), exclusive(compiler.folder):
        for size, parts in parts_by_size.items():
            for name, part in parts.items():
                part.build(compiler)
                log.info("%s at %dx%d: %s", name, *size, part)
            _write_record(compiler, division, size, stated_budget, given, parts)


def _most_at_once(compiler: Compiler, given: _BuildArguments) -> AtOnce:
    """Where scratch does not shrink, a lone picture would take that of a whole batch. So there it is no default."""
    is_image_model = compiler.bundle.manifest.traits.is_image_model
    stills = _DEFAULT_STILLS if is_image_model and compiler.scratch_shrinks else 1
    return AtOnce(given.max_batch or stills, given.max_chunk or (1 if is_image_model else ANY_LENGTH))


def checked_sizes(max_size: Any) -> list[tuple[int, int]]:
    """Returns one size, or several, as a list."""
    check_type("max_size", max_size, Iterable, "(height, width) or a list of them")
    items = [max_size] if isinstance(max_size, str) else list(max_size)
    is_several = len(items) > 0 and isinstance(items[0], Sized)
    return [converted("max_size", size, FrameSize) for size in (items if is_several else [items])]


def _write_record(
    compiler: Compiler,
    division: Division,
    size: tuple[int, int],
    memory: int | None,
    given: _BuildArguments,
    parts: dict[PartName, PartBuild],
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
        limits={name: part.plans.limits for name, part in parts.items()},
        engines={name: part.engines for name, part in parts.items()},
        workspace=compiler.workspace,
        optimization_level=compiler.optimization_level,
        portable=compiler.portable,
        max_batch=given.max_batch,
        max_chunk=given.max_chunk,
        axis=division.manifest.axis,
    )
    height, width = size
    target_hash = digest([record.version, record.gpu])[:8]
    write_record(compiler.folder / f"{height}x{width}-{record.gpus}gpu-{record.strategy}-{target_hash}.json", record)
    log.info("the engines for %dx%d run on %s", height, width, record.target)
