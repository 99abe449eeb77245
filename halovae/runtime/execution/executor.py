"""Runs chunks over this rank's bands, in memory that the planner has laid out."""

import gc
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor

from halovae._util.devices import available_bytes
from halovae._util.quantities import format_bytes
from halovae.bundle.manifest import Manifest, Part, Program
from halovae.bundle.traits import PartName
from halovae.errors import InputError, MemoryLimitError
from halovae.runtime.backends.base import Backend
from halovae.runtime.execution.binding import Action, Binder, Numbers, RunArguments
from halovae.runtime.execution.cuda_graphs import ChunkGraphs, can_be_a_graph
from halovae.runtime.execution.memory import ClipState, OpenStreams, Pool
from halovae.runtime.execution.tracing import TraceHook, run_traced, title_of
from halovae.runtime.planning.division import Geometry
from halovae.runtime.planning.instructions import Home, Instruction, communication_of
from halovae.runtime.planning.plan import PlanRequest, RankPlan
from halovae.runtime.planning.planner import ANY_LENGTH, Planner, larger_requests
from halovae.runtime.ranks.protocol import FirstError
from halovae.runtime.ranks.transport import Transport

log = logging.getLogger("halovae")

BoundSchedule: TypeAlias = list[tuple[Instruction, Action]]

_BOUND_SCHEDULES = 32  # that are kept
HEADROOM = 0.95  # of free memory; allocators round up, and libraries keep workspaces


