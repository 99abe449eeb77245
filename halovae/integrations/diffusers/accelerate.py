"""`halovae.accelerate`, which replaces a pipeline's own VAE, and `halovae.restore`, which puts it back."""

import logging
from collections.abc import Iterable
from copy import deepcopy
from itertools import product
from typing import Any, TypeVar

import torch
from diffusers.models.modeling_utils import ModelMixin
from torch import nn

from halovae._util.arguments import wrong_argument
from halovae.errors import CheckpointError, InputError, reporting_memory
from halovae.exporters.frontend.model import Converted
from halovae.exporters.live_check import check_live_module
from halovae.exporters.sources import has_codebook, model_of, without_codebook
from halovae.integrations.acceleration.checked import OriginalIsFaster, checked_vae, require_a_fast_backend
from halovae.integrations.acceleration.loading import AccelerationOptions, SelfBuildingVAE
from halovae.integrations.diffusers.drop_in import DiffusersVAE, drop_in_for
from halovae.integrations.diffusers.original import (
    Original,
    can_be_moved,
    carry_offload_over,
    config_of,
    execution_device,
    first_weight,
    is_loaded_layer_by_layer,
    offloaded_groups,
    without_offload,
)
from halovae.models.checkpoints.readers import read_checkpoint
from halovae.models.source_module import SourceModule

log = logging.getLogger("halovae")

Pipeline = TypeVar("Pipeline")

_MEMBERS = ("vae", "movq", "vqvae")  # what pipelines call their autoencoder


@reporting_memory()
def accelerate(
    pipe: Pipeline,
    *,
    dtype: str | torch.dtype | None = None,
    encoder_dtype: str | torch.dtype | None = None,
    max_size: tuple[int, int] | Iterable[tuple[int, int]] | None = None,
    **load_options: Any,
) -> Pipeline:
    """Exports `pipe.vae` unless it is in the cache, checks the result against it, swaps it in, and returns `pipe`.

    Given a VAE in place of a pipeline, it returns the drop-in for that. A 2D autoencoder that has no family is
    converted as it is.

    The types are as for `halovae.export`, but float32 by default on a CPU. With a TensorRT backend, engines are built
    for `max_size`, and later for any larger frame. The other options are those of `halovae.load`.

    The original is moved to the CPU, and kept for gradients and for `restore`. If anything fails, the pipeline keeps
    it. It also does, with a warning, if no backend is named and the only one that is ready on this GPU would be slower.
    """
    original = _vae_of(pipe)
    device = execution_device(original)
    if load_options.get("device") is None and device.type != "cpu":
        load_options["device"] = device
    options = AccelerationOptions.checked(load_options, dtype, encoder_dtype, max_size)
    if isinstance(original, DiffusersVAE):
        if not isinstance(original.hosted, SelfBuildingVAE) or original.hosted.options != options:
            raise InputError("halovae already runs this VAE; for other options, call `halovae.restore` first")
        return pipe

    try:
        require_a_fast_backend(options)
        drop_in = _checked_drop_in(original, options)
    except OriginalIsFaster as reason:
        log.warning("%s", reason)
        return pipe
    _copy_device_and_type(original, drop_in)
    accelerated = _swapped(pipe, original, drop_in)
    if can_be_moved(original):
        original.to("cpu")
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    return accelerated


@reporting_memory()
def restore(pipe: Pipeline) -> Pipeline:
    """Puts back the VAE that `accelerate` has replaced, and returns `pipe`. Given the drop-in, it returns the original.

    The original gets the device and the type that the drop-in shows. A pipeline that has its own VAE is left alone.
    """
    drop_in = _vae_of(pipe)
    if not isinstance(drop_in, DiffusersVAE):
        return pipe
    if drop_in.hosted.original is None:
        raise InputError("this VAE comes from a bundle and not from `accelerate`, so there is no original to put back")
    original = drop_in.hosted.original.module
    drop_in.vae.release()  # not `close`, since other pipelines may share it
    if drop_in.result_dtype is not None:
        nn.Module.to(original, drop_in.result_dtype)  # diffusers' own `to` warns of any dtype
    if can_be_moved(original) and not is_loaded_layer_by_layer(drop_in):
        original.to(drop_in.device)
    return _swapped(pipe, drop_in, original)


def _unwrapped(vae: object) -> object:
    return getattr(vae, "_orig_mod", vae)  # inside torch.compile's wrapper


def _vae_of(pipe: object) -> Any:
    for candidate in map(_unwrapped, [*(getattr(pipe, name, None) for name in _MEMBERS), pipe]):
        if isinstance(candidate, nn.Module) and hasattr(candidate, "decode"):
            return candidate
    raise wrong_argument("pipe", "a diffusers pipeline that has a `vae`, or such a VAE", pipe)


def _swapped(pipe: Any, old: Any, new: Any) -> Any:
    """Returns `pipe` with the new VAE in place of the old one, or the new one if `pipe` is the old."""
    is_bare = _unwrapped(pipe) is old
    if not is_bare:
        # A combined pipeline, such as VisualCloze, does its work in inner ones that share its VAE.
        for owner, name in product([pipe, *vars(pipe).values()], _MEMBERS):
            if _unwrapped(getattr(owner, name, None)) is old:
                setattr(owner, name, new)
    carry_offload_over(pipe, old, new)
    return new if is_bare else pipe


def _checked_drop_in(original: ModelMixin, options: AccelerationOptions) -> DiffusersVAE:
    # Pipelines decode with a codebook or without it, so the drop-in applies that by itself.
    overrides = {"force_not_quantize": True} if has_codebook(original) else {}
    called = without_codebook(original) if overrides else original
    # A family's drop-in has the calls of diffusers' class, and a converted one has those of any.
    family = None if isinstance(original, ModelMixin) else Converted.family
    with without_offload(original):
        model = model_of(original, read_checkpoint(original), family, overrides)
        samples = check_live_module(called, model, model.parts, overrides)
        for part in model.parts:
            if part not in samples:
                raise CheckpointError(f"the {part} of this {type(original).__name__} cannot be checked, so it stays")
        hosted = checked_vae(model, options, samples)
        codebook = deepcopy(original.quantize) if overrides else None
    hosted.original = Original(original, SourceModule(called, model.traits))
    drop_in = drop_in_for(hosted, type(original), config_of(original))
    if codebook is not None:
        drop_in.quantize = codebook
    return drop_in


def _copy_device_and_type(original: ModelMixin, drop_in: DiffusersVAE) -> None:
    """Gives the drop-in the device, the type and the need for gradients that the original shows."""
    device = execution_device(original)
    if device.type != "cpu":
        drop_in.home = device
    shown = original if isinstance(original, ModelMixin) else first_weight(original)
    drop_in.appear_as(device if is_loaded_layer_by_layer(original) else shown.device, shown.dtype)
    drop_in.releases_after_each_call = bool(offloaded_groups(original))
    drop_in.placeholder.requires_grad_(any(weight.requires_grad for weight in original.parameters()))
