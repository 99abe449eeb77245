"""One stream's way through the ranks: reserve, agree, compute, deliver, for each chunk."""

from collections.abc import Callable, Generator, Iterator, Mapping
from itertools import count
from typing import Any

import torch
from torch import Tensor

from halovae.runtime.execution.executor import Executor, explained
from halovae.runtime.ranks.gathering import Delivery
from halovae.runtime.requests.band_runner import Worker
from halovae.runtime.requests.inputs import checksum
from halovae.runtime.requests.timeline import Cut


def run_stream(
    executor: Executor,
    worker: Worker,
    cuts: Iterator[Cut],
    intent: Mapping[str, Any],
    check_open: Callable[[], None],
    open_ended: bool,
) -> Generator[Tensor, None, None]:
    """Yield each chunk's result, if this rank gets one.

    Whatever goes wrong on this rank before a chunk, even in the caller's iterator, is told to the others in the
    agreement. The lock is never held across a yield, so streams can interleave. When the next chunk is already at
    hand, a result is gathered while that chunk is computed. `open_ended` streams also agree on where they end.
    """
    link, dtype = executor.link, getattr(torch, executor.manifest.dtype)
    name: int | None = None
    waiting: Delivery | None = None
    error: Exception | None = None
    try:
        for index in count():
            cut = None
            try:
                cut = next(cuts, None)
            except Exception as raised:
                error = raised
            if cut is None and not open_ended:
                break
            with link.lock, executor.on_stream():
                name = link.agreements if name is None else name
                note = {**intent, "stream": name, "chunk index": index, "input shape": "none (the stream ended)"}
                if cut is not None and error is None:
                    try:
                        check_open()
                        chunk = cut.frames.to(executor.device, dtype)
                        delivery = Delivery(link, worker.reserve(chunk))
                        note |= {"input shape": list(chunk.shape), "chunk lengths": cut.more}
                        note |= {"input checksum": checksum(chunk)} if link.peers else {}
                    except Exception as raised:
                        error = explained(raised, executor.device)
                link.agree(note, error)
                if cut is None:
                    break
                due = [] if waiting is None else [waiting]
                if waiting is not None:
                    waiting.start()
                failure = waiting.failure if waiting else None
                delivery.seal(worker.compute(chunk, delivery.parcel.own, delivery.not_finite, failure))
                if waiting is not None:
                    waiting.check()
                waiting = delivery if cut.more else None
                if waiting is None:
                    delivery.start()
                    delivery.check()
                    due.append(delivery)
                try:
                    results = [result for each in due if (result := each.open()) is not None]
                except Exception as raised:
                    results, error = [], explained(raised, executor.device)
                del delivery, chunk, due
            for result in results:
                if executor.stream is not None:
                    result.record_stream(torch.cuda.current_stream(executor.device))
                yield result
        if error is not None:
            raise error
    finally:
        worker.close()
