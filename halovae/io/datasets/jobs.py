"""What a run's driver, its workers and its jobs pass to each other. A job says what is done to each file."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Generator, Iterator
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from halovae.bundle.traits import PartName
from halovae.runtime.request import ProgressHook
from halovae.runtime.vae import VAE


class Item(NamedTuple):
    name: str  # its path below the inputs' common folder
    source: str  # its absolute path


class Outline(NamedTuple):
    """What an item's header promises. The size is in pixels, as the VAE will see it."""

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
    output: str = ""  # as in the outline, unless the name states a length that the header had wrong
    file_stamp: str = ""
    error: str | None = None


class Conversion(NamedTuple):
    """The steps for one item. Each runs on a thread of its own."""

    inputs: Iterator[Tensor]  # for the VAE, in chunks
    run: Callable[[VAE, Iterator[Tensor]], Generator[Tensor, None, None]]  # yields the results, on the host
    write: Callable[[Iterator[Tensor]], str]  # returns the output's path below the output folder


class Job(ABC):
    part: PartName
    suffixes: Collection[str]  # of the files that it takes

    @property
    @abstractmethod
    def settings(self) -> str:
        """All options that the outputs depend on."""

    @abstractmethod
    def outline(self, item: Item) -> Outline: ...

    @abstractmethod
    def open(self, vae: VAE, task: Task, folder: Path) -> Conversion: ...

    @abstractmethod
    def run_stills(self, vae: VAE, stills: Tensor, progress: ProgressHook) -> Tensor:
        """Does to a batch what each conversion's `run` would do to its one still."""

    def review(self, folder: Path, items: Iterator[Item], is_current: Callable[[str], bool]) -> None:  # noqa: B027
        """Warns, after a run, of files beside the outputs that would mislead their reader."""


def stamp_of(path: str | Path) -> str:
    """Returns what changes when a file does. It survives a move, and a copy that keeps the times."""
    status = Path(path).stat()
    return f"{status.st_size} {status.st_mtime_ns}"
