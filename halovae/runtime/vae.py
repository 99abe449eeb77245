"""`halovae.load`, and the VAE that it returns."""

import logging
import os
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, Self, TypeVar, cast, get_args, overload

import torch
import torch.distributed as dist
from msgspec import Meta, Struct, structs
from torch import Tensor

from halovae._util.arguments import Count, FrameSize, check_function, checked, converted
from halovae._util.devices import as_current_gpu
from halovae._util.quantities import parse_bytes
from halovae.bundle.dtypes import describe_dtypes
from halovae.bundle.folder import Bundle
from halovae.bundle.manifest import Manifest
from halovae.bundle.traits import PARTS, PartName, Traits
from halovae.errors import InputError, RankLostError, check_choice, reporting_memory
from halovae.runtime.backends.choice import BACKENDS, open_backend
from halovae.runtime.backends.tuning import TunedChoices, kept_choices
from halovae.runtime.execution.executor import Executor
from halovae.runtime.execution.tracing import TraceHook
from halovae.runtime.inputs import check_length, checked_input, checked_numbers
from halovae.runtime.planning.division import Division, Geometry, check_size
from halovae.runtime.planning.plan import RankPlan
from halovae.runtime.planning.planner import larger_requests, plan_busiest_rank
from halovae.runtime.pushing import PushStream
from halovae.runtime.ranks.processes import OwnRanks, devices_of_ranks, resolve_device
from halovae.runtime.ranks.protocol import FirstError, Gather, Link
from halovae.runtime.ranks.transport import Transport
from halovae.runtime.request import ProgressHook, Request, Runtime, WholeClips
from halovae.runtime.streams import Follower, Release, Stream
from halovae.runtime.tensors import (
    Output,
    Posterior,
    as_returned,
    depending_on,
    frame_format,
    from_diffusion,
    to_diffusion,
)
from halovae.runtime.timelines import ClipLength, segment_programs

log = logging.getLogger("halovae")

Item = TypeVar("Item")


@dataclass(frozen=True)
class Info:
    """The model in a bundle."""

    family: str
    title: str
    parts: tuple[PartName, ...]
    latent_channels: int
    stride: int  # pixels for each latent row or column
    time_stride: int | None  # frames for each latent frame after the first; None for an image model
    min_side: int  # the least height and width, in pixels
    config: dict[str, Any]  # the model's, under diffusers' names where it has them
    traits: Traits
    checkpoint: str  # the SHA-256 of the weights that the bundle was exported from

    @classmethod
    def of(cls, manifest: Manifest) -> Self:
        traits = manifest.traits
        return cls(
            family=manifest.family,
            title=traits.title,
            parts=tuple(part for part in PARTS if part in manifest.parts),
            latent_channels=traits.latent_channels,
            stride=traits.stride,
            time_stride=traits.time_stride,
            min_side=traits.stride * max(part.min_side for part in manifest.parts.values()),
            config=deepcopy(manifest.config),
            traits=traits,
            checkpoint=manifest.checkpoint.sha256,
        )


@dataclass(frozen=True)
class PlanSummary:
    """What the planner chose for a request on this rank, and the memory that it predicted."""

    tiles: int
    arrangement: str  # in words, such as "4 tiles, caches on the host"
    device_bytes: int
    host_bytes: int
    chunk_length: int  # the latent frames of the longest chunk


@dataclass(frozen=True)
class Counters:
    """Totals since `load`, on this rank."""

    frames_encoded: int  # latent frames made
    frames_decoded: int  # pixel frames made
    seconds: float
    exchanges: int
    bytes_sent: int


class LoadOptions(Struct, frozen=True):
    """The arguments of `load` that say how the work is done."""

    backend: str | None
    tiles: Count | None
    memory: Any  # as `parse_bytes` takes it
    strategy: str  # those that are allowed depend on the bundle
    gather: Gather
    compile: bool
    cuda_graphs: bool | None  # None leaves it to the tuning

    @property
    def budget(self) -> int | None:
        return None if self.memory is None else parse_bytes(self.memory)

    def checked(self) -> "LoadOptions":
        """Returns them in plain types, with the memory in bytes. Raises InputError for a wrong one."""
        options = checked(LoadOptions, **structs.asdict(self))
        if options.backend is not None:
            check_choice("backend", options.backend, BACKENDS)
        return structs.replace(options, memory=options.budget)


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
    timeout = converted("timeout", timeout, Annotated[float, Meta(gt=0)])
    ranks = converted("gpus", gpus, Count | None) or 1
    if gpus is not None and group is not None:
        raise InputError("`gpus` starts ranks of its own, and `group` is for ranks that you start; pass only one")
    options = LoadOptions(backend, tiles, memory, strategy, gather, compile, cuda_graphs)
    own_device = resolve_device(device, group)

    if ranks == 1:
        vae = VAE(open_runtime(bundle, Link(Transport(group, own_device, timeout)), options))
    else:
        devices = devices_of_ranks(own_device, ranks, was_named=device is not None)
        vae = _load_on_own_ranks(Bundle(bundle), devices, timeout, options.checked())
    where = f"{vae.device}, {vae.ranks} ranks" if vae.ranks > 1 else str(vae.device)
    log.info("%s in %s runs on %s, %s", vae.info.title, describe_dtypes(vae._manifest.dtypes), vae.backend, where)
    return vae


