"""The options of an acceleration, which are checked before anything is exported."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

import torch

from halovae.bundle.dtypes import dtypes_by_part
from halovae.bundle.traits import PartName
from halovae.engines.build import checked_sizes
from halovae.errors import InputError, check_choice
from halovae.integrations.hosted import check_whole_frames
from halovae.runtime.backends.choice import BACKENDS
from halovae.runtime.backends.names import TENSORRT_MODULES
from halovae.runtime.opening import Options
from halovae.runtime.ranks.devices import resolve_device
from halovae.runtime.vae import load


@dataclass(frozen=True)
class AccelerationOptions:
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
        Options(**{field.name: given[field.name] for field in fields(Options)}).checked()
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
