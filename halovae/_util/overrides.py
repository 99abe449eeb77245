"""Changes settings of the whole process for a while. Threads share them, so they share the change too."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import wraps
from typing import TypeAlias

Override: TypeAlias = Callable[[], AbstractContextManager[object]]


def shared_by_threads(override: Override) -> Override:
    """Makes the first thread that enters an override apply it, and the last one that leaves undo it."""
    lock, applied = threading.Lock(), ExitStack()
    users = 0

    @wraps(override)
    @contextmanager
    def shared() -> Iterator[None]:
        nonlocal users
        with lock:
            if users == 0:
                applied.enter_context(override())
            users += 1
        try:
            yield
        finally:
            with lock:
                users -= 1
                if users == 0:
                    applied.close()

    return shared


@contextmanager
def attribute_set(owner: object, name: str, value: object) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def switch_off_onnxruntime_telemetry() -> bool:
    """Keeps ONNX Runtime, if it is imported later, from reporting to its maker. Returns False if the user wants it."""
    return os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1") == "1"