def _load_on_own_ranks(bundle: Bundle, devices: list[torch.device], timeout: float, options: LoadOptions) -> "VAE":
    Division(bundle.manifest, options.strategy, len(devices), options.tiles)  # raises before any rank is started
    own_ranks = OwnRanks(devices, timeout, bundle.path, structs.asdict(options))
    try:
        transport = Transport(own_ranks.group, devices[0], timeout, own_ranks)
        return VAE(open_runtime(bundle, Link(transport, own_ranks.wakeup), options))
    except BaseException:
        own_ranks.stop()
        raise


def open_runtime(
    bundle: str | os.PathLike[str] | Bundle, link: Link, options: LoadOptions, tuned: TunedChoices | None = None
) -> Runtime:
    """Opens a bundle on this rank, as all ranks do. If that fails on one, it raises on all.

    `tuned` takes the place of the choices in the cache.
    """
    errors = FirstError(link.transport.device)
    runtime = errors.attempt(_open_on_this_rank, bundle, link, options, tuned)
    with link.transport.lock, as_current_gpu(link.transport.device):
        link.connect()
        if errors.error is not None:
            link.fail(errors.error)
        assert runtime is not None
        link.meet(runtime.intent("load"))
    return runtime


def _open_on_this_rank(
    path: str | os.PathLike[str] | Bundle, link: Link, options: LoadOptions, tuned: TunedChoices | None
) -> Runtime:
    options, transport = options.checked(), link.transport
    bundle = path if isinstance(path, Bundle) else Bundle(path)
    division = Division(bundle.manifest, options.strategy, transport.size, options.tiles)
    choices = kept_choices(bundle, transport.device) if tuned is None else tuned
    if transport.size > 1:
        choices = choices.for_several_ranks()
    budget, asks_for_graphs = options.budget, bool(options.cuda_graphs)
    backend = open_backend(options.backend, bundle, transport.device, options.compile, asks_for_graphs, budget, choices)
    if tuned is None and backend.name in choices.by_backend and not options.compile:
        log.info("as `halovae bench --tune` has found, %s runs with %s", backend.name, backend.tuning)
    cuda_graphs = backend.tuning.cuda_graphs if options.cuda_graphs is None else options.cuda_graphs
    executor = Executor(bundle.manifest, backend, transport, budget, cuda_graphs)
    return Runtime(bundle, executor, link, division, options.gather)


