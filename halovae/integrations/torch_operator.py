"""A call of a VAE as one operator of torch, which `torch.compile` leaves whole."""

from functools import partial
from typing import cast

import torch
from torch import Tensor

from halovae.bundle.traits import PartName
from halovae.errors import InputError
from halovae.integrations.hosted import HOSTED_BY_KEY, output_frames
from halovae.runtime.requests.inputs import latent_size_of


def run_part(
    x: Tensor, key: str, part: str, dtype: torch.dtype, release: bool, timesteps: Tensor | None = None
) -> Tensor:
    """Runs a part of the VAE that has this key. With `release`, its memory is given back afterwards.

    `timesteps` has one for each item of the batch, or one for all.
    """
    hosted = HOSTED_BY_KEY[key]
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


# The runtime waits for the device and has a stream of its own, so a caller's CUDA graph must not capture it.
run_part_operator = torch.library.custom_op(
    "halovae::run_part", run_part, mutates_args=(), tags=[torch.Tag.cudagraph_unsafe]
)


@run_part_operator.register_fake
def _empty_result(
    x: Tensor, key: str, part: PartName, dtype: torch.dtype, release: bool, timesteps: Tensor | None = None
) -> Tensor:
    traits = HOSTED_BY_KEY[key].traits
    frames = [output_frames(traits, part, int(count)) for count in x.shape[2:-2]]  # none for images
    size = [lines * traits.output_scale(part) for lines in latent_size_of(traits, part, x)]
    return x.new_empty((x.shape[0], traits.output_channels(part), *frames, *size), dtype=dtype)
