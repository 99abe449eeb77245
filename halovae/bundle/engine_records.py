"""The record of one `halovae build`: which engines serve which sizes, on what."""

from functools import partial

import msgspec
from msgspec import Struct

from halovae.bundle.folder import ENGINES, Bundle
from halovae.bundle.records import read_record
from halovae.bundle.traits import PartName


class Limits(Struct, frozen=True):
    """The largest sizes that a part's engines accept, in latent lines."""

    full: int  # of the frame, along the axis that bands divide
    across: int
    band: int
    slice: int  # of a band, in a stage that takes it in slices
    batch: int  # in tiles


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
        """Returns the command that makes this build again."""
        return build_command(bundle, self.backend, self.max_size, self.gpus, self.tiles, self.memory, self.strategy)


def build_command(
    bundle: Bundle,
    backend: str,
    size: tuple[int, int] | None = None,
    gpus: int = 1,
    tiles: int | None = None,
    memory: int | None = None,
    strategy: str = "exact",
) -> str:
    """Returns a `halovae build` command for a message. It leaves out the flags that have their default."""
    max_size = "HxW" if size is None else f"{size[0]}x{size[1]}"
    command = f"halovae build {bundle.quoted} --backend {backend} --max-size {max_size}"
    if gpus != 1:
        command += f" --gpus {gpus}"
    if tiles is not None:
        command += f" --tiles {tiles}"
    if memory is not None:
        command += f" --memory {memory}"
    if strategy != "exact":
        command += f" --strategy {strategy}"
    return f"`{command}`"


def read_builds(bundle: Bundle, backend: str) -> list[Build]:
    paths = sorted((bundle.path / ENGINES / backend).glob("[!.]*.json"))  # a hidden file is still being written
    remedy = f"delete it and run {build_command(bundle, backend)}"
    return [read_record(path, partial(msgspec.convert, type=Build), remedy) for path in paths]
