"""`halovae.accelerate`, which replaces a pipeline's own VAE."""

import logging
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, TypeVar

import torch
from diffusers.models.modeling_utils import ModelMixin
from torch import Tensor

from halovae._util.arguments import wrong_argument
from halovae.bundle.traits import PartName
from halovae.errors import CheckpointError, InputError
from halovae.exporters.live_check import check_live_module
from halovae.integrations.acceleration.checked import Comparison, OriginalIsFaster, checked_vae, require_a_fast_backend
from halovae.integrations.acceleration.engines import SelfBuildingVAE
from halovae.integrations.acceleration.options import AccelerationOptions
from halovae.integrations.diffusers.classes import drop_in_for
from halovae.integrations.diffusers.drop_in import DiffusersVAE
from halovae.integrations.diffusers.offload import check_hooks, execution_device, offload_carried_over
from halovae.integrations.hosted import HostedVAE
from halovae.models.registry import load_model
from halovae.tools.validation.metrics import channel_groups

log = logging.getLogger("halovae")

Pipeline = TypeVar("Pipeline")


def accelerate(
    pipe: Pipeline,
    *,
    dtype: str | torch.dtype | None = None,
    max_size: tuple[int, int] | Iterable[tuple[int, int]] | None = None,
    **load_options: Any,
) -> Pipeline:
    """Exports `pipe.vae` unless it is in the cache, checks the result against it, swaps it in, and returns `pipe`.

    `dtype` is by default the family's half type on a GPU, and float32 on a CPU. With a TensorRT backend, engines are
    built for `max_size`, and later for any larger frame. The other options are those of `halovae.load`.

    The original is moved to the CPU. If anything fails, the pipeline keeps it. It also does, with a warning, if
    no backend is named and the only one that is ready on this GPU would be slower.
    """
    original = _vae_of(pipe)
    if not isinstance(original, ModelMixin):
        raise wrong_argument("pipe", "a diffusers pipeline that has a `vae`", pipe)
    device = execution_device(original)
    if load_options.get("device") is None and device.type != "cpu":
        load_options["device"] = device
    options = AccelerationOptions.checked(load_options, dtype, max_size)
    if isinstance(original, DiffusersVAE):
        if not isinstance(original.hosted, SelfBuildingVAE) or original.hosted.options != options:
            raise InputError("halovae already runs this pipeline's VAE; for other options, put the original VAE back")
        return pipe

    check_hooks(original)
    try:
        require_a_fast_backend(options)
        _replace(pipe, original, options)
    except OriginalIsFaster as reason:
        log.warning("%s", reason)
    return pipe


def _replace(pipe: Any, original: ModelMixin, options: AccelerationOptions) -> None:
    device = execution_device(original)
    with offload_carried_over(pipe, original):
        drop_in = _checked_drop_in(original, options)
        if device.type != "cpu":
            drop_in.home = device
        drop_in.appear_as(original.device, original.dtype)
        for owner in [pipe, *_inner_pipelines(pipe, original)]:
            owner.vae = drop_in
    original.to("cpu")
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def _vae_of(pipe: object) -> Any:
    vae = getattr(pipe, "vae", None)
    return getattr(vae, "_orig_mod", vae)  # inside torch.compile's wrapper


def _inner_pipelines(pipe: object, vae: ModelMixin) -> list[Any]:
    """A combined pipeline, such as VisualCloze, does its work in inner ones that share its VAE."""
    return [member for member in vars(pipe).values() if _vae_of(member) is vae]


def _checked_drop_in(original: ModelMixin, options: AccelerationOptions) -> DiffusersVAE:
    model = load_model(original)
    samples = check_live_module(original, model, model.parts, overrides={})
    for part in model.parts:
        if part not in samples:
            raise CheckpointError(f"the {part} of this {type(original).__name__} cannot be checked, so it stays")
    hosted = checked_vae(model, options, partial(_compare, samples))
    return drop_in_for(hosted, type(original), original.config)


def _compare(samples: Mapping[PartName, tuple[Tensor, Tensor]], hosted: HostedVAE) -> list[Comparison]:
    comparisons: list[Comparison] = []
    for part, (x, expected) in samples.items():
        vae = hosted.vae_for(part, x.shape[-2:])
        traits = hosted.traits
        result = vae.decode(x, timestep=traits.sample_timestep(part)) if part == "decoder" else vae.encode(x)
        if result is None:  # only rank 0 of this group gets results
            continue
        found = result if isinstance(result, Tensor) else result.moments
        groups = (channel_groups(traits, part, tensor) for tensor in (found, expected))
        comparisons += map(partial(Comparison, part), *groups)
    return comparisons
