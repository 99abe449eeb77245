"""`halovae.load`, and the VAE that it returns."""

import logging
import numbers
import os
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Self, cast, get_args

import torch
import torch.distributed as dist
from torch import Tensor

from halovae._util.arguments import as_choices, as_count, as_size, check_flags, check_function, wrong_argument
from halovae._util.devices import as_current_gpu
from halovae._util.units import parse_bytes
from halovae.bundle.folder import Bundle
from halovae.bundle.traits import PARTS, PartName
from halovae.errors import InputError, check_choice
from halovae.runtime.backends.choice import open_backend
from halovae.runtime.execution.executor import Executor
from halovae.runtime.execution.tracing import TraceHook
from halovae.runtime.facts import Counters, Info, PlanSummary
from halovae.runtime.planning.division import Division
from halovae.runtime.planning.geometry import Geometry, check_size
from halovae.runtime.planning.plan import RankPlan
from halovae.runtime.planning.planner import plan_busiest_rank
from halovae.runtime.planning.wishes import ANY_LENGTH, wishes_for
from halovae.runtime.ranks.devices import resolve_device
from halovae.runtime.ranks.gathering import Gather
from halovae.runtime.ranks.link import Link
from halovae.runtime.requests.handler import RequestHandler
from halovae.runtime.requests.posterior import Posterior
from halovae.runtime.requests.spaces import from_diffusion, to_diffusion
from halovae.runtime.requests.whole_clips import ProgressHook

log = logging.getLogger("halovae")


def load(
    bundle: str | os.PathLike[str],
    *,
    backend: str | None = None,
    device: str | torch.device | None = None,
    group: dist.ProcessGroup | None = None,
    tiles: int | None = None,
    memory: int | str | None = None,
    strategy: str = "exact",
    gather: Gather = "all",
    timeout: float = 300.0,
    compile: bool = False,
    cuda_graphs: bool = False,
) -> "VAE":
    """Opens a bundle. With a `group`, every rank makes this call, and every later one, in the same order.

    `tiles` is the bands on each rank, and `memory` the budget on the device, such as "20GiB". By default the budget is
    what is free, and the tiles are as few as fit. `timeout` is the seconds to wait for another rank. `compile` is
    an option of the torch backend, and `cuda_graphs` of the triton and torch backends.
    """
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise InputError(f"`group` must be a process group that this rank belongs to, found {group!r}")
    if not isinstance(timeout, numbers.Real) or not timeout > 0:
        raise wrong_argument("timeout", "a positive number of seconds", timeout)
    link = Link(group, resolve_device(device, group), timeout)

    try:
        tiles = None if tiles is None else as_count("tiles", tiles)
        check_flags(compile=compile, cuda_graphs=cuda_graphs)
        check_choice("gather", gather, get_args(Gather))
        budget = None if memory is None else parse_bytes(memory)
        opened = Bundle(bundle)
        division = Division(opened.manifest, strategy, link.size, tiles)
        chosen_backend = open_backend(backend, opened, link.device, compile, cuda_graphs, budget)
        executor = Executor(opened.manifest, chosen_backend, link, budget, cuda_graphs)
        handler = RequestHandler(opened, executor, division, gather)
        vae = VAE(handler)
    except Exception as error:
        with _first_contact(link):
            link.fail(error)
    with _first_contact(link):
        link.agree(handler.intent("load"))

    where = f"{vae.device}, {link.size} ranks" if link.peers else str(vae.device)
    log.info("%s in %s runs on %s, %s", vae.info.title, opened.manifest.dtype, vae.backend, where)
    return vae


@contextmanager
def _first_contact(link: Link) -> Iterator[None]:
    with link.lock, as_current_gpu(link.device):
        link.connect()
        yield


