"""Loads a bundle for a host, and builds TensorRT engines whenever it lacks them."""

import logging
from pathlib import Path

from halovae._util.devices import as_current_gpu
from halovae.bundle.folder import Bundle
from halovae.bundle.traits import PartName
from halovae.engines.build import build
from halovae.errors import BackendError
from halovae.integrations.acceleration.options import AccelerationOptions
from halovae.integrations.hosted import HostedVAE, pixel_size
from halovae.runtime.backends.names import TENSORRT_MODULES
from halovae.runtime.backends.tensorrt.builds import BeyondEnginesError
from halovae.runtime.vae import VAE, load

log = logging.getLogger("halovae")

_FIRST_VIDEO_SIZE = (720, 1280)


def load_with_engines(bundle: Path, options: AccelerationOptions) -> HostedVAE:
    vae = _load(bundle, options)
    # Only the caller can make the ranks of a group load again together, so a group keeps its first engines.
    if vae.backend in TENSORRT_MODULES and options.load["group"] is None:
        return _BuildingVAE(vae, bundle, options)
    return HostedVAE(vae)


def _load(bundle: Path, options: AccelerationOptions) -> VAE:
    backend = options.load["backend"]
    if backend not in TENSORRT_MODULES:
        return load(bundle, **options.load)
    if not options.max_sizes and options.load["group"] is None:
        try:
            return load(bundle, **options.load)
        except BackendError as error:
            log.debug("there are no engines to start with: %s", error)
    side = Bundle(bundle).manifest.traits.sample_size
    first_size = _FIRST_VIDEO_SIZE if side is None else (side, side)
    _build(bundle, options, backend, options.max_sizes or [first_size])
    return load(bundle, **options.load)


def _build(bundle: Path, options: AccelerationOptions, backend: str, sizes: list[tuple[int, int]]) -> None:
    group = options.load["group"]
    gpus = (options.load["gpus"] or 1) if group is None else group.size()
    planning = {name: options.load[name] for name in ("tiles", "memory", "strategy")}
    with as_current_gpu(options.device):  # engines are built for the current GPU
        build(bundle, backend=backend, max_size=sizes, gpus=gpus, **planning)


class _BuildingVAE(HostedVAE):
    """When a frame is larger than its engines take, it builds more, and loads the bundle again."""

    def __init__(self, vae: VAE, bundle: Path, options: AccelerationOptions) -> None:
        super().__init__(vae)
        self._bundle, self._options = bundle, options

    def vae_for(self, part: PartName, input_size: tuple[int, ...]) -> VAE:
        size = pixel_size(self.traits, part, input_size)
        try:
            self.vae.estimate(part, size, frames=1)  # the cheapest way to ask: it loads nothing, and asks no other rank
        except BeyondEnginesError:
            self._add_engines(size)
        return self.vae

    def _add_engines(self, size: tuple[int, int]) -> None:
        log.warning("building engines for %dx%d, which is done once and can take minutes", *size)
        self.vae.release()
        _build(self._bundle, self._options, self.vae.backend, [size])
        self.vae.close()
        self.vae = load(self._bundle, **self._options.load)
