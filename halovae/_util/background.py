"""Reading and writing on a second thread, through a short queue, so that video coding overlaps compute."""

import queue
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

Item = TypeVar("Item")

_DEPTH = 2
_END, _ABORT = object(), object()


class _Aborted(BaseException):
    """The producer failed, so the consumer must not take what it has for the whole."""


def read_ahead(items: Iterable[Item]) -> Iterator[Item]:
    """`items`, each fetched while the one before it is in use."""
    source = iter(items)
    with ThreadPoolExecutor(1) as thread:
        upcoming: Any = thread.submit(next, source, _END)
        while (item := upcoming.result()) is not _END:
            upcoming = thread.submit(next, source, _END)
            yield item


def write_behind(consume: Callable[[Iterator[Item]], object], items: Iterable[Item]) -> None:
    """`consume(items)` on another thread, while this one produces them. A failure of either stops both."""
    pending: queue.Queue[Any] = queue.Queue(_DEPTH)

    def received() -> Iterator[Item]:
        while (item := pending.get()) is not _END:
            if item is _ABORT:
                raise _Aborted
            yield item

    with ThreadPoolExecutor(1) as thread:
        consumer = thread.submit(consume, received())

        def send(item: object) -> bool:
            while not consumer.done():
                with suppress(queue.Full):
                    pending.put(item, timeout=0.05)
                    return True
            return False

        try:
            all(map(send, items))
        except BaseException:
            send(_ABORT)
            raise
        send(_END)
        consumer.result()
