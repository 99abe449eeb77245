"""Compares a standalone folder with its checkpoint. The loop is halovae's own copy of run.py, never the folder's."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from halovae.bundle.metrics import measure
from halovae.bundle.traits import PartName, Traits
from halovae.errors import BackendError, BundleError, InputError, MemoryLimitError, brief
from halovae.exporters.standalone import run
from halovae.runtime.backends.names import ONNXRUNTIME
from halovae.runtime.backends.onnxruntime import OnnxRuntime
from halovae.runtime.ranks.processes import resolve_device
from halovae.runtime.timelines import DecoderWindows, EncoderWindows, pad_frames
from halovae.tools.validation.diagnose import outside_cause
from halovae.tools.validation.inputs import compare_parts
from halovae.tools.validation.reference import Reference, within_memory
from halovae.tools.validation.report import Comparison, Report
from halovae.tools.validation.standalone_folder import StandaloneFolder
from halovae.tools.validation.wanted import RunSetup, Wanted

_STILLS_AT_ONCE = 3  # the four scenes then run as a batch and as a lone picture
_ROWS = -2
# The options of `load` that ask for nothing but what a standalone graph does anyway, with the values that do so.
_HARMLESS_OPTIONS: dict[str, tuple[object, ...]] = {
    "backend": (None, ONNXRUNTIME),
    "group": (None,),
    "gpus": (None, 1),
    "tiles": (None, 1),
    "memory": (None,),
    "strategy": ("exact",),
    "compile": (False,),
    "cuda_graphs": (None, False),
}


def validate_standalone(path: Path, wanted: Wanted, options: dict[str, Any]) -> Report:
    device = _device_of(options)
    folder = StandaloneFolder(path)
    if device.type == "cpu" and "bfloat16" in folder.dtypes.values():
        raise BackendError("onnxruntime has no bfloat16 kernels for the CPU; use --device cuda, or export in float32")
    info = folder.info
    wanted = replace(wanted, size=_size_within_a_tile(info.traits, wanted.size))
    eager, pixels = wanted.prepare(folder.exported, info)
    _check_traits(folder, eager)
    if min(pixels.shape[-2:]) < info.min_side:
        raise InputError(f"these graphs need at least {info.min_side} pixels a side; raise --size")

    compare = partial(_compare_part, folder, eager, device)
    comparisons = compare_parts(info, compare, eager, device, pixels, are_samples=wanted.clip is None)
    return wanted.report(info, eager, RunSetup(folder.path, folder.id, ONNXRUNTIME, device), comparisons)


def _device_of(options: dict[str, Any]) -> torch.device:
    """Returns the device that ONNX Runtime is to run on. As for run.py, the default is the CPU."""
    for name, value in options.items():
        if name not in ("device", "timeout") and value not in _HARMLESS_OPTIONS.get(name, ()):
            raise InputError(
                f"a standalone folder runs whole frames on {ONNXRUNTIME}, in one process; leave `{name}` out"
            )
    device = resolve_device(options.get("device") or "cpu")
    OnnxRuntime.require_ready(ONNXRUNTIME, device)
    return device


def _size_within_a_tile(traits: Traits, size: tuple[int, int] | None) -> tuple[int, int] | None:
    """A graph of a model that is defined on tiles computes one of them. Blending them is left to the user's runtime."""
    if traits.tiling is None:
        return size
    side = traits.tiling.side
    if size is not None and max(size) > side:
        raise InputError(f"these graphs compute one tile, so --size can be at most {side}x{side}")
    return size or (side, min(side, 96))


def _check_traits(folder: StandaloneFolder, eager: Reference) -> None:
    """The inputs are made by the folder's traits, so the reference could not take those of a wrong one."""
    stated, found = folder.info.traits, eager.model.traits
    for name in ("latent_channels", "stride", "time_stride", "pixel_channels", "tiling", "windows"):
        if getattr(stated, name) != getattr(found, name):
            raise BundleError(
                f"{folder.quoted} states {name} = {getattr(stated, name)}, "
                f"and {eager.checkpoint_name} has {getattr(found, name)}; {folder.export_again}"
            )