class VAE:
    """Tensors are in the VAE's own space. Results are in the bundle's dtype, and belong to the caller."""

    def __init__(self, handler: RequestHandler) -> None:
        self._handler, self._executor, self._link = handler, handler.executor, handler.executor.link
        self._manifest = handler.bundle.manifest
        self.info = Info.of(self._manifest)
        self.backend = self._executor.backend.name
        self.device = self._executor.device
        self.dtype: torch.dtype = getattr(torch, self._manifest.dtype)
        self.strategy = handler.division.strategy
        self.gather = handler.gather
        self.rank = self._link.rank
        self.ranks = self._link.size

    # Requests

    def decode(
        self, latents: Tensor, *, device: str | torch.device | None = None, progress: ProgressHook | None = None
    ) -> Tensor:
        """Decodes (B, C, T, H, W) or (B, C, H, W). The pixels are collected on `device`, by default the VAE's own.

        `progress(done, total)` is called before each chunk, and once at the end. It may raise, to cancel the call.
        """
        pixels = self._handler.run_whole("decoder", latents, device, progress)
        return cast(Tensor, pixels)  # None only on the other ranks of gather="rank0"

    def encode(self, pixels: Tensor, *, progress: ProgressHook | None = None) -> Posterior:
        """Encodes (B, C, T, H, W) or (B, C, H, W). A short tail of frames is padded by repeating the last one."""
        moments = self._handler.run_whole("encoder", pixels, None, progress)
        return cast(Posterior, None if moments is None else Posterior(moments))

    def decode_stream(self, chunks: Iterable[Tensor]) -> Generator[Tensor, None, None]:
        """Decodes one clip that arrives in tensors of any lengths."""
        return self._handler.run_stream("decoder", chunks)

    def encode_stream(self, chunks: Iterable[Tensor]) -> Generator[Posterior, None, None]:
        """Encodes one clip that arrives in tensors of any lengths."""
        with closing(self._handler.run_stream("encoder", chunks)) as stream:
            for moments in stream:
                yield Posterior(moments)

    def warmup(
        self, *sizes: tuple[int, int], frames: int | None = None, parts: Iterable[PartName] | None = None
    ) -> None:
        """Loads the stages, and runs each (height, width) in pixels once: by default, through every program."""
        traits = self.info.traits
        parts = self.info.parts if parts is None else as_choices("parts", "part", parts, PARTS)
        frames = as_count("frames", frames) if frames else None
        for size in [as_size("size", size) for size in sizes]:
            for part in parts:
                steps = self._steps_through_every_program(part)
                check_size(self._manifest, part, *size)
                latent_frames = traits.latent_frames(frames) if frames else steps
                zeros = torch.zeros(traits.input_shape(part, latent_frames, traits.latent_size(size)))
                self._handler.run_whole(part, zeros, None, None)

    def _steps_through_every_program(self, name: PartName) -> int:
        part = self._handler.bundle.part(name)
        programs = part.all_programs if self._executor.backend.footprint.takes_long_chunks else part.programs
        return sum(map(part.length, programs))

    def to_diffusion(self, latents: Tensor) -> Tensor:
        """Returns the VAE's latents as its diffusion model takes them."""
        return to_diffusion(self.info.traits, latents)

    def from_diffusion(self, latents: Tensor) -> Tensor:
        """Returns a diffusion model's latents as `decode` takes them."""
        return from_diffusion(self.info.traits, latents)

    # Watching it

    def estimate(self, part: PartName, size: tuple[int, int], *, frames: int | None = None) -> int:
        """Predicts the bytes on the busiest rank's device, for frames of (height, width) pixels.

        The figure is for the fastest arrangement within the VAE's `memory`, whatever is free at the moment. It does not
        grow with the clip, but a short one has shorter chunks, and `frames=1` needs no caches. It asks no other rank.
        """
        check_choice("part", part, PARTS)
        size = as_size("size", size)
        frames = None if frames is None else as_count("frames", frames)
        exported = self._handler.bundle.part(part)  # raises if the bundle lacks it
        executor, division = self._executor, self._handler.division
        longest = ANY_LENGTH
        if frames is not None:
            input_frames = frames if part == "encoder" else self.info.traits.latent_frames(frames)
            longest = exported.longest_chunk(input_frames, ANY_LENGTH)

        def make_plan(geometry: Geometry) -> RankPlan:
            request = executor.plan_request(part, geometry, still=frames == 1)
            request = replace(request, footprint=executor.backend.predicted_footprint(part, request.limits))
            wishes = wishes_for(self._manifest, request, longest)
            return executor.planner.choose(request, division.bands_per_rank, executor.budget, wishes=wishes)

        with self._link.lock:
            self._handler.check_open()
            return plan_busiest_rank(division, part, size, make_plan).device_bytes

    @contextmanager
    def trace(self, hook: TraceHook) -> Iterator[None]:
        """Within the block, calls `hook(step)` after each stage, exchange and copy. Every step waits for the device."""
        check_function("hook", hook)
        outer_hook, self._executor.trace_hook = self._executor.trace_hook, hook
        try:
            yield
        finally:
            self._executor.trace_hook = outer_hook

    @property
    def last_plan(self) -> PlanSummary | None:
        """The plan of the latest request on this rank, or None before the first."""
        plan = self._executor.last_plan
        if plan is None:
            return None
        return PlanSummary(plan.arrangement.bands_per_rank, str(plan), plan.device_bytes, plan.host_bytes)

    @property
    def counters(self) -> Counters:
        return Counters(
            frames_encoded=self._handler.frames_made["encoder"],
            frames_decoded=self._handler.frames_made["decoder"],
            seconds=self._handler.seconds,
            exchanges=self._link.rounds,
            bytes_sent=self._link.bytes_sent,
        )

    # Giving memory back

    def release(self, *, keep_weights: bool = False) -> None:
        """Gives back the device's memory, but for the caches of open streams. The next call takes it again."""
        check_flags(keep_weights=keep_weights)
        with self._link.lock:
            self._executor.release_buffers()
            if not keep_weights:
                self._executor.release_weights()

    def close(self) -> None:
        """Gives back all memory, and ends any open streams. The process group is left alone."""
        with self._link.lock:
            self._handler.close()
            self.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
