"""A call of a VAE as one operator of torch, which `torch.compile` leaves whole, and its gradient as another."""

from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from halovae.bundle.traits import PartName
from halovae.errors import InputError, reporting_memory
from halovae.integrations.hosted import HOSTED_BY_KEY, output_frames
from halovae.runtime.requests.gradients import refuse_gradient
from halovae.runtime.requests.inputs import latent_size_of


@reporting_memory()
def run_part(
    x: Tensor, key: str, part: str, dtype: torch.dtype, release: bool, timesteps: Tensor | None, weights: list[Tensor]
) -> Tensor:
    """Runs a part of the VAE that has this key. With `release`, its memory is given back afterwards.

    `timesteps` has one for each item of the batch, or one for all. `weights` are there only for autograd to see: the
    drop-in's own placeholder, and then any of the original's.
    """
    hosted = HOSTED_BY_KEY[key]
    if hosted.original is not None:
        hosted.original.check_unchanged()
    run = partial(hosted.run, cast(PartName, part), device=x.device)
    values = [None] if timesteps is None else timesteps.flatten().tolist()
    try:
        if len(set(values)) == 1:
            result = run(x, timestep=values[0])
        elif len(values) == len(x):
            result = torch.cat([run(item, timestep=value) for item, value in zip(x.split(1), values, strict=True)])
        else:
            raise InputError(f"a batch of {len(x)} takes one timestep, or one for each item; found {len(values)}")
        return result.to(dtype).contiguous()
    finally:
        if release:
            hosted.vae.release()


@reporting_memory()
def _gradients(
    upstream: Tensor, x: Tensor, key: str, part: str, timesteps: Tensor | None, weights: list[Tensor], wanted: list[int]
) -> list[Tensor]:
    """Returns the gradients of those among `x` and the `weights` whose places are `wanted`."""
    original = HOSTED_BY_KEY[key].original
    if original is None:
        refuse_gradient()
    with torch.inference_mode(False):  # which switches autograd on again within an operator
        return original.gradients(cast(PartName, part), x, timesteps, weights[0], upstream, wanted)


# The runtime waits for the device and has a stream of its own, so a caller's CUDA graph must not capture it.
_as_operator = partial(torch.library.custom_op, mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
run_part_operator = _as_operator("halovae::run_part")(run_part)
_gradients_operator = _as_operator("halovae::gradients")(_gradients)


@run_part_operator.register_fake
def _empty_result(x: Tensor, key: str, part: PartName, dtype: torch.dtype, *others: Any) -> Tensor:
    traits = HOSTED_BY_KEY[key].traits
    frames = [output_frames(traits, part, int(count)) for count in x.shape[2:-2]]  # none for images
    size = [lines * traits.output_scale(part) for lines in latent_size_of(traits, part, x)]
    return x.new_empty((x.shape[0], traits.output_channels(part), *frames, *size), dtype=dtype)


@_gradients_operator.register_fake
def _empty_gradients(
    upstream: Tensor, x: Tensor, key: str, part: str, timesteps: Tensor | None, weights: list[Tensor], wanted: list[int]
) -> list[Tensor]:
    sources = [x, *weights]
    return [sources[place].new_empty(sources[place].shape) for place in wanted]


def _keep_inputs(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    x, ctx.key, ctx.part, _, _, timesteps, weights = inputs
    ctx.hosted = HOSTED_BY_KEY[ctx.key]  # which must outlive the drop-in, if a graph does
    ctx.save_for_backward(x, timesteps, *weights)
    ctx.wanted = [place for place, source in enumerate([x, *weights]) if source.requires_grad]


def _backward(ctx: Any, upstream: Tensor) -> tuple[Any, ...]:
    x, timesteps, *weights = ctx.saved_tensors
    if timesteps is not None and timesteps.requires_grad:
        raise InputError("halovae gives no gradient for a timestep; detach it, or use the original VAE")
    found = _gradients_operator(upstream, x, ctx.key, ctx.part, timesteps, weights, ctx.wanted)
    by_place = dict(zip(ctx.wanted, found, strict=True))
    of_x, *of_weights = (by_place.get(place) for place in range(1 + len(weights)))
    return of_x, None, None, None, None, None, of_weights


run_part_operator.register_autograd(_backward, setup_context=_keep_inputs)
