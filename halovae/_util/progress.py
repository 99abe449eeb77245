"""A progress bar for long work."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

log = logging.getLogger("halovae")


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
