"""The record of one `halovae build`: which engines serve which sizes, on what."""

from msgspec import Struct

from halovae.bundle.folder import Bundle, read_record
from halovae.bundle.traits import PartName

ENGINES = "engines"
TENSORRT_MODULES = {"tensorrt": "tensorrt", "tensorrt-rtx": "tensorrt_rtx"}

_DEFAULTS = {"gpus": 1, "strategy": "exact"}


class Limits(Struct, frozen=True):
    """The largest sizes that a part's engines accept, in latent lines."""

    full: int
    across: int
    band: int
    slice: int
    batch: int


class Engine(Struct, frozen=True):
    path: str
    sha256: str


class Build(Struct, frozen=True):
    format: int
    backend: str
    version: str
    gpu: str | None  # None if the engines are compiled for the GPU when they are loaded
    max_size: tuple[int, int]
    gpus: int
    tiles: int | None
    memory: int | None
    strategy: str
    limits: dict[PartName, Limits]
    engines: dict[PartName, dict[str, Engine]]  # by stage; parts that share a stage still have limits of their own

    def command(self, bundle: Bundle) -> str:
        """What makes this build again."""
        layout = {"tiles": self.tiles, "memory": self.memory, "strategy": self.strategy}
        return build_command(bundle, self.backend, self.max_size, self.gpus, **layout)


def build_command(
    bundle: Bundle, backend: str, size: tuple[int, int] | None = None, gpus: int = 1, **layout: int | str | None
) -> str:
    flags = {"backend": backend, "max-size": f"{size[0]}x{size[1]}" if size else "HxW", "gpus": gpus, **layout}
    spelled = (f"--{name} {value}" for name, value in flags.items() if value not in (None, _DEFAULTS.get(name)))
    return f"`halovae build {bundle.quoted} {' '.join(spelled)}`"


def read_builds(bundle: Bundle, backend: str) -> list[Build]:
    paths = sorted((bundle.path / ENGINES / backend).glob("[!.]*.json"))
    return [read_record(path, Build, f"delete it and run {build_command(bundle, backend)}") for path in paths]
