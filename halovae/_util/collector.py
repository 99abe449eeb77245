"""Tells a finaliser whether the garbage collector has called it, or the program's own flow."""

import gc
import threading
from typing import Any

_this_thread = threading.local()


def is_collecting() -> bool:
    return getattr(_this_thread, "is_collecting", False)


def _note_phase(phase: str, details: dict[str, Any]) -> None:
    _this_thread.is_collecting = phase == "start"


gc.callbacks.append(_note_phase)
