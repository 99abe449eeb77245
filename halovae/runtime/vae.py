"""`halovae.load`, and the VAE that it returns."""

import logging
import os
import time
import weakref
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Self, cast, get_args

import torch
import torch.distributed as dist
from torch import Tensor

from halovae._util.units import parse_bytes
from halovae.bundle.folder import Bundle
from halovae.bundle.traits import PartName
from halovae.errors import InputError
from halovae.runtime.backends.choice import open_backend
from halovae.runtime.execution.executor import Executor, explained
from halovae.runtime.planning.division import check_strategy, make_timeline, make_worker
from halovae.runtime.planning.geometry import Geometry
from halovae.runtime.ranks.devices import resolve_device
from halovae.runtime.ranks.link import Link
from halovae.runtime.requests.band_runner import Gather, Worker
from halovae.runtime.requests.inputs import as_clip, check_size
from halovae.runtime.requests.posterior import Posterior
from halovae.runtime.requests.spaces import from_diffusion, to_diffusion
from halovae.runtime.requests.streams import run_stream

log = logging.getLogger("halovae")


@dataclass(frozen=True)
class Counters:
    """Totals since `load`, on this rank."""

    frames_encoded: int  # latent frames made
    frames_decoded: int  # pixel frames made
    seconds: float
    exchanges: int
    bytes_sent: int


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
    """Open a bundle. With a `group`, every rank makes this call, and every later one, in the same order.

    `tiles` is bands per rank and `memory` the budget on the device, such as "20GiB"; by default the budget is what is
    free, and the tiles are as few as fit. `timeout` is the seconds to wait for another rank. `compile` and
    `cuda_graphs` are options of the torch backend.
    """
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise InputError(f"`group` must be a process group that this rank belongs to, found {group!r}")
    if not timeout > 0:
        raise InputError(f"`timeout` must be a positive number of seconds, found {timeout!r}")
    link = Link(group, resolve_device(device, group), timeout)
    error = None
    try:
        if tiles is not None and (not isinstance(tiles, int) or tiles < 1):
            raise InputError(f"`tiles` must be a whole number of at least 1, found {tiles!r}")
        if gather not in get_args(Gather):
            raise InputError(f"unknown gather {gather!r}; choose from {', '.join(get_args(Gather))}")
        budget = None if memory is None else parse_bytes(memory)
        opened = Bundle(bundle)
        check_strategy(opened.manifest, strategy, tiles or 1, link.size)
        engine = open_backend(backend, opened, link.device, compile, cuda_graphs)
        vae = VAE(opened, Executor(opened.manifest, engine, link, tiles, budget), strategy, gather)
    except Exception as raised:
        error = raised
    with link.lock, torch.cuda.device(link.device if link.device.type == "cuda" else -1):
        link.connect()
        link.agree({} if error else vae._intent("load"), error)
    title, dtype = opened.manifest.traits.title, opened.manifest.dtype
    log.info(
        "%s in %s runs on %s, %s%s", title, dtype, vae.backend, vae.device, f", {link.size} ranks" * bool(link.peers)
    )
    return vae


