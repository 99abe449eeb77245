"""Takes a stack's own VAE, the stock, to a drop-in: reads the options, checks the stock, and loads each part."""

import inspect
import json
import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from halovae._util.devices import full_precision
from halovae.bundle.metrics import relative_error
from halovae.bundle.traits import PartName, Traits
from halovae.errors import CheckpointError, InputError, reporting_memory
from halovae.integrations.acceleration.checked import OriginalIsFaster, checked_vae, require_a_fast_backend
from halovae.integrations.acceleration.loading import AccelerationOptions
from halovae.integrations.hosted import HostedVAE
from halovae.integrations.stacks.drop_in import StackVAE, passing_for
from halovae.integrations.stacks.entry_points import WAY_OUT, InterfaceError, expecting_interface
from halovae.models.checkpoints.readers import read_checkpoint
from halovae.models.nn.autoencoder import Autoencoder
from halovae.models.registry import from_checkpoint
from halovae.models.samples import frames_for_all_scenes, sample_latents, sample_pixels
from halovae.models.source_module import SourceModule

OPTIONS = "HALOVAE_OPTIONS"

_SETTLED_BY_THE_STACK = ("device", "group", "gpus", "gather")
_TOLERANCE = 1e-3  # relative L2, between two calls of the stock in float32
_LEAST_SAMPLE_SIDE = 4  # in latent lines

