"""What the tools share: a clip to run, its time and memory, and the rules by which backends are compared."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import psutil
import torch
from torch import Tensor

from halovae._util.devices import full_precision
from halovae.bundle.folder import Bundle
from halovae.bundle.metrics import TOLERANCES, Metrics, measure
from halovae.bundle.traits import PartName, Traits
from halovae.errors import BackendError, InputError
from halovae.runtime.backends.choice import backends_for
from halovae.runtime.execution.tracing import synchronized_clock
from halovae.runtime.ranks.processes import resolve_device
from halovae.runtime.vae import VAE

_FRAMES = 33  # enough for every family's first chunks, and then for a long one
_FRAMES_ON_A_CPU = 17


@dataclass(frozen=True)
class Workload:
    """The clip that `halovae bench` times."""

    traits: Traits
    latent_frames: int
    latent_size: tuple[int, int]

    @classmethod
    def of(cls, traits: Traits, device: torch.device, size: tuple[int, int] | None, frames: int | None) -> Self:
        is_gpu = device.type == "cuda"
        if size is None:
            size = (720, 1280) if is_gpu else (128, 128)
        if frames is None:
            frames = 1 if traits.time_stride is None else _FRAMES if is_gpu else _FRAMES_ON_A_CPU
        return cls(traits, traits.latent_frames(frames), traits.latent_size(size))

    @property
    def shape(self) -> tuple[int, int, int]:
        """The frames, the height and the width of its pixels."""
        rows, columns = self.latent_size
        return self.traits.pixel_frames(self.latent_frames), rows * self.traits.stride, columns * self.traits.stride

    def input(self, part: PartName, dtype: torch.dtype) -> Tensor:
        """Returns seeded noise on the CPU. Pixels lie in [-1, 1]."""
        shape = self.traits.input_shape(part, self.latent_frames, self.latent_size)
        generator = torch.Generator().manual_seed(0)
        if part == "encoder":
            return (2 * torch.rand(shape, generator=generator) - 1).to(dtype)
        return torch.randn(shape, generator=generator).to(dtype)


def run_part(vae: VAE, part: PartName, x: Tensor, device: torch.device | None = None) -> Tensor:
    """Returns the decoder's pixels or the encoder's moments, on `device`."""
    if part == "decoder":
        return vae.decode(x, device=device, **vae.info.traits.sample_numbers(part))
    return vae.encode(x).moments.to(device)


def seconds(work: Callable[[], object], device: torch.device) -> float:
    started = synchronized_clock(device)
    work()
    return synchronized_clock(device) - started


@contextmanager
def peak_memory(device: torch.device) -> Iterator[Callable[[], int]]:
    """Yields a function that returns the greatest growth so far: of the whole GPU's use, or of this process's RAM."""
    process, done = psutil.Process(), threading.Event()

    def used() -> int:
        if device.type != "cuda":
            return int(process.memory_info().rss)
        free, total = torch.cuda.mem_get_info(device)
        return total - free

    start = peak = used()

    def watch() -> None:
        nonlocal peak
        while not done.wait(0.005):
            peak = max(peak, used())

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield lambda: max(peak, used()) - start
    finally:
        done.set()
        watcher.join()


def matmul_ceiling(device: torch.device, dtype: torch.dtype) -> float:
    """Returns the FLOP/s of a large matrix product. A CPU is measured in float32, which its backends compute in."""
    side = 8192
    if device.type == "cpu":
        side, dtype = 2048, torch.float32
    matrix = torch.randn(side, side, device=device, dtype=dtype)
    with full_precision():
        fastest = min(seconds(lambda: matrix @ matrix, device) for _ in range(6))
    return 2 * side**3 / fastest


# The rules of `bench --against` and `bench --tune`


def device_of_contest(options: Mapping[str, Any]) -> torch.device:
    """Returns the one device on which all backends run. `options` are those of `load`, here and below."""
    if options.get("group") is not None or (options.get("gpus") or 1) > 1:
        raise InputError("--against and --tune run on one device; leave out --gpus, and start them without torchrun")
    if options.get("strategy", "exact") != "exact":
        raise InputError("--against and --tune check each result, so they need the exact strategy")
    return resolve_device(options.get("device"))


def contestants(device: torch.device, options: Mapping[str, Any]) -> tuple[str, ...]:
    if options.get("backend") is not None:
        return (options["backend"],)
    return backends_for(device, bool(options.get("compile")), bool(options.get("cuda_graphs")))


def error_of(bundle: Bundle, part: PartName, result: Tensor, expected: Tensor) -> Metrics:
    manifest = bundle.manifest
    return measure(manifest.traits, part, result, expected.float(), dim=manifest.band_dim, borders=[])


def is_right(bundle: Bundle, part: PartName, metrics: Metrics) -> bool:
    """Judges as `validate` does: the whole clip, and each of its frames and lines."""
    return metrics.within(TOLERANCES[bundle.part(part).dtype])


def none_could_run(bundle: Bundle, device: torch.device, reasons: Mapping[str, str]) -> BackendError:
    listed = ". ".join(f"{name}: {reason}" for name, reason in reasons.items())
    return BackendError(f"no backend can run {bundle.quoted} on {device}. {listed}")
