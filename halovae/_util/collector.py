"""Python's garbage collector: whether it has called a finaliser, and a way to keep it from running."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from halovae._util.overrides import shared_by_threads

# The collector calls its callbacks with a phase, "start" or "stop", and a new dict. Ours must be built-ins. One in
# Python would run the handler of any signal that came during the collection, and Python would drop its exception: the
# program would miss a Ctrl-C.
_latest_call = Exception()  # never raised; its `__init__` is a built-in that keeps its arguments
_this_thread = threading.local()  # for each phase, the dict of this thread's latest call
gc.callbacks.extend([_latest_call.__init__, partial(setattr, _this_thread)])  # type: ignore[misc]


def is_collecting() -> bool:
    """Returns whether this thread is inside a collection, as a finaliser that the collector has called is."""
    if not hasattr(_this_thread, "start"):
        return False
    _, latest_dict = _latest_call.args
    return latest_dict is _this_thread.start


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
