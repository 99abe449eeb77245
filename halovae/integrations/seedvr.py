"""`halovae.as_seedvr`: a loaded VAE for the runners of ByteDance's SeedVR and of numz's SeedVR2 upscaler."""

from typing import Any, NamedTuple

from torch import Tensor

from halovae.errors import InputError
from halovae.integrations.hosted import HostedVAE
from halovae.integrations.modules import DropIn
from halovae.runtime.tensors import Posterior
from halovae.runtime.vae import VAE


def as_seedvr(vae: VAE) -> "SeedVRVAE":
    """Returns a drop-in for `runner.vae`."""
    hosted = HostedVAE(vae)
    if not hosted.traits.hosts.seedvr:
        raise InputError(f"SeedVR's runners need the VAE of SeedVR2, and this bundle holds {vae.info.title}")
    return SeedVRVAE(hosted)


class Encoded(NamedTuple):
    latent: Tensor
    posterior: Posterior


class Decoded(NamedTuple):
    sample: Tensor


class SeedVRVAE(DropIn):
    """Has the calls of SeedVR's VAE. A single frame may come without its time axis, and a result of one frame has none.

    numz's runner passes `tiled` and the tiles' sizes. They change no result, since halovae tiles exactly.
    """

    def __init__(self, hosted: HostedVAE) -> None:
        super().__init__(hosted)
        self.spatial_downsample_factor = hosted.traits.stride
        self.temporal_downsample_factor = hosted.traits.time_stride

    def encode(
        self,
        x: Tensor,
        return_dict: bool = True,
        tiled: bool | None = None,
        tile_size: Any = None,
        tile_overlap: Any = None,
    ) -> Encoded:
        """`latent` is a sample in ByteDance's VAE, and the mean in numz's. Only numz's runner passes `tiled`."""
        moments = self.run("encoder", x)
        posterior = Posterior(moments if moments.ndim == 5 else moments.unsqueeze(2))
        latent = posterior.sample() if tiled is None else posterior.mode()
        return Encoded(latent.squeeze(2), posterior)

    def decode(
        self, z: Tensor, return_dict: bool = True, tiled: bool = False, tile_size: Any = None, tile_overlap: Any = None
    ) -> Decoded:
        return Decoded(self.run("decoder", z).squeeze(2))

    def preprocess(self, x: Tensor) -> Tensor:
        """Refuses a clip of which `encode` would drop frames. The runners call this first."""
        title, stride = self.hosted.traits.title, self.hosted.traits.frames.stride
        if x.ndim == 5 and (x.shape[2] - 1) % stride != 0:
            raise InputError(f"{title} takes clips of {stride}n + 1 frames, found {x.shape[2]}; pad or cut the clip")
        return x

    def postprocess(self, x: Tensor) -> Tensor:
        return x

    # halovae already runs in chunks, and within the `memory` that it was loaded with.

    def set_causal_slicing(self, **settings: Any) -> None:
        pass

    def set_memory_limit(self, conv_max_mem: float | None = None, norm_max_mem: float | None = None) -> None:
        pass
