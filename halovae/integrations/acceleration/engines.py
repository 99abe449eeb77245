"""Loads a bundle for a host, and builds TensorRT engines whenever it lacks them."""

import logging
from pathlib import Path

from halovae._util.devices import as_current_gpu
from halovae.bundle.engine_records import read_builds
from halovae.bundle.folder import Bundle
from halovae.bundle.traits import PartName
from halovae.engines.build import build
from halovae.errors import BackendError, OutputError
from halovae.integrations.acceleration.options import AccelerationOptions
from halovae.integrations.hosted import HostedVAE
from halovae.runtime.backends.names import TENSORRT_MODULES
from halovae.runtime.backends.tensorrt.builds import BeyondEnginesError
from halovae.runtime.vae import VAE, load

log = logging.getLogger("halovae")

_FIRST_VIDEO_SIZE = (720, 1280)


class SelfBuildingVAE(HostedVAE):
    """When a frame is larger than its engines take, it builds more, and loads the bundle again.

    The ranks of a caller's group keep their first engines, since those that follow would not load again.
    """

    def __init__(self, bundle: Path, options: AccelerationOptions, claim: object = None) -> None:
        """The `claim` on a bundle in the cache is kept for as long as this object is."""
        self._bundle, self.options, self._claim = bundle, options, claim
        self._is_in_a_group = options.load["group"] is not None
        super().__init__(self._load_with_first_engines())

    def vae_for(self, part: PartName, input_size: tuple[int, ...]) -> VAE:
        if self.vae.backend not in TENSORRT_MODULES or self._is_in_a_group:
            return self.vae
        size = self.traits.pixel_size(part, input_size)
        try:
            self.vae.estimate(part, size, frames=1)  # the cheapest way to ask: it loads nothing, and asks no other rank
        except BeyondEnginesError:
            log.warning("building engines for %dx%d, which is done once and can take minutes", *size)
            self.vae.release()
            self._build(self.vae.backend, [size])
            self.vae.close()
            self.vae = self._load()
        return self.vae

    def _load_with_first_engines(self) -> VAE:
        backend, sizes = self.options.load["backend"], self.options.max_sizes
        if backend not in TENSORRT_MODULES:
            return self._load()
        if not sizes and not self._is_in_a_group:
            try:
                return self._load()
            except BackendError as error:
                log.debug("there are no engines to start with: %s", error)
        side = Bundle(self._bundle).manifest.traits.sample_size
        sizes = sizes or [_FIRST_VIDEO_SIZE if side is None else (side, side)]
        try:
            self._build(backend, sizes)
        except OutputError:  # a bundle that cannot be written may have these engines already
            if not set(sizes) <= {build.max_size for build in read_builds(Bundle(self._bundle), backend)}:
                raise
        return self._load()

    def _load(self) -> VAE:
        return load(self._bundle, **self.options.load)

    def _build(self, backend: str, sizes: list[tuple[int, int]]) -> None:
        given = self.options.load
        gpus = given["group"].size() if self._is_in_a_group else (given["gpus"] or 1)
        planning = {name: given[name] for name in ("tiles", "memory", "strategy")}
        with as_current_gpu(self.options.device):  # engines are built for the current GPU
            build(self._bundle, backend=backend, max_size=sizes, gpus=gpus, **planning)