class VAE:
    """A bundle that is ready to run. Tensors are in the VAE's own space. Results belong to the caller."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._executor, self._link = runtime, runtime.executor, runtime.link
        self._transport, self._manifest = runtime.link.transport, runtime.bundle.manifest
        self.info = Info.of(self._manifest)
        self.backend = self._executor.backend.name
        self.device = self._executor.device
        self.dtype: torch.dtype = getattr(torch, self._manifest.dtype)
        self.encoder_dtype = self._executor.dtypes.get("encoder", self.dtype)
        self.strategy = runtime.division.strategy
        self.gather = runtime.gather
        self.rank = self._transport.rank
        self.ranks = self._transport.size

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
        pixels = self._run_whole("decoder", latents, progress, device, output, timestep=timestep)
        return cast(Tensor, pixels)  # None only on the other ranks of gather="rank0"

    @reporting_memory()
    def encode(self, pixels: Tensor, *, progress: ProgressHook | None = None) -> Posterior:
        """Encodes (B, C, T, H, W) or (B, C, H, W), or uint8 frames as `decode` gives them.

        A short tail of frames is padded by repeating the last one. A model whose norms span time takes the clip as it
        is instead, as its source does, and such a tail gets no latent frame.
        """
        moments = self._run_whole("encoder", pixels, progress)
        return cast(Posterior, None if moments is None else self._posterior(moments))

    def decode_stream(
        self,
        chunks: Iterable[Tensor],
        *,
        device: str | torch.device | None = None,
        output: Output = "float",
        timestep: float | None = None,
        length: int | None = None,
    ) -> Generator[Tensor, None, None]:
        """Decodes one clip that arrives in tensors of any lengths. Closing the stream ends it on all ranks.

        A decoder that looks ahead gives each frame once all that it depends on has arrived, and the rest at the end.
        `length` is the frames of all the tensors together. A model needs it if it divides a clip by that.
        """
        return self._run_stream("decoder", chunks, lambda pixels: pixels, device, output, length, timestep=timestep)

    def encode_stream(
        self,
        chunks: Iterable[Tensor],
        *,
        device: str | torch.device | None = None,
        length: int | None = None,
        pad: bool = False,
    ) -> Generator[Posterior, None, None]:
        """Encodes one clip that arrives in tensors of any lengths. Closing the stream ends it on all ranks.

        With `pad`, any model pads the clip so far that the latents decode to all its frames. One whose norms span time
        then needs no `length`.
        """
        return self._run_stream("encoder", chunks, self._posterior, device, "float", length, pad)

    @overload
    def open_stream(
        self,
        part: Literal["decoder"],
        *,
        device: str | torch.device | None = None,
        output: Output = "float",
        timestep: float | None = None,
        length: int | None = None,
    ) -> PushStream[Tensor]: ...

    @overload
    def open_stream(
        self, part: Literal["encoder"], *, device: str | torch.device | None = None, length: int | None = None
    ) -> PushStream[Posterior]: ...

    @reporting_memory()
    def open_stream(
        self,
        part: PartName,
        *,
        device: str | torch.device | None = None,
        output: Output = "float",
        timestep: float | None = None,
        length: int | None = None,
    ) -> PushStream[Any]:
        """Opens a stream for one clip that the caller pushes piece by piece, with the options of `decode_stream`."""
        with self._link.failing_together():
            part = converted("part", part, PartName)
            if part == "encoder" and (output != "float" or timestep is not None):
                raise InputError("`output` and `timestep` are for the decoder; leave them out")
            numbers: dict[str, object] = {"timestep": timestep} if part == "decoder" else {}
            stream = self._new_stream(part, device, output, numbers, length)
        pushed = PushStream(stream, self._transport, self._posterior if part == "encoder" else lambda pixels: pixels)
        stream.start()
        return pushed

    def _run_whole(
        self,
        part: PartName,
        x: Tensor,
        progress: ProgressHook | None = None,
        device: str | torch.device | None = None,
        output: Output = "float",
        **numbers: object,
    ) -> Tensor | None:
        """Checks a call, opens it on all ranks, and runs it. Returns None if this rank gets no result."""
        runtime = self._runtime
        with runtime.turn() as held:
            with self._link.failing_together():
                request, target = self._checked_request(part, device, output, numbers)
                if progress is not None:
                    check_function("progress", progress)
                clips = checked_input(self._manifest, part, x)
            request = structs.replace(request, shape=tuple(clips.shape))
            self._link.open_request(runtime.intent_of(request), request)
            result = WholeClips(runtime, request, clips, target, progress, held).run()
            if result is None:
                return None
            runtime.frames_made[part] += len(result) * result.shape[2]
        return depending_on(x, as_returned(result, is_image=x.ndim == 4))

    def _run_stream(
        self,
        part: PartName,
        tensors: Iterable[Tensor],
        wrap: Callable[[Tensor], Item],
        device: str | torch.device | None,
        output: Output,
        length: int | None,
        pad: bool = False,
        **numbers: object,
    ) -> Generator[Item, None, None]:
        """Checks a call, and returns a generator that yields `wrap` of each output."""
        with self._link.failing_together():
            stream = self._new_stream(part, device, output, numbers, length, pad)

        def outputs() -> Generator[Item | None, None, None]:
            with reporting_memory(), closing(stream):
                yield None
                yield from map(wrap, stream.run(tensors))

        # A generator that has not started runs no code when it is closed, and the other ranks must hear of that too.
        generator = outputs()
        next(generator)
        return cast(Generator[Item, None, None], generator)

    def _new_stream(
        self,
        part: PartName,
        device: str | torch.device | None,
        output: Output,
        numbers: dict[str, object],
        length: int | None,
        pad: bool = False,
    ) -> Stream:
        request, target = self._checked_request(part, device, output, numbers)
        known = ClipLength(converted("length", length, Count | None), converted("pad", pad, bool))
        return Stream(self._runtime, structs.replace(request, length=known), target)

    def _checked_request(
        self, part: PartName, device: str | torch.device | None, output: Output, numbers: dict[str, object]
    ) -> tuple[Request, torch.device]:
        """Checks all of a call but its input. Returns the request, and the device for its results."""
        self._runtime.check_open()
        self._runtime.bundle.part(part)  # raises if the bundle lacks it
        check_choice("output", output, get_args(Output))
        if output == "uint8":
            frame_format(self.info.traits, part)  # raises if the pixels are not colours
        request = Request(part, output, checked_numbers(self.info.traits, **numbers))
        return request, self.device if device is None else resolve_device(device)

    def _posterior(self, moments: Tensor) -> Posterior:
        return Posterior(moments, self.info.traits.has_variance)

    def follow(self) -> None:
        """On a rank other than 0, serves rank 0's calls until that closes its VAE, and then closes this one."""
        if self.rank == 0:
            raise InputError("rank 0 makes the calls; `follow` is for the other ranks of a group")
        self._runtime.check_open()
        Follower(self._runtime).run()
        self.close()

    @reporting_memory()
    def warmup(
        self, *sizes: tuple[int, int], frames: int | None = None, parts: Iterable[PartName] | None = None
    ) -> None:
        """Loads the stages, and runs each (height, width) in pixels once: by default, through every program."""
        traits = self.info.traits
        chosen = (
            self.info.parts
            if parts is None
            else converted("parts", [parts] if isinstance(parts, str) else parts, list[PartName])
        )
        frames = converted("frames", frames or None, Count | None)
        for size in [converted("size", size, FrameSize) for size in sizes]:
            for part in chosen:
                steps = self._steps_through_every_program(part)
                check_size(self._manifest, part, *size)
                latent_frames = traits.latent_frames(frames) if frames else steps
                zeros = torch.zeros(traits.input_shape(part, latent_frames, traits.latent_size(size)))
                self._run_whole(part, zeros)

    def _steps_through_every_program(self, name: PartName) -> int:
        part, traits = self._runtime.bundle.part(name), self.info.traits
        if traits.segments is not None:  # each length of a clip has its own, so it takes those of one usual length
            return traits.sample_length(1)
        programs = part.all_programs if self._executor.backend.footprint.takes_long_chunks else part.programs
        steps = sum(map(part.length, programs))
        return min(steps, traits.max_latent_frames or steps)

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
        part, size = converted("part", part, PartName), converted("size", size, FrameSize)
        frames = converted("frames", frames, Count | None)
        exported = self._runtime.bundle.part(part)  # raises if the bundle lacks it
        executor, division = self._executor, self._runtime.division
        traits, longest, latent_frames = self.info.traits, executor.longest_chunk, None
        only = []
        if frames is not None:
            latent_frames = traits.latent_frames(frames)
            input_frames = frames if part == "encoder" else latent_frames
            check_length(traits, part, input_frames)
            longest = exported.longest_chunk(input_frames, longest)
            only = segment_programs(traits, part, exported, input_frames)

        def make_plan(geometry: Geometry) -> RankPlan:
            geometry = replace(geometry, frames=traits.frames_to_keep(latent_frames))
            request = executor.plan_request(part, geometry, still=frames == 1, only=only)
            larger = larger_requests(self._manifest, request, longest)
            return executor.planner.choose(request, division.bands_per_rank, executor.budget, larger=larger)

        with self._transport.lock:
            self._runtime.check_open()
            return plan_busiest_rank(division, part, size, make_plan).device_bytes

    def check_ranks(self) -> None:
        """Raises RankLostError if a rank is known to be lost. It sends nothing, and does not wait for its turn."""
        self._runtime.check_open()
        self._transport.check_peers()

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
            frames_encoded=self._runtime.frames_made["encoder"],
            frames_decoded=self._runtime.frames_made["decoder"],
            seconds=self._runtime.seconds,
            exchanges=self._transport.rounds,
            bytes_sent=self._transport.bytes_sent,
        )

    # Giving memory back

    def release(self, *, keep_weights: bool = False) -> None:
        """Gives back the device's memory, but for the caches of open streams. The next call takes it again."""
        keep_weights = converted("keep_weights", keep_weights, bool)
        with self._transport.turn():
            # Ranks that make their own calls may release at different times, so only those that follow are told.
            has_followers = self._link.is_followed and self.rank == 0
            if has_followers and not self._runtime.is_closed and not self._transport.is_broken:
                self._link.open_request(self._runtime.intent("release"), Release(keep_weights))
            self._executor.release(keep_weights)

    def close(self) -> None:
        """Gives back all memory, and ends open streams and the ranks that follow. A caller's group is left alone."""
        streams = list(self._runtime.streams)
        self._link.close_streams(*(stream.record for stream in streams))
        with self._transport.lock:
            self._runtime.is_closed = True
            self._executor.forget_bindings()  # a group cannot end while a graph holds its exchanges
            self._link.dismiss_followers()
            for stream in streams:
                stream.release()
        with suppress(RankLostError):  # the GPU is stuck in a round with that rank, and giving back would wait for it
            self.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
