"""One device's worker. Several threads call it at once, so that some read and some write while one has the device."""

import errno
import threading
from collections import defaultdict, deque
from collections.abc import Generator, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halovae._util.background import read_ahead, write_behind
from halovae._util.files import writing
from halovae.bundle.folder import Bundle
from halovae.errors import (
    BackendError,
    BundleError,
    HalovaeError,
    InputError,
    MemoryLimitError,
    NonFiniteError,
    brief,
    reporting_memory,
)
from halovae.io.datasets.jobs import Conversion, Job, Outcome, Task, output_stamp
from halovae.io.pixels import time_axis
from halovae.runtime.ranks.processes import resolve_device
from halovae.runtime.vae import VAE, load

_BYTES_AHEAD = 2**28  # of one call: the input that waits for the device, and again the results that wait to be written
_PIXEL_BYTES = 12  # RGB in float32
_FEWEST_LANES, _MOST_LANES = 3, 8
_MOST_THREADS = 16
_ERRORS_OF_THE_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EROFS)


def lanes_for(cores: int) -> int:
    """Returns how many calls a worker should have at once. One core reads a clip, and is slower than a GPU."""
    return min(max(cores + 1, _FEWEST_LANES), _MOST_LANES)


class Setup(NamedTuple):
    """All that a worker is told, wherever it runs."""

    job: Job
    bundle: Path
    bundle_id: str
    folder: Path
    load_options: dict[str, Any]  # but for the device

    @property
    def settings(self) -> str:
        """All that the outputs depend on, besides their sources. Only an approximate result depends on the tiles."""
        strategy = self.load_options["strategy"]
        tiles = None if strategy == "exact" else self.load_options["tiles"]
        return f"{self.bundle_id} {strategy} {tiles} {self.job.settings}"


class _Opened(NamedTuple):
    task: Task
    conversion: Conversion
    fetched: deque[Tensor]  # the first of its inputs
    is_still: bool


