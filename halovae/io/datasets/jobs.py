"""What a run's driver, its workers and its jobs pass to each other. A job says what is done to each file."""

import errno
import hashlib
import stat
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Generator, Iterator
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from halovae.bundle.traits import PartName
from halovae.runtime.request import ProgressHook
from halovae.runtime.vae import VAE

_SAMPLE_BYTES = 4096


class Item(NamedTuple):
    name: str  # its path below the inputs' common folder
    source: str  # its absolute path
    stamp: str  # of the source, from before it was read


class Outline(NamedTuple):
    """What is known of an item before the work. The size is in pixels, as the VAE will see it."""

    output: str  # its path below the output folder
    frames: int
    height: int
    width: int

    @property
    def pixels(self) -> int:
        return self.frames * self.height * self.width


class Task(NamedTuple):
    item: Item
    outline: Outline


class Outcome(NamedTuple):
    task: Task
    output_stamp: str = ""
    error: str | None = None


class Conversion(NamedTuple):
    """The steps for one item. Each runs on a thread of its own."""

    inputs: Iterator[Tensor]  # for the VAE, in chunks
    run: Callable[[VAE, Iterator[Tensor]], Generator[Tensor, None, None]]  # yields the results, on the host
    write: Callable[[Iterator[Tensor]], None]


class Job(ABC):
    part: PartName
    suffixes: Collection[str]  # of the files that it takes
    writes_beside_sources = False  # if the output folder holds them

    @property
    @abstractmethod
    def settings(self) -> str:
        """All options that the outputs depend on."""

    @abstractmethod
    def outline(self, item: Item) -> Outline: ...

    @abstractmethod
    def open(self, vae: VAE, task: Task, out: Path) -> Conversion: ...

    @abstractmethod
    def run_stills(self, vae: VAE, stills: Tensor, progress: ProgressHook) -> Tensor:
        """Does to a batch what each conversion's `run` would do to its one still."""

    def review(self, folder: Path, names: Iterator[str], is_current: Callable[[str], bool]) -> None:  # noqa: B027
        """Warns, after a run on the items of these names, of files that would mislead the outputs' reader."""


def source_stamp(path: str) -> str:
    """Returns what changes when a file does. It survives a move, and a copy that keeps the times.

    An archive may give all its files one time, and pictures that are not compressed have one size. So three samples of
    the content count too.
    """
    status, digest = Path(path).stat(), hashlib.sha256()
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EINVAL, "it is a folder, a pipe or a device")
    with Path(path).open("rb", buffering=0) as file:
        for start in (0, status.st_size // 2, max(status.st_size - _SAMPLE_BYTES, 0)):
            file.seek(start)
            digest.update(file.read(_SAMPLE_BYTES))
    return f"{status.st_size} {status.st_mtime_ns} {digest.hexdigest()[:16]}"


def output_stamp(path: Path) -> str:
    """Returns what changes when a file is written, or a frame in a folder."""
    files = [file for file in path.iterdir() if not file.name.startswith(".")] if path.is_dir() else [path]
    statuses = [file.stat() for file in files]
    return f"{sum(each.st_size for each in statuses)} {max((each.st_mtime_ns for each in statuses), default=0)}"
