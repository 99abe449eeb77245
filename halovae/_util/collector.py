"""Python's garbage collector: whether it has called a finaliser, and a way to keep it from running."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from halovae._util.overrides import shared_by_threads

_this_thread = threading.local()


def is_collecting() -> bool:
    return getattr(_this_thread, "is_collecting", False)


def _note_phase(phase: str, details: dict[str, Any]) -> None:
    _this_thread.is_collecting = phase == "start"


gc.callbacks.append(_note_phase)


@shared_by_threads
@contextmanager
def collector_paused() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
