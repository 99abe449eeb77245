"""`halovae bench --against`: eager PyTorch and every backend that is ready, on one clip, taking turns."""

import logging
import math
import os
import statistics
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from halovae._util.devices import full_precision
from halovae._util.quantities import format_bytes
from halovae.bundle.dtypes import describe_dtypes
from halovae.bundle.folder import Bundle
from halovae.bundle.traits import PartName
from halovae.errors import BackendError, MemoryLimitError
from halovae.models.checkpoints.readers import Source
from halovae.runtime.vae import load
from halovae.tools import measuring
from halovae.tools.measuring import Workload, judge, peak_memory, run_part, seconds, title_of_workload
from halovae.tools.validation.reference import Exported, Reference, load_reference, within_memory

log = logging.getLogger("halovae")

EAGER = "eager"
_ROUNDS = 3


@dataclass
class _Arm:
    """One contestant."""

    run: Callable[[PartName, Tensor], Tensor]
    release: Callable[[], None]  # gives the device's memory back, for the next arm


@dataclass
class _Score:
    """The times, the memory and the error of one arm on one part."""

    seconds: list[float] = field(default_factory=list)
    peak_bytes: int = 0
    error: float = math.inf
    is_right: bool = False


class _Eager:
    """The checkpoint's own code if it has any, and otherwise halovae's model in chunks."""

    def __init__(self, reference: Reference, device: torch.device) -> None:
        self._reference, self._device = reference, device
        self._module = reference.model if reference.source is None else reference.source.module

    def run(self, dtype: torch.dtype, part: PartName, x: Tensor) -> Tensor:
        """Runs a part in `dtype`. The weights stay in it, so the runs in float32 must come first."""
        model, source = self._reference.model, self._reference.source
        with within_memory(self._device), torch.no_grad():
            x = x.to(self._device, dtype)
            weight = next(self._module.parameters())
            if (weight.device, weight.dtype) != (x.device, dtype):
                torch.nn.Module.to(self._module, self._device, dtype)  # diffusers' own `to` warns of any dtype
            if source is not None:
                return source.run(part, x)
            return model.run_in_chunks(part, x, **model.traits.sample_numbers(part))

    def release(self) -> None:
        self._module.cpu()
        if self._device.type == "cuda":
            torch.cuda.empty_cache()


def compare(
    path: str | os.PathLike[str], checkpoint: Source, size: tuple[int, int] | None, frames: int | None, **options: Any
) -> dict[str, Any]:
    """Times eager PyTorch and each backend, and measures their errors. The options are those of `load`."""
    bundle, device = Bundle(path), measuring.device_of_contest(options)
    manifest = bundle.manifest
    workload = Workload(manifest, device, size, frames)
    reference = load_reference(Exported.of(bundle), checkpoint, kind=None)
    eager = _Eager(reference, device)
    eagers_dtypes = dict.fromkeys(manifest.parts, "float32") if device.type == "cpu" else manifest.dtypes

    def run_eager(part: PartName, x: Tensor) -> Tensor:
        return eager.run(getattr(torch, eagers_dtypes[part]), part, x)

    arms = {EAGER: _Arm(run_eager, eager.release)}
    others = {key: value for key, value in options.items() if key != "backend"}
    not_run = {}
    with ExitStack() as stack:
        for name in measuring.contestants(device, options):
            try:
                vae = stack.enter_context(load(path, backend=name, **others))
                arms[name] = _Arm(partial(run_part, vae), vae.release)
            except BackendError as error:
                not_run[name] = str(error)

        inputs = {part: workload.input(part) for part in manifest.parts}
        with full_precision():
            expected = {part: eager.run(torch.float32, part, x).cpu() for part, x in inputs.items()}
        eager.release()
        parts = {}
        for part in sorted(inputs, key=lambda part: -inputs[part].itemsize):  # eager's weights only get narrower
            parts[part] = _summarised(_take_turns(bundle, arms, part, inputs[part].to(device), expected[part], not_run))
    if not any(name != EAGER for arms_of_part in parts.values() for name in arms_of_part):
        raise measuring.none_could_run(bundle, device, not_run)
    eagers_title = f"{reference.class_name} in {describe_dtypes(eagers_dtypes)}"
    return {**workload.describe(), "eager": eagers_title, "parts": parts, "not_run": not_run}


def _take_turns(
    bundle: Bundle, arms: dict[str, _Arm], part: PartName, x: Tensor, expected: Tensor, not_run: dict[str, str]
) -> dict[str, _Score]:
    """Times the arms in rounds, and adds those that fail to `not_run`.

    Each arm has the device to itself, so a turn starts with a call that is not timed.
    """
    figures = {name: _Score() for name in arms}
    for number in range(1, _ROUNDS + 1):
        log.info("the %s, round %d of %d", part, number, _ROUNDS)
        for name, own in list(figures.items()):
            arm = arms[name]
            try:
                with peak_memory(x.device) as growth:
                    result = arm.run(part, x).cpu()
                    own.peak_bytes = max(own.peak_bytes, growth())
                own.seconds.append(seconds(partial(arm.run, part, x), x.device))
                own.error, own.is_right = judge(bundle, part, result, expected)
            except (BackendError, MemoryLimitError) as error:
                if name == EAGER:
                    raise
                not_run[name] = str(error)
                del figures[name]
            finally:
                arm.release()
    return figures


def _summarised(figures: dict[str, _Score]) -> dict[str, dict[str, Any]]:
    eagers_seconds = statistics.median(figures[EAGER].seconds)
    return {
        name: {
            "seconds": statistics.median(own.seconds),
            "speed": eagers_seconds / statistics.median(own.seconds),
            "peak_bytes": own.peak_bytes,
            "error": own.error if math.isfinite(own.error) else None,
            "is_right": own.is_right,
        }
        for name, own in figures.items()
    }


def all_backends_are_right(figures: dict[str, Any]) -> bool:
    return all(arm["is_right"] for arms in figures["parts"].values() for name, arm in arms.items() if name != EAGER)


def render(figures: dict[str, Any]) -> str:
    lines = [
        f"{title_of_workload(figures)}, on {figures['hardware']}",
        f"eager is {figures['eager']}; times are medians of {_ROUNDS}, and errors are against eager in float32",
    ]
    for part, arms in figures["parts"].items():
        lines += ["", f"{part:<14}{'seconds':>9}{'speed':>9}{'peak memory':>14}{'error':>12}"]
        for name, arm in arms.items():
            error = "not finite" if arm["error"] is None else f"{arm['error']:.1e}"
            row = f"{arm['seconds']:9.3f}{arm['speed']:8.2f}x{format_bytes(arm['peak_bytes']):>14}{error:>12}"
            lines.append(f"  {name:<12}{row}" + ("" if arm["is_right"] else "  beyond the tolerance"))
    if figures["not_run"]:
        lines += ["", *(f"not run: {name}: {reason}" for name, reason in figures["not_run"].items())]
    return "\n".join(lines)
