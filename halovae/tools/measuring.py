"""What the tools share: a clip to run, its time and memory, and the rules by which backends are compared."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import psutil
import torch
from torch import Tensor

from halovae._util.arguments import FrameSize
from halovae._util.devices import describe_host
from halovae.bundle.dtypes import describe_dtypes
from halovae.bundle.folder import Bundle
from halovae.bundle.manifest import Manifest
from halovae.bundle.metrics import TOLERANCES, measure
from halovae.bundle.traits import PartName
from halovae.errors import BackendError, InputError
from halovae.runtime.backends.choice import backends_for
from halovae.runtime.execution.tracing import synchronized_clock
from halovae.runtime.ranks.processes import resolve_device
from halovae.runtime.vae import VAE

_FRAMES = 33  # enough for every family's first chunks, and then for a long one
_FRAMES_ON_A_CPU = 17


class Workload:
    """The clip that `halovae bench` times."""

    def __init__(self, manifest: Manifest, device: torch.device, size: FrameSize | None, frames: int | None) -> None:
        traits, is_gpu = manifest.traits, device.type == "cuda"
        if size is None:
            size = (720, 1280) if is_gpu else (128, 128)
        if frames is None:
            frames = 1 if traits.time_stride is None else _FRAMES if is_gpu else _FRAMES_ON_A_CPU
        self._manifest, self._device = manifest, device
        self._latent_frames, self._latent_size = traits.latent_frames(frames), traits.latent_size(size)
        self.frames = traits.pixel_frames(self._latent_frames)

    def input(self, part: PartName) -> Tensor:
        """Returns seeded noise in the part's type, on the CPU. Pixels lie in [-1, 1]."""
        shape = self._manifest.traits.input_shape(part, self._latent_frames, self._latent_size)
        generator, dtype = torch.Generator().manual_seed(0), getattr(torch, self._manifest.dtypes[part])
        if part == "encoder":
            return (2 * torch.rand(shape, generator=generator) - 1).to(dtype)
        return torch.randn(shape, generator=generator).to(dtype)

    def describe(self) -> dict[str, Any]:
        """Returns what was timed, and where. Every report's figures start with this."""
        manifest = self._manifest
        shape = (self.frames, *(side * manifest.traits.stride for side in self._latent_size))
        what = {"vae": manifest.traits.title, "dtype": manifest.dtype, "dtypes": manifest.dtypes, "shape": shape}
        return what | describe_host(self._device)


def title_of_workload(figures: Mapping[str, Any]) -> str:
    return f"{figures['vae']} in {describe_dtypes(figures['dtypes'])}, {'x'.join(map(str, figures['shape']))}"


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


def judge(bundle: Bundle, part: PartName, result: Tensor, expected: Tensor) -> tuple[float, bool]:
    """Returns the relative error, and whether `validate` would pass the whole clip and each of its frames and lines."""
    manifest = bundle.manifest
    metrics = measure(manifest.traits, part, result, expected.float(), dim=manifest.band_dim, borders=[])
    return metrics.relative_error, metrics.within(TOLERANCES[bundle.part(part).dtype])


def none_could_run(bundle: Bundle, device: torch.device, reasons: Mapping[str, str]) -> BackendError:
    listed = ". ".join(f"{name}: {reason}" for name, reason in reasons.items())
    return BackendError(f"no backend can run {bundle.quoted} on {device}. {listed}")
