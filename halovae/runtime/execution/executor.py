"""Runs chunks over this rank's bands, in memory that the planner has laid out."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from halovae._util.units import format_bytes
from halovae.bundle.manifest import Manifest
from halovae.bundle.traits import PartName
from halovae.errors import MemoryLimitError, RankError
from halovae.runtime.backends.base import Backend
from halovae.runtime.execution.binding import Action, Binder, Chunk
from halovae.runtime.execution.pool import Pool, Ring, Slots, available
from halovae.runtime.planning.geometry import Geometry
from halovae.runtime.planning.instructions import Call, Home, Instruction, Send, Wait
from halovae.runtime.planning.planner import Job, Plan, Planner, stages_of
from halovae.runtime.ranks.link import Link

log = logging.getLogger("halovae")

# Gets the clip, an instruction and a function that runs it. For a Call, that function returns (inputs, outputs).
Observer: TypeAlias = Callable[["Clip", Instruction, Callable[[], Any]], object]

_BOUND_SCHEDULES = 32
_HEADROOM = 0.95  # of free memory; allocators round up, and libraries keep workspaces


@dataclass
class Clip:
    """The state of one clip on its way through a part."""

    plan: Plan
    bank: Ring | Slots
    pool: Pool
    index: int = 0  # of the next chunk

    @property
    def program(self) -> int:
        return min(self.index, len(self.plan.programs) - 1)

    def close(self) -> None:
        block, self.bank.block = self.bank.block, self.bank.block.new_empty(0)
        self.pool.give_back(block)


class Executor:
    def __init__(self, manifest: Manifest, backend: Backend, link: Link, tiles: int | None, memory: int | None) -> None:
        self.manifest, self.backend, self.link, self.tiles, self.memory = manifest, backend, link, tiles, memory
        self.device, self.stream = backend.device, backend.stream
        self.planner = Planner(manifest)
        self.pools: dict[Home, Pool] = {
            "device": Pool(self.device),
            "host": Pool(torch.device("cpu"), pinned=self.stream is not None),
        }
        self.observer: Observer | None = None
        self._copy_stream = None if self.stream is None else torch.cuda.Stream(self.device)
        self._arenas = {home: pool.take(0) for home, pool in self.pools.items()}
        self._bound: dict[tuple[Plan, int], list[tuple[Instruction, Action]]] = {}
        self.last_plan: Plan | None = None

    @contextmanager
    def on_stream(self) -> Iterator[None]:
        """Make the engines' stream torch's current one, ordered after the caller's work and before its next."""
        with torch.inference_mode(False), torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            if self.stream is None:
                yield
                return
            caller = torch.cuda.current_stream(self.device)
            self.stream.wait_stream(caller)
            try:
                with torch.cuda.device(self.device), torch.cuda.stream(self.stream):
                    yield
            finally:
                caller.wait_stream(self.stream)

    def plan(self, part: PartName, geometry: Geometry, tiles: int | None, still: bool, streams: int = 1) -> Plan:
        """The fastest arrangement that fits beside the streams that are already open."""
        limits, fixed_addresses = self.backend.limits(part, geometry), self.backend.fixed_addresses
        job = Job(part, geometry, still, streams, limits, None, fixed_addresses, self.backend.footprint)
        stages = stages_of(self.manifest, job)
        job = replace(job, scratch=self.backend.scratch(stages, limits))
        pool, host = self.pools["device"], self.pools["host"]
        budget = self.memory or int(_HEADROOM * available(self.device)) + pool.held + self.backend.weight_bytes()
        budget -= pool.used - len(self._arenas["device"]) + self.backend.weight_bytes(besides=(stages, limits))
        if self.stream is None and self.memory is None:
            host_budget = 0  # the host is the device, and all of it is in the budget already
        else:
            host_budget = int(_HEADROOM * available(host.device)) + host.held - host.used + len(self._arenas["host"])
        plan = self.planner.choose(job, tiles, budget, host_budget)
        if len(self._arenas["device"]) > budget - plan.device + plan.pooled - plan.caches:
            self._resize("device", 0)  # left by a larger request
        if plan is not self.last_plan:
            self.last_plan = plan
            log.debug("%s: %s, %s on %s", part, plan.arrangement, format_bytes(plan.device), self.device)
        return plan

    def open(self, plan: Plan) -> Clip:
        pool = self.pools["host" if plan.arrangement.caches == "host" else "device"]
        if pool is not self.pools["device"] or not plan.bank:
            self.pools["device"].trim()
        kind = Ring if plan.arrangement.caches == "bound" else Slots
        return Clip(plan, kind(pool.take(plan.bank), plan.slots), pool)

    def prepare(self, clip: Clip) -> list[tuple[Instruction, Action]]:
        """Load the engines and reserve the buffers of the clip's next chunk."""
        plan = clip.plan
        key = (plan, clip.program)
        if key not in self._bound:
            # Those of later programs too: loading takes memory of its own, and should not stall a stream midway.
            kernels = self.backend.stage_functions(plan.stages if plan.job.geometry.own else {}, plan.job.limits)
            needs: dict[Home, int] = {"device": plan.pooled - plan.caches, "host": plan.parked}
            for home, nbytes in needs.items():
                if len(self._arenas[home]) < nbytes:
                    self._resize(home, nbytes)
            schedule = plan.schedules[clip.program]
            binder = Binder(
                dict(self._arenas),
                self._arenas["device"][plan.activations : needs["device"]],
                kernels,
                self.backend,
                plan,
                self.link,
                self._copy_stream,
            )
            if len(self._bound) >= _BOUND_SCHEDULES:
                del self._bound[next(iter(self._bound))]
            self._bound[key] = [(instruction, binder.bind(instruction)) for instruction in schedule]
        return self._bound[key]

    def result_shape(self, clip: Clip, lines: int) -> tuple[int, ...]:
        """(B, C, T, H, W) of the next chunk's result on `lines` latent lines."""
        geometry, program = clip.plan.job.geometry, clip.plan.programs[clip.program]
        _, channels, *size = program.tensors[program.output].resolve(self.manifest.sizes(lines, geometry.across, 0))
        return (geometry.batch, channels, program.frames[1], *size)

    def run(
        self, clip: Clip, source: Tensor, result: Tensor, not_finite: Tensor, failure: Exception | None = None
    ) -> Exception | None:
        """Fill `result`, this rank's share, from the whole frames `source`. Both are (B, C, T, H, W).

        `not_finite` is set to 1 if the result holds NaN or infinity before its clamp.

        An error is returned, not raised: a rank that fails, or has failed, still sends and receives all of the
        chunk's messages, so that its peers are not left waiting.
        """
        chunk = Chunk(source.movedim(2, 0), result.movedim(2, 0), not_finite, clip.bank)
        try:
            for instruction, action in self.prepare(clip):
                talks = isinstance(instruction.started if isinstance(instruction, Wait) else instruction, Send)
                if failure is not None and not talks:
                    continue
                try:
                    if self.observer is None and self.stream is None:
                        action(chunk)
                    else:
                        self._watched(clip, instruction, partial(action, chunk))
                except RankError:
                    raise
                except Exception as error:
                    failure = explained(error, self.device)
        except (KeyboardInterrupt, SystemExit):
            self.link.abandon(f"rank {self.link.rank} was interrupted in a chunk")
            raise
        finally:
            if self.stream is not None and self._copy_stream is not None:
                self.stream.wait_stream(self._copy_stream)
        clip.index += 1
        if isinstance(clip.bank, Ring):
            clip.bank.end_chunk()
        return failure

    def _watched(self, clip: Clip, instruction: Instruction, run: Callable[[], Any]) -> None:
        title = title_of(clip.plan, instruction) if self.stream is not None else None
        with torch.cuda.nvtx.range("{}", title) if title else nullcontext():
            run() if self.observer is None else self.observer(clip, instruction, run)

    def _resize(self, home: Home, nbytes: int) -> None:
        pool = self.pools[home]
        self._bound.clear()
        self._synchronize()
        pool.give_back(self._arenas[home], keep=False)
        self._arenas[home] = pool.take(0)
        self._arenas[home] = pool.take(nbytes)

    def _synchronize(self) -> None:
        if self._copy_stream is not None:
            self._copy_stream.synchronize()  # pinned memory is not freed in stream order

    def trim(self) -> None:
        """Give back all buffers but the banks of open streams."""
        for home, pool in self.pools.items():
            self._resize(home, 0)
            pool.trim()

    def release(self) -> None:
        """Give back the weights too."""
        self.trim()
        self.backend.release()
        if self.stream is not None:
            torch.cuda.empty_cache()


def title_of(plan: Plan, instruction: Instruction) -> str | None:
    """The name of a stage or an exchange, for profiles."""
    match instruction:
        case Call(step):
            return plan.stages[step.stage].title
        case Send(title) | Wait(Send(title)):
            return f"exchange before {title}"
    return None


def explained(error: Exception, device: torch.device) -> Exception:
    """torch's ways of running out of memory, as one error that holds no frames, and so no tensors."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
        return MemoryLimitError(f"{device} ran out of memory; free some of it, or state a lower `memory`")
    return error
