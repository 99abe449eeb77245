"""`halovae.build`, which checks its arguments, has the engines built, and writes a record for each size."""

import logging
import os
from collections.abc import Iterable, Sized
from typing import Annotated, Any

from msgspec import Meta, Struct

from halovae._util.arguments import Count, FrameSize, check_type, checked, converted
from halovae._util.files import exclusive, writing
from halovae._util.units import format_bytes, parse_bytes
from halovae.bundle.engine_records import Build
from halovae.bundle.folder import Bundle
from halovae.bundle.manifest import FORMAT
from halovae.bundle.records import digest, write_record
from halovae.bundle.traits import PartName
from halovae.engines.compiler import Compiler
from halovae.engines.fitting import PartBuild
from halovae.errors import check_choice, reporting_memory
from halovae.runtime.backends.names import OPTIMIZATION_LEVELS, TENSORRT_MODULES
from halovae.runtime.planning.division import Division

log = logging.getLogger("halovae")


class _BuildArguments(Struct, frozen=True):
    backend: str
    gpus: Count
    tiles: Count | None
    optimization_level: Annotated[int, Meta(ge=min(OPTIMIZATION_LEVELS), le=max(OPTIMIZATION_LEVELS))] | None
    portable: bool

    def __post_init__(self) -> None:
        check_choice("backend of a build", self.backend, TENSORRT_MODULES)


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
    given = checked(
        _BuildArguments,
        backend=backend,
        gpus=gpus,
        tiles=tiles,
        optimization_level=optimization_level,
        portable=portable,
    )
    sizes = checked_sizes(max_size)
    stated_budget = None if memory is None else parse_bytes(memory)
    opened = Bundle(bundle)
    division = Division(opened.manifest, strategy, given.gpus, given.tiles)
    compiler = Compiler(
        opened,
        backend,
        workspace=None if workspace is None else parse_bytes(workspace),
        optimization_level=given.optimization_level,
        portable=given.portable,
    )

    budget = compiler.target.default_budget if stated_budget is None else stated_budget
    if stated_budget is None and budget is not None:
        log.info("building for a budget of %s, to suit %s", format_bytes(budget), compiler.target.visible)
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
        gpu=compiler.target.gpu,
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