class Executor:
    """Owns a rank's memory, and runs chunks in it.

    For each clip, call `plan` and `open`. Then for each of its chunks, call `prepare` and `run`.
    """

    def __init__(
        self, manifest: Manifest, backend: Backend, transport: Transport, budget: int | None, cuda_graphs: bool = False
    ) -> None:
        """`budget` is the bytes that the caller allows on the device. With None, it is whatever is free."""
        self.manifest, self.backend, self.transport, self.budget = manifest, backend, transport, budget
        self.device, self.stream = backend.device, backend.stream
        self.dtypes: dict[PartName, torch.dtype] = {
            part: getattr(torch, dtype) for part, dtype in manifest.dtypes.items()
        }
        self.longest_chunk: int = backend.tuning.longest_chunk or ANY_LENGTH
        self.planner = Planner(manifest)
        self.pools: dict[Home, Pool] = {
            "device": Pool(self.device),
            "host": Pool(torch.device("cpu"), pinned=self.stream is not None),
        }
        self.graphs = ChunkGraphs(backend, transport) if cuda_graphs else None
        self.trace_hook: TraceHook | None = None
        self.last_plan: RankPlan | None = None
        self._copy_stream = None if self.stream is None else torch.cuda.Stream(self.device)
        self._arenas = {home: pool.take(0) for home, pool in self.pools.items()}  # all streams take turns in these
        self._bound: dict[tuple[RankPlan, int], BoundSchedule] = {}  # by plan and program
        self._open_streams = OpenStreams()
        self._has_room: RankPlan | None = None  # the plan that room was made for last

    @contextmanager
    def on_stream(self) -> Iterator[None]:
        """Makes the backend's CUDA stream torch's current one, after the caller's earlier work and before its later."""
        with torch.inference_mode(False), torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            if self.stream is None:
                yield
                return
            callers_stream = torch.cuda.current_stream(self.device)
            self.stream.wait_stream(callers_stream)
            try:
                with torch.cuda.device(self.device), torch.cuda.stream(self.stream):
                    yield
            finally:
                callers_stream.wait_stream(self.stream)

    # Planning

    def part_for(self, name: PartName, is_still: bool) -> Part:
        """Returns a part as a clip runs it on this backend. No engines are built for a delay line's stills."""
        part = self.manifest.parts[name]
        return part.for_stills() if is_still and not self.backend.needs_engines else part

    def plan_request(
        self, part: PartName, geometry: Geometry, still: bool, streams: int = 1, only: Sequence[Program] = ()
    ) -> PlanRequest:
        """Adds what the planner must know of the backend. It loads nothing, so its footprint may be a prediction.

        `only` has the programs of the clip's segments, if the model is defined on any.
        """
        limits, exported = self.backend.limits(part, geometry), self.manifest.parts[part]
        still = still and not self.part_for(part, is_still=True).delay  # through a delay line, it takes many chunks
        is_rare = any(program in exported.rare_openings for program in only)
        if is_rare and self.backend.needs_engines:
            raise InputError(
                f"engines of {self.manifest.traits.title} encode only clips of 1 + {self.manifest.traits.time_stride}n "
                "frames, since any frames beyond those would change its norms; cut or pad the clip, or use another "
                "backend"
            )
        return PlanRequest(
            part,
            geometry,
            still,
            streams,
            limits=limits,
            fixed_addresses=self.graphs is not None and not exported.grows,  # a graph cannot change its shapes
            footprint=self.backend.predicted_footprint(part, limits),
            # A hook looks at each stage's outputs, so then no stage may leave work to the next.
            joined=self.backend.joined_programs(part, still) if self.trace_hook is None and not is_rare else None,
            only=tuple(program.name for program in only),
        )

    def plan(
        self,
        request: PlanRequest,
        bands_per_rank: int | None,
        larger: Sequence[PlanRequest] = (),
        stays_open: bool = False,
        with_less: bool = False,
        will_do: Callable[[RankPlan], bool] = lambda plan: True,
    ) -> RankPlan:
        """Returns the fastest arrangement that fits beside the streams that are already open.

        If the request `stays_open` while those take their turns, it also leaves them the room for that.
        `will_do` may rule out further plans.

        `with_less` is for a request that has run out of memory. Besides its weights, it gets half of what it would.
        """
        budget = self._device_budget(request)
        footprint = self.backend.exact_footprint(request)
        if footprint is not request.footprint:
            request, *larger = (replace(each, footprint=footprint) for each in (request, *larger))

        def is_allowed(plan: RankPlan) -> bool:
            return will_do(plan) and (not stays_open or self._open_streams.can_go_on_beside(plan, budget))

        def fastest_within(nbytes: int) -> RankPlan:
            return self.planner.choose(request, bands_per_rank, nbytes, self._host_budget(), larger, is_allowed)

        try:
            plan = fastest_within(budget)
        except MemoryLimitError as error:
            if not self._open_streams.plans:
                raise
            raise MemoryLimitError(f"{error}, or close the open streams, which keep room for their chunks") from error
        if with_less:
            half = (plan.weight_bytes + plan.device_bytes) // 2
            least = self.planner.smallest(request, bands_per_rank).device_bytes
            with suppress(MemoryLimitError):  # the host has no room for what the device would save
                plan = fastest_within(min(max(half, least), plan.device_bytes))
            budget = plan.device_bytes
        self._make_room(plan, budget - plan.device_bytes)
        if plan is not self.last_plan:
            self.last_plan = plan
            log.debug("%s: %s, %s on %s", request.part, plan, format_bytes(plan.device_bytes), self.device)
        return plan

    def plan_fork(self, source: RankPlan, with_less: bool) -> RankPlan:
        """Plans a stream that takes over an open one's caches. Where room is short, it keeps them on the host."""
        request, arrangement = replace(source.request, chunk_length=1), source.arrangement
        larger = larger_requests(self.manifest, request, source.request.chunk_length)

        def has_the_same_caches(plan: RankPlan) -> bool:
            return plan.arrangement.joined == arrangement.joined

        try:
            bands = arrangement.bands_per_rank
            return self.plan(request, bands, larger, stays_open=True, with_less=with_less, will_do=has_the_same_caches)
        except MemoryLimitError as error:
            raise MemoryLimitError(
                "there is no room for a fork beside the streams that are open; close one, or give the VAE more memory"
            ) from error

    def resume(self, plan: RankPlan) -> None:
        """Makes room for an open stream's next chunk, if another request has had a turn since its last."""
        if plan is self._has_room:
            return
        budget = self._device_budget(plan.request) + plan.kept_bytes  # which the open streams' share includes
        pool = self.pools["device"]
        spare_bytes = max(budget - plan.device_bytes, 0)
        if pool.held_bytes - pool.used_bytes > spare_bytes:
            pool.trim()
        self._make_room(plan, spare_bytes - (pool.held_bytes - pool.used_bytes))

    def _make_room(self, plan: RankPlan, spare_bytes: int) -> None:
        """Gives back what other requests have left, unless it fits in the bytes that the plan has to spare."""
        request = plan.request
        unused_weights = self.backend.weight_bytes(besides=(plan.stages, request.limits)) - self._other_weights(request)
        if unused_weights > spare_bytes:
            self.forget_bindings()
            self.backend.release()
        else:
            spare_bytes -= unused_weights
        if len(self._arenas["device"]) > plan.device_arena_bytes + spare_bytes:
            self._resize_arena("device", 0)
        spare_bytes -= max(len(self._arenas["device"]) - plan.device_arena_bytes, 0)
        self.backend.trim_scratch(plan.scratch_bytes + spare_bytes)
        self._has_room = plan

    def _device_budget(self, request: PlanRequest) -> int:
        """Returns what a request may take on the device, beside the open streams and the other part's weights."""
        total = self.budget
        if total is None:
            already_ours = self.pools["device"].held_bytes + self.backend.weight_bytes()
            already_ours += self.backend.held_scratch_bytes()
            graph_pool = None if self.graphs is None else self.graphs.pool
            if self.device.type == "cpu":
                total = self._share_of_the_host() + already_ours
            else:
                total = int(HEADROOM * available_bytes(self.device, self.stream, graph_pool)) + already_ours
        kept_by_streams = self.open_bank_bytes("device") + self._open_streams.chunk_bytes()
        return total - kept_by_streams - max(self._other_weights(request), self._open_streams.other_weights(request))

    def _other_weights(self, request: PlanRequest) -> int:
        """Returns the loaded weights that are not the request's, in chunks of any length."""
        part = self.manifest.parts[request.part]
        stages = request.stages(self.manifest) | part.stages_of(part.long_programs)
        return self.backend.weight_bytes(besides=(stages, request.limits))

    def _host_budget(self) -> int:
        if self.stream is None and self.budget is None:
            return 0  # the host is the device, and all of its memory is in the device's budget already
        pool = self.pools["host"]
        return self._share_of_the_host() + pool.held_bytes - self.open_bank_bytes("host")

    def _share_of_the_host(self) -> int:
        """Returns this rank's part of the host's free memory. Its ranks plan at the same time, and each sees all."""
        return int(HEADROOM * available_bytes(torch.device("cpu"))) // self.transport.ranks_on_this_host

    def open_bank_bytes(self, home: Home) -> int:
        """Returns what the banks of open streams take. All else in a pool is its arena."""
        return self.pools[home].used_bytes - len(self._arenas[home])

    # Running

    def open(self, plan: RankPlan) -> ClipState:
        """Takes the memory for one clip's caches. Closing the state gives it back."""
        if plan.device_cache_bytes == 0:
            self.pools["device"].trim()  # this stream will not reuse the bank that an earlier one left
        state = ClipState(plan, self.pools, self.backend.channels_last)
        self._open_streams.add(state)
        return state

    def prepare(self, state: ClipState, program: Program) -> BoundSchedule:
        """Loads the stages, and reserves the buffers of a chunk that runs `program`."""
        key = (state.plan, state.plan.index_of(program))
        schedule = self._bound.pop(key, None)
        if schedule is None:
            schedule = self._bind(*key)
        self._bound[key] = schedule  # the one that was used last is the last
        if len(self._bound) > _BOUND_SCHEDULES:
            del self._bound[next(iter(self._bound))]
        return schedule

    def _bind(self, plan: RankPlan, program_index: int) -> BoundSchedule:
        # The stages of later programs load too: loading takes memory of its own, and should not stall a stream midway.
        stages = plan.stages if plan.geometry.own_share else {}
        self.backend.prepare_stages(stages, has_neighbours=plan.geometry.ranks > 1)
        functions = {key: self.backend.stage_function(key, stage, plan.request.limits) for key, stage in stages.items()}
        needed: dict[Home, int] = {"device": plan.device_arena_bytes, "host": plan.host_arena_bytes}
        for home, nbytes in needed.items():
            if len(self._arenas[home]) < nbytes:
                self._resize_arena(home, nbytes)
        binder = Binder(
            plan, program_index, dict(self._arenas), functions, self.backend, self.transport, self._copy_stream
        )
        return [(instruction, binder.bind(instruction)) for instruction in plan.schedules[program_index]]

    def run(
        self,
        state: ClipState,
        program: Program,
        source: Tensor,
        result: Tensor,
        not_finite: Tensor,
        numbers: Numbers,
        errors: FirstError,
    ) -> None:
        """Runs one chunk: it fills `result`, this rank's share, from whole frames. Both are (B, C, T, H, W).

        `not_finite` is set to 1 if the result holds NaN or infinity before its clamp. An error goes into `errors`.
        """
        stores = state.stores_so_far(program)
        arguments = RunArguments(source.movedim(2, 0), result.movedim(2, 0), not_finite, state.bank, numbers, stores)
        if self.graphs is not None and not self.graphs.are_paused and can_be_a_graph(state.plan, numbers):
            self.graphs.run(state, program, arguments, partial(self._run_schedule, state, program), errors)
        else:
            self._run_schedule(state, program, arguments, errors)
        state.end_chunk(program)
        self.backend.end_chunk()

    def _run_schedule(self, state: ClipState, program: Program, arguments: RunArguments, errors: FirstError) -> None:
        """Carries out a program's instructions. After an error, only those that other ranks are waiting for."""
        is_plain = self.stream is None and self.trace_hook is None
        try:
            for instruction, action in self.prepare(state, program):
                if errors.error is not None and communication_of(instruction) is None:
                    continue
                if is_plain:
                    errors.catch(action, arguments)
                else:
                    errors.catch(self._run_instruction, state, program, instruction, partial(action, arguments))
        finally:
            if arguments.has_used_copy_stream and self.stream is not None and self._copy_stream is not None:
                self.stream.wait_stream(self._copy_stream)

    def _run_instruction(
        self, state: ClipState, program: Program, instruction: Instruction, action: Callable[[], object]
    ) -> None:
        """Carries out an instruction within an NVTX range on a GPU, and tells the trace hook of it."""
        nvtx_title = None if self.stream is None else title_of(state.plan, instruction)
        with nullcontext() if nvtx_title is None else torch.cuda.nvtx.range("{}", nvtx_title):
            if self.trace_hook is None:
                action()
            elif step := run_traced(state, program, instruction, action, self.device):
                self.trace_hook(step)

    # Giving memory back

    def release(self, keep_weights: bool) -> None:
        """Gives back all buffers but the banks of open streams."""
        for home, pool in self.pools.items():
            self._resize_arena(home, 0)
            pool.trim()
        self.backend.trim_scratch(0)
        if keep_weights:
            return
        self.backend.release()
        if self.stream is not None:
            torch.cuda.empty_cache()

    def recover_memory(self) -> None:
        """Gives back all that it can, after a request has run out of memory and before it tries again."""
        log.warning("a request has run out of memory, and tries again with less; a lower `memory` would save that time")
        self.transport.wait_for_earlier_rounds()
        gc.collect()  # the error's traceback is a cycle, which holds tensors
        self.release(keep_weights=False)

    def forget_bindings(self) -> None:
        """Drops the bound schedules, and the graphs that were captured from them."""
        self._bound.clear()
        if self.graphs is not None:
            self.graphs.clear()

    def _resize_arena(self, home: Home, nbytes: int) -> None:
        self.forget_bindings()  # they point into the old arena
        if self._copy_stream is not None:
            self._copy_stream.synchronize()  # pinned memory is not freed in stream order
        pool = self.pools[home]
        pool.give_back(self._arenas[home], keep=False)
        self._arenas[home] = pool.take(0)  # frees the old arena before the new one is allocated
        self._arenas[home] = pool.take(nbytes)
