"""The record of one `halovae build`: which engines serve which sizes, on what."""

import re
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct, structs

from halovae._util.files import system_reason
from halovae._util.quantities import exact_bytes
from halovae.bundle.folder import ENGINES, Bundle, read_record
from halovae.bundle.manifest import Axis, Manifest, Part, Sizes, Stage
from halovae.bundle.migrate import migrate_build
from halovae.bundle.traits import PartName
from halovae.errors import BundleError

# An engine's name is all that a resumed build needs to know: a hash of what went into it, then a hash of the file, and
# then the builder's figure for its scratch.
ENGINE_NAME = re.compile(r"[0-9a-f]{20}-(?P<hash>[0-9a-f]{12})(-(?P<scratch>[0-9]+)|-unknown)?\.engine")


def engine_name(key: str, content_hash: str, scratch: int | None) -> str:
    return f"{key}-{content_hash[:12]}-{'unknown' if scratch is None else scratch}.engine"


class Limits(Struct, frozen=True):
    """The largest sizes that a part's engines accept, in latent lines."""

    full: int  # of the frame, along the axis that bands divide
    across: int
    band: int
    slice: int  # of a band, in a stage that takes it in slices
    batch: int  # in tiles
    frames: int = 1  # latent frames in a store
    stills: int = 1  # that the stages of the first program take at once
    chunk_length: int = 1  # of the longest program that has engines, in steps

    def most_items(self, are_stills: bool) -> int:
        return max(self.batch, self.stills) if are_stills else self.batch

    def stages(self, part: Part) -> dict[str, Stage]:
        """Returns those that have engines."""
        return part.stages_of(part.programs_up_to(self.chunk_length))

    def sizes(self, manifest: Manifest, stage: Stage, are_stills: bool = False) -> Sizes:
        """Returns the values of the manifest's symbols when a stage runs the largest clip, or the most stills."""
        lines = self.slice if stage.sliced else self.band
        return manifest.sizes(lines, self.across, self.full, self.most_items(are_stills), self.frames)

    def largest_sizes(self, manifest: Manifest, part: Part, stage: Stage) -> Sizes:
        """Returns their values in the largest call that a stage's engine takes."""
        return self.sizes(manifest, stage, are_stills=stage in part.stages_of(part.programs[:1]).values())

    def describe_at_once(self) -> str | None:
        """Returns in words what the engines do at once, if that is more than one step of one item."""
        words = [f"{self.stills} stills"] if self.stills > 1 else []
        words += [f"{self.chunk_length} latent frames"] if self.chunk_length > 1 else []
        return f"up to {' or '.join(words)} at a time" if words else None


class Engine(Struct, frozen=True):
    path: str
    sha256: str
    scratch: int | None = None  # the bytes that the builder stated for the largest call, if it stated any


class Build(Struct, frozen=True):
    format: int
    backend: str
    version: str
    gpu: str | None  # a model of GPU; an architecture, such as "sm89"; or None for Ampere and all later ones
    max_size: tuple[int, int]
    gpus: int
    tiles: int | None
    memory: int | None
    strategy: str
    axis: Axis  # that the limits' bands divide
    limits: dict[PartName, Limits]
    engines: dict[PartName, dict[str, Engine]]  # by stage; parts that share a stage still have limits of their own
    workspace: int | None = None
    optimization_level: int | None = None
    portable: bool = False
    max_batch: int | None = None  # as it was asked for; the limits say what fitted
    max_chunk: int | None = None  # likewise

    @property
    def target(self) -> str:
        """The GPUs that the engines run on, in words."""
        return "Ampere or later" if self.gpu is None else self.gpu

    def engines_for(self, manifest: Manifest) -> list[Engine]:
        """Returns the engines of the manifest's stages. Any others are from an earlier export."""
        found = []
        for name, part in manifest.parts.items():
            found += [engine for key, engine in self.engines.get(name, {}).items() if key in part.stages]
        return found

    def fits(self, manifest: Manifest) -> bool:
        """Whether it has every engine that a clip needs. After a new export into the same folder, it may not."""
        for name, part in manifest.parts.items():
            if (
                name not in self.limits
                or not self.limits[name].stages(part).keys() <= self.engines.get(name, {}).keys()
            ):
                return False
        return self.axis == manifest.axis

    def command(self, bundle: Bundle, **changes: object) -> str:
        """Returns the command that makes this build again, with some of its fields changed."""
        build = structs.replace(self, **changes)
        options = {
            "--tiles": build.tiles,
            "--memory": None if build.memory is None else exact_bytes(build.memory),
            "--strategy": None if build.strategy == "exact" else build.strategy,
            "--workspace": None if build.workspace is None else exact_bytes(build.workspace),
            "--optimization-level": build.optimization_level,
            "--max-batch": build.max_batch,
            "--max-chunk": build.max_chunk,
        }
        flags = [f"{flag} {value}" for flag, value in options.items() if value is not None]
        if build.portable:
            flags.append("--portable")
        return build_command(bundle, build.backend, build.max_size, build.gpus, *flags)


def build_command(bundle: Bundle, backend: str, size: tuple[int, int] | None = None, gpus: int = 1, *flags: str) -> str:
    """Returns a `halovae build` command for a message."""
    max_size = "HxW" if size is None else f"{size[0]}x{size[1]}"
    words = [f"halovae build {bundle.quoted} --backend {backend} --max-size {max_size}"]
    if gpus != 1:
        words.append(f"--gpus {gpus}")
    return f"`{' '.join([*words, *flags])}`"


def read_builds(bundle: Bundle, backend: str = "*") -> list[Build]:
    """Returns the builds for one backend, or for all."""
    return list(builds_by_path(bundle, backend).values())


def builds_by_path(bundle: Bundle, backend: str = "*") -> dict[Path, Build]:
    def parse(content: dict[str, Any]) -> Build:
        migrate_build(content, bundle.manifest)
        return msgspec.convert(content, Build)

    builds = {}
    for folder in _entries(bundle.path / ENGINES, backend):
        for path in _entries(folder, "[!.]*.json"):  # a hidden file is still being written
            remedy = f"delete it and run {build_command(bundle, folder.name)}"
            builds[path] = read_record(path, parse, remedy)
    return builds


def _entries(folder: Path, pattern: str) -> list[Path]:
    """Returns the entries that match. Unlike `glob`, it does not take an unreadable folder for an empty one."""
    try:
        return sorted(path for path in folder.iterdir() if path.match(pattern))
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise BundleError(f"cannot read {folder}: {system_reason(error)}") from error