class VAE:
    """Tensors are in the VAE's own space. Results are in the bundle's dtype, and belong to the caller."""

    def __init__(self, bundle: Bundle, executor: Executor, strategy: str, gather: Gather) -> None:
        self.backend, self.device = executor.backend.name, executor.device
        self.dtype: torch.dtype = getattr(torch, bundle.manifest.dtype)
        self._bundle, self._manifest, self._executor, self._link = bundle, bundle.manifest, executor, executor.link
        self._strategy, self._gather = strategy, gather
        self._workers: weakref.WeakSet[Worker] = weakref.WeakSet()
        self._frames = {"encoder": 0, "decoder": 0}
        self._seconds = 0.0
        self._closed = False

    def decode(self, latents: Tensor, *, device: str | torch.device | None = None) -> Tensor:
        """(B, C, T, H, W) or (B, C, H, W) to pixels, collected on `device` (by default, the VAE's)."""
        return self._whole("decoder", latents, device)

    def encode(self, pixels: Tensor) -> Posterior:
        """A short tail of frames is padded by repeating the last one."""
        moments = self._whole("encoder", pixels, None)
        return cast(Posterior, None if moments is None else Posterior(moments))  # None: see `gather`

    def decode_stream(self, chunks: Iterable[Tensor]) -> Generator[Tensor, None, None]:
        """Decode one clip that arrives in chunks of any lengths."""
        return self._stream("decoder", chunks)

    def encode_stream(self, chunks: Iterable[Tensor]) -> Generator[Posterior, None, None]:
        """Encode one clip that arrives in chunks of any lengths."""
        with closing(self._stream("encoder", chunks)) as stream:
            yield from map(Posterior, stream)

    def warmup(
        self, *sizes: tuple[int, int], frames: int | None = None, parts: Iterable[PartName] | None = None
    ) -> None:
        """Load the engines and run them once for each (height, width) in pixels; by default, through every program."""
        traits = self._manifest.traits
        for height, width in sizes:
            for part in self._manifest.parts if parts is None else parts:
                latents = traits.latent_frames(frames) if frames else len(self._bundle.part(part).programs)
                check_size(self._manifest, part, height, width)
                length = traits.pixel_frames(latents) if part == "encoder" else latents
                size = (side // traits.output_scale(part) for side in (height, width))
                self._whole(part, torch.zeros(1, traits.input_channels(part), length, *size), None)

    def to_diffusion(self, latents: Tensor) -> Tensor:
        """The VAE's latents as its diffusion model takes them."""
        return to_diffusion(self._manifest.traits, latents)

    def from_diffusion(self, latents: Tensor) -> Tensor:
        """A diffusion model's latents as `decode` takes them."""
        return from_diffusion(self._manifest.traits, latents)

    @property
    def counters(self) -> Counters:
        frames, link = self._frames, self._link
        return Counters(frames["encoder"], frames["decoder"], self._seconds, link.rounds, link.bytes_sent)

    def release(self) -> None:
        """Give back the device's memory, but for the caches of open streams. The next call takes it again."""
        with self._link.lock:
            self._executor.release()

    def close(self) -> None:
        """Give back all memory, and end any open streams. The process group is left alone."""
        with self._link.lock:
            self._closed = True
            for worker in list(self._workers):
                worker.close()
            self.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _check_open(self) -> None:
        if self._closed:
            raise InputError("this VAE is closed; load the bundle again")

    def _intent(self, operation: str) -> dict[str, Any]:
        tiles = self._executor.tiles if self._strategy == "patch" else None  # only there do tiles shape the result
        options = f"backend={self.backend}, strategy={self._strategy}, gather={self._gather}, tiles={tiles}"
        return {"bundle": self._bundle.id[:16], "operation": operation, "options": options}

    def _whole(self, part: PartName, x: Tensor, device: str | torch.device | None) -> Any:
        """Batch items run in turn, so that one bank of caches serves them all."""
        with self._link.lock:
            try:
                self._check_open()
                self._bundle.part(part)
                clip = as_clip(self._manifest, part, x)
                result = self._new_result(part, clip, self.device if device is None else resolve_device(device, None))
            except Exception as error:
                with self._executor.on_stream():
                    self._link.agree({}, explained(error, self.device))
                raise
            intent = {**self._intent(part[:-1]), "shape": list(x.shape)}
            for item in range(len(clip)):
                done = 0
                for frames in self._run(part, [clip[item : item + 1]], intent, clip.shape[2]):
                    assert result is not None
                    result[item : item + 1, :, done : done + frames.shape[2]] = frames
                    done += frames.shape[2]
                assert result is None or done == result.shape[2]
        return result if result is None or x.ndim == 5 else result[:, :, 0]

    def _new_result(self, part: PartName, clip: Tensor, device: torch.device) -> Tensor | None:
        traits, link, dim = self._manifest.traits, self._link, self._manifest.band_dim
        if self._gather == "rank0" and link.rank != 0:
            return None
        inward, outward = traits.input_scale(part), traits.output_scale(part)
        size = [side // inward for side in clip.shape[3:]]
        if self._gather == "none":
            size[dim] = len(Geometry(size[dim], 0, link.rank, link.size).own)
        frames = (traits.latent_frames if part == "encoder" else traits.pixel_frames)(clip.shape[2])
        shape = (len(clip), traits.output_channels(part), frames, *(side * outward for side in size))
        return torch.empty(shape, dtype=self.dtype, device=device)

    def _stream(self, part: PartName, chunks: Iterable[Tensor]) -> Generator[Tensor, None, None]:
        images = False

        def pieces() -> Iterator[Tensor]:
            nonlocal images
            self._bundle.part(part)
            if isinstance(chunks, Tensor):
                raise InputError("a stream is an iterable of chunks, not one tensor; pass `tensor.split(n, dim=2)`")
            first = None
            for chunk in chunks:
                piece = as_clip(self._manifest, part, chunk, may_be_empty=True)
                shape = (len(piece), *piece.shape[3:])
                first, images = first or shape, chunk.ndim == 4 and self._manifest.traits.time_stride is None
                if shape != first:
                    raise InputError(f"a stream's (batch, height, width) must stay {first}, found {shape}")
                yield piece

        with closing(self._run(part, pieces(), self._intent(f"{part[:-1]}_stream"), None)) as results:
            for frames in results:
                yield frames[:, :, 0] if images else frames

    def _run(
        self, part: PartName, pieces: Iterable[Tensor], intent: dict[str, Any], length: int | None
    ) -> Generator[Tensor, None, None]:
        """`length` is the frames in `pieces`, if that is known."""
        timeline = make_timeline(self._manifest.traits, part)
        worker = make_worker(self._executor, part, self._strategy, self._gather, still=length == 1)
        self._workers.add(worker)
        stream = run_stream(self._executor, worker, timeline.cut(pieces), intent, self._check_open, length is None)
        with closing(stream):
            resumed = time.perf_counter()
            for frames in timeline.join(stream):
                with self._link.lock:
                    self._seconds += time.perf_counter() - resumed
                    self._frames[part] += len(frames) * frames.shape[2]
                yield frames
                resumed = time.perf_counter()
