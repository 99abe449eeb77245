"""Reading and writing on other threads, so that the coding of videos and pictures overlaps compute."""

import queue
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_QUEUE_LENGTH = 2
_POLL_SECONDS = 0.05  # how often a side that waits checks that the other is still there

_END = object()  # takes the place of an item


class _ProducerFailedError(BaseException):
    """Stops the consumer, which would otherwise take the items that it has for all of them.

    It is no `Exception`, so that the consumer's own handlers let it through.
    """


def read_ahead(items: Iterable[Item], fetched: deque[Item] | None = None) -> Generator[Item, None, None]:
    """Yields the items, and fetches each on another thread while the one before it is in use.

    Those that are `fetched` already come first, and the thread then keeps that many more ahead.
    """
    source, executor = iter(items), ThreadPoolExecutor(max_workers=1)
    try:
        upcoming: deque[Future[Any]] = deque([executor.submit(next, source, _END)])
        while (item := fetched.popleft() if fetched else upcoming.popleft().result()) is not _END:
            upcoming.append(executor.submit(next, source, _END))
            yield item
    finally:
        executor.shutdown(cancel_futures=True)


def map_ahead(
    function: Callable[[Item], Result], items: Iterable[Item], threads: int
) -> Iterator[tuple[Item, Future[Result]]]:
    """Yields each item with its call, which runs on one of several threads. Only a few items are taken ahead."""
    with ThreadPoolExecutor(threads) as executor:
        calls: deque[tuple[Item, Future[Result]]] = deque()
        for item in items:
            calls.append((item, executor.submit(function, item)))
            if len(calls) > _QUEUE_LENGTH * threads:
                yield calls.popleft()
        yield from calls


def write_behind(
    consume: Callable[[Iterator[Item]], Result], items: Iterable[Item], queue_length: int = _QUEUE_LENGTH
) -> Result:
    """Runs `consume(items)` on another thread, while this one produces the items. A failure of either stops both."""
    pending: queue.Queue[Any] = queue.Queue(queue_length)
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
        return consumer.result()  # raises the consumer's error, if it had one


def _send(item: object, pending: queue.Queue[Any], consumer: Future[Any]) -> bool:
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
