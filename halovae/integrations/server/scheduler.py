"""The VAE's thread. It takes requests in turn, and with each still all those of its size that are waiting already."""

import logging
import math
import threading
import traceback
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

from torch import Tensor

from halovae._util.arguments import FrameSize
from halovae.errors import HalovaeError, MemoryLimitError
from halovae.integrations.server.bundles import Bundles
from halovae.integrations.server.calls import RemoteCall
from halovae.integrations.server.limits import ServerLimits
from halovae.integrations.server.spool import AbandonedError, Spool
from halovae.integrations.server.work import CheckWanted, WholeCall, Work, joined

log = logging.getLogger("halovae")

# The runtime never computes more at once, so a larger batch would only keep its first clients waiting.
_MOST_BATCH_PIXELS = 8 * 1024 * 1024


class Job:
    """A request's way through the VAE's thread."""

    def __init__(self, bundle: str, call: RemoteCall) -> None:
        self.bundle, self.call, self.spool = bundle, call, Spool()
        self.work: Work | None = None  # from the reading of its body until its turn
        self.batch_key: object = None  # jobs with the same one can run together, unless it is None
        self.batch = 0  # the requests in the call that has served it

    def read(self, body: bytearray) -> None:
        """Runs on the request's own thread."""
        work = self.call.read(body, self.spool.check_wanted)
        if isinstance(work, WholeCall) and (key := work.batch_key()) is not None:
            self.batch_key = (self.bundle, key)
        self.work = work


class Scheduler:
    """Warms each bundle up at its frame sizes, and then runs the jobs that it is given."""

    def __init__(self, bundles: Bundles, limits: ServerLimits, warmup: Mapping[str, Sequence[FrameSize]]) -> None:
        self.calls: Counter[str] = Counter()  # into each bundle's VAE, since the warm-up
        self._bundles, self._limits = bundles, limits
        self._waiting: list[Job] = []
        self._lock = threading.Lock()  # guards that list, and the `work` of the jobs in it
        self._thread = ThreadPoolExecutor(1, "halovae-vae")
        self.warmup = self._thread.submit(self._warm_up, warmup)

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def submit(self, job: Job) -> None:
        with self._lock:
            self._waiting.append(job)
        self._thread.submit(self._run_next)

    def cancel(self, job: Job) -> None:
        """Ends a job, unless it has ended. One that still waits for its turn gives up its input at once."""
        with self._lock, suppress(ValueError):
            job.work = None
            self._waiting.remove(job)
        job.spool.close()

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _warm_up(self, sizes: Mapping[str, Sequence[FrameSize]]) -> None:
        """With no sizes, a bundle takes the smallest, which is enough to load every stage."""
        for name, vae in self._bundles.vaes.items():
            try:
                self._warm_up_one(name, sizes.get(name) or [(vae.info.min_side, vae.info.min_side)])
            except HalovaeError as error:
                if name:
                    error.args = (f"cannot warm {name} up: {error}",)
                raise

    def _warm_up_one(self, name: str, sizes: Sequence[FrameSize]) -> None:
        vae = self._bundles.take_turn(name)
        try:
            vae.warmup(*sizes)
        except MemoryLimitError:
            if not self._bundles.release_idle_weights():
                raise
            vae.warmup(*sizes)

    def _run_next(self) -> None:
        """Is called once for each job. It finds none if a batch has taken that along, or its client has gone."""
        batch = self._take_batch()
        if len(batch) > 1 and self._run_together(batch):
            return
        while batch:
            job = next(iter(batch))
            self._run_alone(job, batch.pop(job))

    def _take_batch(self) -> dict[Job, Work]:
        """Takes the oldest job, and those that can join it. It never waits for more."""
        with self._lock:
            batch: dict[Job, Work] = {}
            for job in self._waiting:
                assert job.work is not None
                if not batch or self._can_join(job, job.work, batch):
                    batch[job], job.work = job.work, None
            self._waiting = [job for job in self._waiting if job not in batch]
        return batch

    def _can_join(self, job: Job, work: Work, batch: dict[Job, Work]) -> bool:
        """A batch keeps within the limits of one request."""
        if job.batch_key is None or job.batch_key != next(iter(batch)).batch_key:
            return False
        calls, limits = [each.call for each in (*batch, job)], self._limits
        extents = [call.extent for call in calls if call.extent is not None]
        return (
            sum(extent.frames for extent in extents) <= limits.max_frames
            and sum(map(math.prod, extents)) <= _MOST_BATCH_PIXELS
            and sum(call.answer_bytes for call in calls) <= limits.max_answer
            and sum(still.x.nbytes for still in _stills([*batch.values(), work])) <= limits.max_body
        )

    def _run_together(self, batch: dict[Job, Work]) -> bool:
        """Returns False if the call fails. Each job must then run alone, so that an error reaches only its cause."""
        stills = _stills(list(batch.values()))

        def check_wanted() -> None:
            if not any(job.spool.is_wanted for job in batch):
                raise AbandonedError

        try:
            results: list[Tensor] = []
            self._compute(next(iter(batch)).bundle, joined(stills), check_wanted, results.append)
            (result,) = results
            # As a view, one slow client's share would keep the whole result alive.
            shares = [share.clone() for share in result.split([len(still.x) for still in stills])]
        except Exception as error:
            traceback.clear_frames(error.__traceback__)
            log.debug("a batch of %d requests has failed, so each runs alone: %r", len(batch), error)
            return False
        for job, share in zip(batch, shares, strict=True):
            job.batch = len(batch)
            with suppress(AbandonedError):
                job.spool.put(share)
            job.spool.end()
        return True

    def _run_alone(self, job: Job, work: Work) -> None:
        job.batch = 1
        try:
            job.spool.check_wanted()
            self._compute(job.bundle, work, job.spool.check_wanted, job.spool.put)
        except Exception as error:
            del work  # the error's traceback holds this frame
            traceback.clear_frames(error.__traceback__)  # their tensors would live for as long as the error does
            job.spool.end(error)
        else:
            job.spool.end()

    def _compute(self, bundle: str, work: Work, check_wanted: CheckWanted, put: Callable[[Tensor], None]) -> None:
        """Puts the result's pieces. If memory is short before the first, the idle bundles' weights make room."""
        vae, has_begun = self._bundles.take_turn(bundle), False
        while True:
            self.calls[bundle] += 1
            try:
                with closing(work.compute(vae, check_wanted)) as pieces:
                    for piece in pieces:
                        has_begun = True
                        put(piece)
                return
            except MemoryLimitError:
                if has_begun or not self._bundles.release_idle_weights():
                    raise


def _stills(works: Sequence[Work]) -> list[WholeCall]:
    """Narrows the type of the works that have a batch's key."""
    return [work for work in works if isinstance(work, WholeCall)]