class Worker:
    def __init__(self, setup: Setup, device: torch.device, cores: int) -> None:
        self._job, self._folder = setup.job, setup.folder
        self._files = ThreadPoolExecutor(min(cores + 1, _MOST_THREADS), "halovae-files")  # one may wait for the disk
        self._device = ThreadPoolExecutor(1, "halovae-device")  # torch keeps cuDNN's plans for each thread
        self._turn = threading.Lock()  # clips that took turns would each hold their caches
        self._is_stopping = False
        self._vae = self._device.submit(_load, setup, device)

    def convert(self, tasks: list[Task]) -> list[Outcome]:
        """Converts some items. An item's own error is in its outcome, and any other is raised."""
        vae = self._vae.result()
        outcomes: list[Outcome] = []
        batches: dict[object, list[_Opened]] = defaultdict(list)
        openings = [self._files.submit(self._open, vae, task, _BYTES_AHEAD // len(tasks)) for task in tasks]
        for task, opening in zip(tasks, openings, strict=True):
            with _noting_failure(task, outcomes):
                opened = opening.result()
                if opened.is_still:
                    batches[opened.fetched[0].shape, opened.fetched[0].dtype].append(opened)
                else:
                    outcomes.append(self._convert_alone(vae, opened))
        for batch in batches.values():
            outcomes += self._convert_stills(vae, batch)
        return outcomes

    def _open(self, vae: VAE, task: Task, room: int) -> _Opened:
        """Reads an item, or as much of its start as fills `room` bytes."""
        self._check_is_wanted()
        with reading(task.item.source):
            conversion = self._job.open(vae, task, self._folder / task.outline.output)
        conversion = conversion._replace(inputs=self._checked_inputs(task, conversion.inputs))
        fetched: deque[Tensor] = deque()
        for chunk in conversion.inputs:
            fetched.append(chunk)
            room -= chunk.nbytes
            if room <= 0:
                return _Opened(task, conversion, fetched, is_still=False)
        items, frames = len(fetched[0]), fetched[0].shape[time_axis(fetched[0])]
        return _Opened(task, conversion, fetched, is_still=len(fetched) == items == frames == 1)

    def _checked_inputs(self, task: Task, inputs: Iterator[Tensor]) -> Iterator[Tensor]:
        with reading(task.item.source):
            for chunk in inputs:
                self._check_is_wanted()
                yield chunk

    def _convert_stills(self, vae: VAE, batch: list[_Opened]) -> list[Outcome]:
        outcomes: list[Outcome] = []
        stills = torch.cat([opened.fetched[0] for opened in batch])
        try:
            with self._turn:
                results = self._device.submit(self._job.run_stills, vae, stills, self._check_is_wanted).result()
        except (InputError, NonFiniteError, MemoryLimitError):  # each then shows whether it is at fault
            for opened in batch:
                with _noting_failure(opened.task, outcomes):
                    outcomes.append(self._convert_alone(vae, opened))
            return outcomes

        writes = [
            self._files.submit(self._write, opened, iter([result]))
            for opened, result in zip(batch, results.split(1), strict=True)
        ]
        for opened, write in zip(batch, writes, strict=True):
            with _noting_failure(opened.task, outcomes):
                outcomes.append(write.result())
        return outcomes

    def _convert_alone(self, vae: VAE, opened: _Opened) -> Outcome:
        outline = opened.task.outline
        frames_behind = max(_BYTES_AHEAD // (_PIXEL_BYTES * outline.height * outline.width), 2)
        with closing(self._results(vae, opened)) as results:
            return write_behind(lambda frames: self._write(opened, frames), results, frames_behind)

    def _results(self, vae: VAE, opened: _Opened) -> Generator[Tensor, None, None]:
        """Yields an item's results frame by frame. The device is free after the last, before they are all written."""
        with (
            self._turn,
            closing(read_ahead(opened.conversion.inputs, opened.fetched)) as inputs,
            closing(opened.conversion.run(vae, inputs)) as results,
        ):
            while (result := self._device.submit(next, results, None).result()) is not None:
                self._check_is_wanted()
                yield from result.split(1, dim=2)

    def _write(self, opened: _Opened, results: Iterator[Tensor]) -> Outcome:
        out = self._folder / opened.task.outline.output
        with writing(out), reporting_memory():
            opened.conversion.write(results)
            return Outcome(opened.task, output_stamp(out))

    def _check_is_wanted(self, *progress: int) -> None:
        if self._is_stopping:
            raise CancelledError

    def stop(self) -> None:
        """Makes the calls that are under way raise soon."""
        self._is_stopping = True

    def close(self) -> None:
        self._files.shutdown()
        self._device.shutdown()
        if self._vae.exception() is None:
            self._vae.result().close()


def _load(setup: Setup, device: torch.device) -> VAE:
    if Bundle(setup.bundle).id != setup.bundle_id:
        raise BundleError(f"{setup.bundle} is not the bundle that this run began with; run the command again")
    if resolve_device(device).type == "cuda":
        torch.cuda.set_device(device)
    return load(setup.bundle, device=device, **setup.load_options)


@contextmanager
def reading(source: str) -> Iterator[None]:
    """Makes any error of a file's readers an error of that file. One odd file must not end a week's work."""
    try:
        yield
    except (HalovaeError, CancelledError):
        raise
    except Exception as error:
        raise InputError(f"cannot read {source}: {brief(error)}") from error


def naming(source: str, error: HalovaeError) -> str:
    """Returns an error's message, which may be the VAE's or a writer's, with the item's path in it."""
    return str(error) if source in str(error) else f"{source}: {error}"


@contextmanager
def _noting_failure(task: Task, outcomes: list[Outcome]) -> Iterator[None]:
    """Lets through the errors that every other item would have too."""
    try:
        yield
    except (BackendError, BundleError):
        raise
    except HalovaeError as error:
        if getattr(error.__cause__, "errno", None) in _ERRORS_OF_THE_DISK:
            raise
        outcomes.append(Outcome(task, error=naming(task.item.source, error)))
