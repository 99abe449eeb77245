"""`halovae.load`, and the VAE that it returns."""

import logging
import numbers
import os
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from typing import Self, cast

import torch
import torch.distributed as dist
from torch import Tensor

from halovae._util.arguments import as_choices, as_count, as_size, check_flags, check_function, wrong_argument
from halovae.bundle.dtypes import describe_dtypes
from halovae.bundle.folder import Bundle
from halovae.bundle.traits import PARTS, PartName
from halovae.errors import InputError, RankLostError, check_choice, reporting_memory
from halovae.runtime.execution.tracing import TraceHook
from halovae.runtime.facts import Counters, Info, PlanSummary
from halovae.runtime.opening import Options, open_handler
from halovae.runtime.planning.division import Division, Geometry, check_size
from halovae.runtime.planning.plan import RankPlan
from halovae.runtime.planning.planner import larger_requests, plan_busiest_rank
from halovae.runtime.ranks.devices import resolve_device
from halovae.runtime.ranks.gathering import Gather
from halovae.runtime.ranks.link import Link
from halovae.runtime.ranks.own_ranks import OwnRanks, devices_of_ranks
from halovae.runtime.requests.following import Follower
from halovae.runtime.requests.frames import Output
from halovae.runtime.requests.handler import RequestHandler
from halovae.runtime.requests.inputs import check_length
from halovae.runtime.requests.posterior import Posterior
from halovae.runtime.requests.spaces import from_diffusion, to_diffusion
from halovae.runtime.requests.whole_clips import ProgressHook

log = logging.getLogger("halovae")


@reporting_memory()
def load(
    bundle: str | os.PathLike[str],
    *,
    backend: str | None = None,
    device: str | torch.device | None = None,
    group: dist.ProcessGroup | None = None,
    gpus: int | None = None,
    tiles: int | None = None,
    memory: int | str | None = None,
    strategy: str = "exact",
    gather: Gather = "all",
    timeout: float = 300.0,
    compile: bool = False,
    cuda_graphs: bool | None = None,
) -> "VAE":
    """Opens a bundle, which is a folder or an id on Hugging Face's hub.

    With `gpus`, it starts that many ranks, of which this process is the first. With a `group`, every rank makes this
    call. After it, all ranks make the same calls in the same order, or those other than 0 call `follow`.

    `tiles` is the bands on each rank, and `memory` the budget on the device, such as "20GiB". By default the budget is
    what is free, and the tiles are as few as fit. `timeout` is the seconds to wait for another rank. `compile` is
    an option of the torch backend, and `cuda_graphs` of the triton and torch backends.

    What `halovae bench --tune` has found for this bundle and card takes the place of the defaults.
    """
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise InputError(f"`group` must be a process group that this rank belongs to, found {group!r}")
    if not isinstance(timeout, numbers.Real) or not timeout > 0:
        raise wrong_argument("timeout", "a positive number of seconds", timeout)
    ranks = 1 if gpus is None else as_count("gpus", gpus)
    if gpus is not None and group is not None:
        raise InputError("`gpus` starts ranks of its own, and `group` is for ranks that you start; pass only one")
    options = Options(backend, tiles, memory, strategy, gather, compile, cuda_graphs)
    own_device = resolve_device(device, group)

    if ranks == 1:
        vae = VAE(open_handler(bundle, Link(group, own_device, timeout), options))
    else:
        devices = devices_of_ranks(own_device, ranks, was_named=device is not None)
        vae = _load_on_own_ranks(Bundle(bundle), devices, float(timeout), options.checked())
    where = f"{vae.device}, {vae.ranks} ranks" if vae.ranks > 1 else str(vae.device)
    log.info("%s in %s runs on %s, %s", vae.info.title, describe_dtypes(vae._manifest.dtypes), vae.backend, where)
    return vae


def _load_on_own_ranks(bundle: Bundle, devices: list[torch.device], timeout: float, options: Options) -> "VAE":
    Division(bundle.manifest, options.strategy, len(devices), options.tiles)  # raises before any rank is started
    own_ranks = OwnRanks(devices, timeout, bundle.path, asdict(options))
    try:
        return VAE(open_handler(bundle, Link.to_own_ranks(own_ranks, devices[0], timeout), options))
    except BaseException:
        own_ranks.stop()
        raise


