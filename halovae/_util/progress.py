"""A progress bar for long work."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

log = logging.getLogger("halovae")

_SECONDS_BETWEEN_LINES = 60


@contextmanager
def progress(title: str, total: int | None, unit: str) -> Iterator[Callable[[int], object]]:
    """Yields a function that takes the number of units just finished.

    The bar shows only if halovae logs at INFO and standard error is a terminal.
    """
    if not log.isEnabledFor(logging.INFO):
        # Even a disabled tqdm starts a thread and fixes the start method of multiprocessing in the caller's program.
        yield lambda count: None
        return
    # `disable=None` turns the bar off unless it goes to a terminal, since its redrawing would clutter a log file.
    with tqdm(desc=title, total=total, unit=f" {unit}", disable=None) as bar:
        yield bar.update


@contextmanager
def item_progress(title: str, items: int, work: int) -> Iterator[Callable[[int], None]]:
    """Yields a function that takes the work of each item as it finishes. The time left follows the work.

    Where no bar shows, as in a batch job's log, there is a line every minute.
    """
    if not log.isEnabledFor(logging.INFO):
        yield lambda amount: None
        return
    layout, finished, done = "{desc} |{bar}| {percentage:3.0f}%, {remaining} left", 0, 0
    start = last_line = time.monotonic()

    def advance(amount: int) -> None:
        nonlocal finished, done, last_line
        finished, done, now = finished + 1, done + amount, time.monotonic()
        bar.set_description_str(f"{title}: {finished} of {items} items", refresh=False)
        bar.update(amount)
        if bar.disable and now - last_line > _SECONDS_BETWEEN_LINES:
            left, last_line = tqdm.format_interval((now - start) * (work - done) / done), now
            log.info("%s: %d of %d items, %s left", title, finished, items, left)

    # Items finish in bursts, so the rate is the whole run's.
    with tqdm(desc=f"{title}: 0 of {items} items", total=work, bar_format=layout, smoothing=0, disable=None) as bar:
        yield advance