Samples = dict[PartName, tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Stack:
    """What differs between the stacks."""

    package: str
    covered: str  # its VAEs that have a drop-in, in words
    drop_in_for: Callable[[Traits], type[StackVAE] | None]
    log: logging.Logger  # one whose lines the stack shows


def check_options() -> None:
    """Raises InputError early for options that are wrong on any device. A stack may take minutes to load."""
    _options_for(None, group=None)


def _options_for(device: torch.device | None, group: dist.ProcessGroup | None) -> AccelerationOptions:
    """Returns the user's options for a VAE on this device and these ranks. With no device, it touches none."""
    text = os.environ.get(OPTIONS) or "{}"
    try:
        given = json.loads(text)
    except ValueError:
        given = None
    if not isinstance(given, dict):
        raise InputError(f'{OPTIONS} must be a JSON object such as {{"memory": "8GiB"}}, found {text!r}')
    for name in _SETTLED_BY_THE_STACK:
        if name in given:
            raise InputError(f"{OPTIONS} cannot set `{name}`: the stack decides where its VAE runs")
    if device is None:  # a backend's readiness depends on it, and `max_size` on the backend
        given |= {"backend": None, "max_size": None}
    for_the_export = {name: given.pop(name, None) for name in ("dtype", "encoder_dtype", "max_size")}
    try:
        return AccelerationOptions.checked({**given, "device": device or "cpu", "group": group}, **for_the_export)
    except InputError as error:
        raise InputError(f"{OPTIONS}: {error}") from error


@reporting_memory()
def replaced(
    stack: Stack,
    stock: nn.Module,
    config: Mapping[str, Any],
    device: torch.device,
    groups: Mapping[PartName, dist.ProcessGroup | None],
) -> nn.Module:
    """Returns a checked drop-in for `stock`, or `stock` itself if that is the faster. All ranks make this call.

    `config` has diffusers' keys. Each part runs on its group, or with None on each rank alone.
    """
    model, kind = _covered_model(stack, stock, config)
    _check_signatures(stack, stock, kind)
    groups = {part: group for part, group in groups.items() if group is not None and group.size() > 1}
    options = {part: _options_for(device, groups.get(part)) for part in model.parts}
    try:
        require_a_fast_backend(options[model.parts[0]])
        samples = _samples(stack, stock, kind, model, device)
        hosted = _loaded_parts(model, options, samples)
    except OriginalIsFaster as reason:
        stack.log.warning("%s", reason)
        return stock
    has_a_budget = options[model.parts[0]].load["memory"] is not None
    with expecting_interface(stack.package, f"standing in for {type(stock).__name__}"):
        drop_in = passing_for(kind, type(stock))(hosted, stock, keeps_buffers=has_a_budget)
    for part, each in hosted.items():
        each.vae.release()  # a stack may load into a pool of memory that is for its own weights
        vae = each.vae
        dtype = vae.encoder_dtype if part == "encoder" else vae.dtype
        where = f"{vae.device}, with {vae.ranks} ranks" if vae.ranks > 1 else vae.device
        stack.log.info("halovae runs the %s of %s in %s on %s, %s", part, vae.info.title, dtype, vae.backend, where)
    return drop_in


def _covered_model(stack: Stack, stock: nn.Module, config: Mapping[str, Any]) -> tuple[Autoencoder, type[StackVAE]]:
    name, covered = type(stock).__name__, f"halovae's plug-in for {stack.package} covers {stack.covered}"
    try:
        model = from_checkpoint(replace(read_checkpoint(stock), config=config), None, overrides=None)
    except CheckpointError as error:
        raise CheckpointError(f"{covered}, and cannot read this {name}; {WAY_OUT}. {error}") from error
    kind = stack.drop_in_for(model.traits)
    if kind is None:
        raise CheckpointError(f"{covered}, and not this {name}; {WAY_OUT}")
    return model, kind


def _check_signatures(stack: Stack, stock: nn.Module, kind: type[StackVAE]) -> None:
    """Refuses a stock that has a call of the drop-in with other arguments, since the stack may pass any of its own."""
    for name in kind.calls():
        if not hasattr(type(stock), name):
            continue
        found, expected = (_named_arguments(getattr(owner, name)) for owner in (type(stock), kind))
        if found != expected[: len(found)]:
            difference = f"{type(stock).__name__}.{name} takes ({', '.join(found)}), not ({', '.join(expected)})"
            raise InterfaceError(stack.package, difference)


def _named_arguments(method: Callable[..., Any]) -> list[str]:
    _, *arguments = inspect.signature(method).parameters.values()
    return [each.name for each in arguments if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]


def _samples(stack: Stack, stock: nn.Module, kind: type[StackVAE], model: Autoencoder, device: torch.device) -> Samples:
    """Returns a small input for each part and the stock's result, which each of its calls for that part must give.

    The stock runs on the stack's device, since its layers may exchange lines with those of other ranks.
    """
    traits, source = model.traits, SourceModule(stock, model.traits)
    side = max(_LEAST_SAMPLE_SIDE, dist.get_world_size() if dist.is_initialized() else 1)  # a line for each rank
    frames, size = frames_for_all_scenes(traits), (side, side + 1)
    samples: Samples = {}
    for part in model.parts:
        if part == "encoder":
            x = sample_pixels(traits, frames, size)
        else:
            x = sample_latents(traits, frames, size, samples["encoder"][1] if "encoder" in samples else None)
        for name, probe in kind.probes[part].items():
            if not hasattr(stock, name) and part in samples:
                continue
            call = f"{source.name}.{name}"
            with expecting_interface(stack.package, call), torch.no_grad(), full_precision():
                result = _probed(source, probe, x.to(device), is_video=traits.time_stride is not None)
            _, expected = samples.setdefault(part, (x, result))
            if result.shape != expected.shape or relative_error(result, expected) > _TOLERANCE:
                raise InterfaceError(stack.package, f"{call} does not give what its {part} gives for a whole clip")
    return samples


def _probed(source: SourceModule, probe: Callable[[Any, Tensor], Any], x: Tensor, is_video: bool) -> Tensor:
    """Takes and returns (1, C, T, H, W). To an image model, the frames are a batch."""
    given = x if is_video else x[0].transpose(0, 1)
    result = source.working_like(x, partial(probe, source.module, given))
    if not isinstance(result, Tensor):
        raise TypeError(f"it returns a {type(result).__name__} where a tensor was expected")
    return (result if is_video else result.transpose(0, 1)[None]).cpu()


def _loaded_parts(
    model: Autoencoder, options: Mapping[PartName, AccelerationOptions], samples: Samples
) -> dict[PartName, HostedVAE]:
    """Loads the bundle once for each group of ranks."""
    hosted: dict[PartName, HostedVAE] = {}
    for part in model.parts:
        if part not in hosted:
            alike = {other: sample for other, sample in samples.items() if options[other] == options[part]}
            hosted |= dict.fromkeys(alike, checked_vae(model, options[part], alike))
    return hosted
