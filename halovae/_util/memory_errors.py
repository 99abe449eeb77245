"""Turns the many ways in which libraries report a lack of memory into halovae's one."""

import errno
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from halovae.errors import MemoryLimitError

_WORDINGS = ("can't allocate memory", "cannot allocate memory", "out of memory", "std::bad_alloc", "_alloc_failed")


def is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    if isinstance(error, RuntimeError):  # torch's, of which only some have a class of their own
        return type(error).__name__ == "OutOfMemoryError" or any(words in str(error).lower() for words in _WORDINGS)
    return isinstance(error, MemoryError)


@contextmanager
def reporting_memory() -> Iterator[None]:
    """Raises MemoryLimitError if the block, or the function that this decorates, runs out of memory."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        traceback.clear_frames(error.__traceback__)  # their tensors would live for as long as the error does
        raise MemoryLimitError("the host or the device ran out of memory; free some, or use a smaller input") from error
