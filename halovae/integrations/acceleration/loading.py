"""Checks a host's options, loads a bundle with them, and builds TensorRT engines whenever it lacks them."""

import inspect
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch

from halovae._util.devices import as_current_gpu
from halovae.bundle.dtypes import dtypes_by_part
from halovae.bundle.engine_records import read_builds
from halovae.bundle.folder import Bundle
from halovae.bundle.traits import PartName
from halovae.engines.build import build, checked_sizes
from halovae.errors import BackendError, InputError, OutputError, check_choice
from halovae.integrations.hosted import HostedVAE, check_whole_frames
from halovae.runtime.backends.choice import BACKENDS
from halovae.runtime.backends.names import TENSORRT_MODULES
from halovae.runtime.backends.tensorrt.builds import BeyondEnginesError
from halovae.runtime.ranks.processes import resolve_device
from halovae.runtime.vae import VAE, LoadOptions, load

log = logging.getLogger("halovae")

_FIRST_VIDEO_SIZE = (720, 1280)


@dataclass(frozen=True)
class AccelerationOptions:
    """The options of an acceleration, which are checked before anything is exported."""

    load: dict[str, Any]  # every option of `halovae.load`
    device: torch.device  # that those options lead to
    dtypes: dict[PartName, str | None]  # None leaves a part's to the export
    max_sizes: list[tuple[int, int]]  # to build engines for at the start

    @classmethod
    def checked(
        cls, load_options: Mapping[str, Any], dtype: Any = None, encoder_dtype: Any = None, max_size: Any = None
    ) -> Self:
        parameters = inspect.signature(load).parameters
        defaults = {name: each.default for name, each in parameters.items() if each.kind == each.KEYWORD_ONLY}
        for name in load_options:
            check_choice("option", name, [*defaults, "dtype", "encoder_dtype", "max_size"])
        given = defaults | dict(load_options)
        LoadOptions(**{name: given[name] for name in LoadOptions.__struct_fields__}).checked()
        check_whole_frames(given["gather"])
        device, backend = resolve_device(given["device"], given["group"]), given["backend"]
        if device.type != "cpu":  # ranks on the CPU are only for a caller who names it
            given["device"] = device
        if backend is not None:
            BACKENDS[backend].require_ready(backend, device)
        dtypes = dtypes_by_part(dtype, encoder_dtype)
        if max_size is not None and backend not in TENSORRT_MODULES:
            raise InputError(f"`max_size` is for engines; set `backend` to {' or '.join(TENSORRT_MODULES)}")
        return cls(given, device, dtypes, [] if max_size is None else checked_sizes(max_size))

    @property
    def takes_the_default_on_a_gpu(self) -> bool:
        return self.device.type != "cpu" and self.load["backend"] is None and not self.load["compile"]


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