def _compare_part(
    folder: StandaloneFolder, eager: Reference, device: torch.device, part: PartName, x: Tensor
) -> Comparison:
    """Returns the comparison of the clip `x`, unless that passes and the one of a batch does not."""
    with _reporting_failure(folder, f"load the {part}"):
        graphs = run.in_order([run.OnnxProgram(file, str(device)) for file in folder.graphs[part]])
    comparison = _compare(folder, graphs, eager, device, part, x)
    traits = folder.info.traits
    # All frames of an image model are stills, so it has just run a batch.
    if comparison.passed and graphs[0].takes_batches and traits.time_stride is not None:
        clip = x if traits.tiling is not None else x[:, :, :1]
        batch = _compare(folder, graphs, eager, device, part, torch.cat([clip, clip.flip(-1)]))
        if not batch.passed:
            batch.diagnosis = f"one item passes, and this is a batch of two: {batch.diagnosis}"
            return batch
    return comparison


def _compare(
    folder: StandaloneFolder,
    graphs: list[run.OnnxProgram],
    eager: Reference,
    device: torch.device,
    part: PartName,
    x: Tensor,
) -> Comparison:
    traits, expected, metrics = folder.info.traits, eager.run(part, x, device), None
    with within_memory(torch.device("cpu")):
        with _reporting_failure(folder, f"run the {part}"):
            result = _run(graphs, traits, part, x)
        if result is not None and result.shape != expected.shape:
            raise BundleError(
                f"the {part} of {folder.quoted} gives {tuple(result.shape)}, "
                f"and that of {eager.checkpoint_name} gives {tuple(expected.shape)}; {folder.export_again}"
            )
        if result is not None:
            metrics = measure(traits, part, result, expected, _ROWS, borders=())
    comparison = Comparison(part, x, expected, result, metrics, folder.dtypes[part])
    if not comparison.passed:
        comparison.diagnosis = _explain_miss(eager, comparison, device)
    return comparison


def _explain_miss(eager: Reference, miss: Comparison, device: torch.device) -> str:
    try:
        cause = outside_cause(eager, miss, device)
    except MemoryLimitError as error:
        return f"the miss cannot be traced: {error}"
    return cause or (
        "the cause is in the graphs, or in ONNX Runtime. To find the layer, export a bundle with the same options, "
        "and validate that"
    )


def _run(graphs: list[run.OnnxProgram], traits: Traits, part: PartName, x: Tensor) -> Tensor | None:
    """Takes and returns (B, C, T, H, W). The result is None if it is not finite."""
    if traits.tiling is not None:
        result = _run_tiles(graphs, traits, part, x)
        return result if result.isfinite().all() else None
    if part == "encoder":  # one that looks ahead reads copies of the last frame
        x = pad_frames(x, traits.frames.frames_read(traits.latent_frames(x.shape[2])))
    with suppress(run.NotFiniteError):
        return torch.from_numpy(run.run(graphs, x.numpy(), at_once=_STILLS_AT_ONCE, **traits.sample_numbers(part)))
    return None


def _run_tiles(graphs: list[run.OnnxProgram], traits: Traits, part: PartName, tiles: Tensor) -> Tensor:
    """Runs clips of one tile each as a batch. Any windows in time are cut and joined as halovae's runtime does."""

    def run_window(window: Tensor) -> Tensor:
        frames = window.movedim(2, 0).flatten(0, 1).numpy()  # (frames * n, C, H, W)
        results = np.concatenate(list(run.run_chunks(graphs, frames, items=len(tiles), **traits.sample_numbers(part))))
        return torch.from_numpy(results).unflatten(0, (-1, len(tiles))).movedim(0, 2)

    if traits.windows is None:
        return run_window(tiles)
    timeline = EncoderWindows(traits) if part == "encoder" else DecoderWindows(traits)
    outputs = []
    for chunk in [*timeline.chunks_of(tiles), *timeline.finish()]:
        outputs += timeline.outputs(chunk, run_window(chunk.frames), by_step=False)
    return torch.cat([*outputs, *timeline.last_outputs()], dim=2)


@contextmanager
def _reporting_failure(folder: StandaloneFolder, action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # ONNX Runtime's exception types share no base
        if isinstance(error, MemoryError) or "allocate" in str(error) or "bad_alloc" in str(error):
            raise MemoryLimitError(f"there is too little memory to {action}; lower --size or --frames") from error
        raise BundleError(f"{ONNXRUNTIME} cannot {action} of {folder.quoted}: {brief(error)}") from error