class VAE:
    """Tensors are in the VAE's own space. Results are in their part's dtype, and belong to the caller."""

    def __init__(self, handler: RequestHandler) -> None:
        self._handler, self._executor, self._link = handler, handler.executor, handler.executor.link
        self._manifest = handler.bundle.manifest
        self.info = Info.of(self._manifest)
        self.backend = self._executor.backend.name
        self.device = self._executor.device
        self.dtype: torch.dtype = getattr(torch, self._manifest.dtype)
        self.encoder_dtype = self._executor.dtypes.get("encoder", self.dtype)
        self.strategy = handler.division.strategy
        self.gather = handler.gather
        self.rank = self._link.rank
        self.ranks = self._link.size

    # Requests

    @reporting_memory()
    def decode(
        self,
        latents: Tensor,
        *,
        device: str | torch.device | None = None,
        progress: ProgressHook | None = None,
        output: Output = "float",
        timestep: float | None = None,
    ) -> Tensor:
        """Decodes (B, C, T, H, W) or (B, C, H, W). The pixels are collected on `device`, by default the VAE's own.

        `progress(done, total)` is called before each chunk, and once at the end. It may raise, to cancel the call.
        `output="uint8"` gives frames for display: (B, T, H, W, 3) or (B, H, W, 3). `timestep` is for a decoder that
        takes one, and is 0 by default.
        """
        pixels = self._handler.run_whole("decoder", latents, device, progress, output, timestep)
        return cast(Tensor, pixels)  # None only on the other ranks of gather="rank0"

    @reporting_memory()
    def encode(self, pixels: Tensor, *, progress: ProgressHook | None = None) -> Posterior:
        """Encodes (B, C, T, H, W) or (B, C, H, W), or uint8 frames as `decode` gives them.

        A short tail of frames is padded by repeating the last one.
        """
        moments = self._handler.run_whole("encoder", pixels, progress=progress)
        return cast(Posterior, None if moments is None else self._posterior(moments))

    def decode_stream(
        self,
        chunks: Iterable[Tensor],
        *,
        device: str | torch.device | None = None,
        output: Output = "float",
        timestep: float | None = None,
    ) -> Generator[Tensor, None, None]:
        """Decodes one clip that arrives in tensors of any lengths. Closing the stream ends it on all ranks.

        A decoder that looks ahead gives each frame once all that it depends on has arrived, and the rest at the end.
        """
        return self._handler.run_stream(
            "decoder", chunks, device, output, wrap=lambda pixels: pixels, timestep=timestep
        )

    def encode_stream(
        self, chunks: Iterable[Tensor], *, device: str | torch.device | None = None
    ) -> Generator[Posterior, None, None]:
        """Encodes one clip that arrives in tensors of any lengths. Closing the stream ends it on all ranks."""
        return self._handler.run_stream("encoder", chunks, device, "float", wrap=self._posterior)

    def _posterior(self, moments: Tensor) -> Posterior:
        return Posterior(moments, self.info.traits.has_variance)

    def follow(self) -> None:
        """On a rank other than 0, serves rank 0's calls until that closes its VAE, and then closes this one."""
        if self.rank == 0:
            raise InputError("rank 0 makes the calls; `follow` is for the other ranks of a group")
        self._handler.check_open()
        Follower(self._handler).run()
        self.close()

    @reporting_memory()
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
                self._handler.run_whole(part, zeros)

    def _steps_through_every_program(self, name: PartName) -> int:
        part = self._handler.bundle.part(name)
        programs = part.all_programs if self._executor.backend.footprint.takes_long_chunks else part.programs
        steps = sum(map(part.length, programs))
        return min(steps, self.info.traits.max_latent_frames or steps)

    @reporting_memory()
    def to_diffusion(self, latents: Tensor) -> Tensor:
        """Returns the VAE's latents as its diffusion model takes them."""
        return to_diffusion(self.info.traits, latents)

    @reporting_memory()
    def from_diffusion(self, latents: Tensor) -> Tensor:
        """Returns a diffusion model's latents as `decode` takes them."""
        return from_diffusion(self.info.traits, latents)

    # Watching it

    def estimate(self, part: PartName, size: tuple[int, int], *, frames: int | None = None) -> int:
        """Predicts the bytes on the busiest rank's device, for frames of (height, width) pixels.

        The figure is for the fastest arrangement within the VAE's `memory`, whatever is free at the moment. A short
        clip has shorter chunks, and `frames=1` needs no caches. Beyond that it grows with `frames` only for a model
        that has `max_latent_frames`, and is by default for that many. It asks no other rank.
        """
        check_choice("part", part, PARTS)
        size = as_size("size", size)
        frames = None if frames is None else as_count("frames", frames)
        exported = self._handler.bundle.part(part)  # raises if the bundle lacks it
        executor, division = self._executor, self._handler.division
        traits, longest, latent_frames = self.info.traits, executor.longest_chunk, None
        if frames is not None:
            latent_frames = traits.latent_frames(frames)
            input_frames = frames if part == "encoder" else latent_frames
            check_length(traits, part, input_frames)
            longest = exported.longest_chunk(input_frames, longest)

        def make_plan(geometry: Geometry) -> RankPlan:
            geometry = replace(geometry, frames=traits.frames_to_keep(latent_frames))
            request = executor.plan_request(part, geometry, still=frames == 1)
            larger = larger_requests(self._manifest, request, longest)
            return executor.planner.choose(request, division.bands_per_rank, executor.budget, larger=larger)

        with self._link.lock:
            self._handler.check_open()
            return plan_busiest_rank(division, part, size, make_plan).device_bytes

    def check_ranks(self) -> None:
        """Raises RankLostError if a rank is known to be lost. It sends nothing, and does not wait for its turn."""
        self._handler.check_open()
        self._link.check_peers()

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
        tiles, chunk_length = plan.arrangement.bands_per_rank, plan.request.chunk_length
        return PlanSummary(tiles, str(plan), plan.device_bytes, plan.host_bytes, chunk_length)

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
        self._handler.release(keep_weights)

    def close(self) -> None:
        """Gives back all memory, and ends open streams and the ranks that follow. A caller's group is left alone."""
        self._handler.close()
        with suppress(RankLostError):  # the GPU is stuck in a round with that rank, and giving back would wait for it
            self.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
