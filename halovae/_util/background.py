"""Reading and writing on a second thread, so that video coding overlaps compute."""

import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

Item = TypeVar("Item")

_QUEUE_LENGTH = 2
_POLL_SECONDS = 0.05  # how often a side that waits checks that the other is still there

_END = object()  # takes the place of an item


class _ProducerFailedError(BaseException):
    """Stops the consumer, which would otherwise take the items that it has for all of them.

    It is no `Exception`, so that the consumer's own handlers let it through.
    """


def read_ahead(items: Iterable[Item]) -> Iterator[Item]:
    """Yields the items, and fetches each on another thread while the one before it is in use."""
    source = iter(items)
    with ThreadPoolExecutor(max_workers=1) as executor:
        upcoming: Future[Any] = executor.submit(next, source, _END)
        while (item := upcoming.result()) is not _END:
            upcoming = executor.submit(next, source, _END)
            yield item


def write_behind(consume: Callable[[Iterator[Item]], object], items: Iterable[Item]) -> None:
    """Runs `consume(items)` on another thread, while this one produces the items. A failure of either stops both."""
    pending: queue.Queue[Any] = queue.Queue(_QUEUE_LENGTH)
    has_left = threading.Event()  # unlike a marker in the queue, it needs no wait that a signal could cut short
    with ThreadPoolExecutor(max_workers=1) as executor:
        consumer = executor.submit(consume, _receive(pending, has_left))
        try:
            for item in items:
                if not _send(item, pending, consumer):
                    break
            _send(_END, pending, consumer)
        finally:
            has_left.set()
        consumer.result()  # raises the consumer's error, if it had one


def _send(item: object, pending: queue.Queue[Any], consumer: Future[object]) -> bool:
    """Queues the item once there is room. Returns False if the consumer has ended before that."""
    while not consumer.done():
        try:
            pending.put(item, timeout=_POLL_SECONDS)
        except queue.Full:
            continue
        return True
    return False


def _receive(pending: queue.Queue[Any], producer_has_left: threading.Event) -> Iterator[Any]:
    while not (producer_has_left.is_set() and pending.empty()):
        try:
            item = pending.get(timeout=_POLL_SECONDS)
        except queue.Empty:
            continue
        if item is _END:
            return
        yield item
    raise _ProducerFailedError
