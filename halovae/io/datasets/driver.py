"""A run over a data set: it finds what is left to do, hands that to the workers, and records what they finish."""

import logging
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from itertools import groupby, islice
from pathlib import Path
from typing import TypeAlias

from halovae._util.background import map_ahead
from halovae._util.devices import usable_cores
from halovae._util.files import remove_partial_outputs, system_reason
from halovae._util.progress import item_progress, progress
from halovae.errors import HalovaeError, InputError
from halovae.io.datasets.finding import Finder
from halovae.io.datasets.jobs import Item, Job, Outcome, Outline, Task, source_stamp
from halovae.io.datasets.ledger import Ledger, open_ledger
from halovae.io.datasets.worker import Setup, naming, reading

log = logging.getLogger("halovae")

Workers: TypeAlias = Callable[[Setup, Iterator[list[Task]]], Generator[list[Outcome], None, None]]

_MOST_SURVEY_THREADS = 32
_BATCH_PIXELS, _BATCH_ITEMS = 2**22, 32
_SUFFIXES_IN_A_MESSAGE = 6


@dataclass
class Summary:
    converted: int = 0
    skipped: int = 0  # since they were finished
    failures: list[str] = field(default_factory=list)

    def count(self, outcome: Outcome) -> None:
        if outcome.error is None:
            self.converted += 1
        else:
            self.fail(outcome.error)

    def fail(self, message: str) -> None:
        """A file's name may hold any character, so the message is made one line of text."""
        self.failures.append("".join(each if each.isprintable() else ascii(each)[1:-1] for each in message))
        log.warning("%s", self.failures[-1])


def convert_all(setup: Setup, inputs: Sequence[Path], workers: Workers, overwrite: bool) -> Summary:
    job, summary = setup.job, Summary()
    finder = Finder(inputs, job.suffixes, summary.fail)
    with open_ledger(setup.folder, setup.settings) as ledger:
        found = ledger.add(_root(setup, finder.common_folder(), ledger.roots()), finder)
        _report_what_was_found(found, finder, job, summary)
        _check_off_finished_items(ledger, found, summary)
        _survey(job, ledger, found - summary.skipped, overwrite, summary)
        tasks, pixels = ledger.work()
        if tasks > 0:
            with (
                _without_partial_files(setup.folder, ledger),
                item_progress("encode" if job.part == "encoder" else "decode", tasks, pixels) as advance,
                closing(workers(setup, _batches(ledger.claim_tasks()))) as finished_batches,
            ):
                for outcomes in finished_batches:
                    ledger.record(outcomes)
                    for outcome in outcomes:
                        summary.count(outcome)
                        advance(outcome.task.outline.pixels)
        job.review(setup.folder, (name for name, _ in ledger.found()), ledger.is_current)
    return summary


def _root(setup: Setup, common: Path, earlier_roots: list[Path]) -> Path:
    """Returns the folder whose tree is mirrored. Inputs that are a part of an earlier run's keep their places."""
    known = [*earlier_roots, setup.folder] if setup.job.writes_beside_sources else earlier_roots
    if holding := [root for root in known if common.is_relative_to(root)]:
        return holding[-1]
    if inner := [root for root in earlier_roots if root.is_relative_to(common)]:
        log.warning(
            "%s mirrored %s, and now mirrors %s, so those items are done again under new names. The old files stay",
            *(setup.folder, inner[0], common),
        )
    return common


def _report_what_was_found(found: int, finder: Finder, job: Job, summary: Summary) -> None:
    counts = finder.passed_over.most_common(_SUFFIXES_IN_A_MESSAGE)
    if counts:
        kinds = ", ".join(f"{count} {suffix!r}" for suffix, count in counts)
        log.info("passing over %d other files: %s", finder.passed_over.total(), kinds)
    if found == 0 and not summary.failures:
        raise InputError(
            f"the inputs hold no file that ends in {', '.join(sorted(job.suffixes))}; name such files, folders of "
            "them, or a .txt with one path on each line"
        )


def _check_off_finished_items(ledger: Ledger, found: int, summary: Summary) -> None:
    with progress("check", found, "files") as advance:
        for name, source in ledger.found():
            try:
                summary.skipped += ledger.check_off(Item(name, source, source_stamp(source)))
            except OSError as error:
                summary.fail(f"cannot read {source}: {system_reason(error)}")
            advance(1)


def _survey(job: Job, ledger: Ledger, unfinished: int, overwrite: bool, summary: Summary) -> None:
    """Looks into each item that is not finished, and puts it on the list of work."""

    def outline(item: Item) -> Outline:
        with reading(item.source):
            return job.outline(item)

    keep_edits = job.part == "decoder"  # people retouch pictures, and nobody retouches latents
    with progress("survey", unfinished, "files") as advance:
        for item, call in map_ahead(outline, ledger.unfinished(), min(usable_cores() + 4, _MOST_SURVEY_THREADS)):
            try:
                ledger.enqueue(Task(item, call.result()), overwrite, keep_edits)
            except HalovaeError as error:
                summary.fail(naming(item.source, error))
            advance(1)


def _batches(tasks: Iterator[Task]) -> Iterator[list[Task]]:
    """Yields each clip alone, and stills of one size together."""
    for (frames, height, width), alike in groupby(tasks, key=lambda task: task.outline[1:]):
        length = 1 if frames > 1 else min(max(_BATCH_PIXELS // (height * width), 1), _BATCH_ITEMS)
        while batch := list(islice(alike, length)):
            yield batch


@contextmanager
def _without_partial_files(folder: Path, ledger: Ledger) -> Iterator[None]:
    """Removes what killed processes have left where the tasks write: an earlier run's, and then this one's workers'."""
    places = set()
    for output in map(Path, ledger.outputs()):
        places.add(output.parent)
        if not output.suffix:  # it is a folder of frames
            places.add(output)
    try:
        for place in places:
            remove_partial_outputs(folder / place)
        yield
    finally:
        for place in places:
            remove_partial_outputs(folder / place)
