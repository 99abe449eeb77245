"""The rules that `bench --against` and `bench --tune` share: who takes part, on what device, and what is right."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from halovae.bundle.folder import Bundle
from halovae.bundle.metrics import TOLERANCES, Metrics, measure
from halovae.bundle.traits import PartName
from halovae.errors import BackendError, InputError
from halovae.runtime.backends.choice import backends_for
from halovae.runtime.ranks.devices import resolve_device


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
