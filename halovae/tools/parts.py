"""Calls either part of a VAE in the same way."""

import torch
from torch import Tensor

from halovae.bundle.traits import PartName
from halovae.runtime.vae import VAE


def run_part(vae: VAE, part: PartName, x: Tensor, device: torch.device | None = None) -> Tensor:
    """Returns the decoder's pixels or the encoder's moments, on `device`."""
    if part == "decoder":
        return vae.decode(x, device=device, **vae.info.traits.sample_numbers(part))
    return vae.encode(x).moments.to(device)
