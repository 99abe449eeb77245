"""`halovae.as_diffusers`: a loaded VAE as a component of diffusers' pipelines."""

from collections.abc import Callable
from typing import Any, Self

import torch
from diffusers import ConfigMixin, ModelMixin
from diffusers.models.autoencoders.vae import DecoderOutput, DiagonalGaussianDistribution
from diffusers.models.modeling_outputs import AutoencoderKLOutput
from diffusers.utils.accelerate_utils import apply_forward_hook
from torch import Tensor, nn

from halovae._util.arguments import check_type
from halovae._util.arithmetic import ceil_div
from halovae.errors import InputError
from halovae.runtime.vae import VAE


def as_diffusers(vae: VAE) -> "DiffusersVAE":
    """Returns a drop-in for `pipe.vae`."""
    check_type("vae", vae, VAE, "what `halovae.load` returns")
    if vae.gather == "none":
        raise InputError('a pipeline needs whole frames; load the VAE with gather="all"')
    return DiffusersVAE(vae)


class DiffusersVAE(ModelMixin, ConfigMixin):
    """The bundle fixes where, and in what type, the work is done.

    `to` sets only the type of results and the device that pipelines see. Moving off the VAE's own device releases its
    memory, which is what CPU offload is for. Results are on their input's device.
    """

    config_name = "config.json"  # type: ignore[assignment]

    def __init__(self, vae: VAE) -> None:
        super().__init__()
        self.vae = vae
        traits, config = vae.info.traits, vae.info.config
        self.register_to_config(**config)
        # Pipelines read a VAE's type and device from its parameters; SDXL's, from this layer's.
        placeholder = nn.Parameter(torch.zeros(1, dtype=vae.dtype, device=vae.device), requires_grad=False)
        self.post_quant_conv = nn.ParameterList([placeholder])
        if config.get("batch_norm_mean"):
            self.bn = nn.BatchNorm2d(len(config["batch_norm_mean"]), config["batch_norm_eps"], affine=False)
            self.bn.running_mean = torch.tensor(config["batch_norm_mean"], device=vae.device)
            self.bn.running_var = torch.tensor(config["batch_norm_variance"], device=vae.device)
        if "temperal_downsample" in config:
            self.temperal_downsample = list(config["temperal_downsample"])
            self.temperal_upsample = self.temperal_downsample[::-1]
        self.z_dim = traits.latent_channels
        self.spatial_compression_ratio = traits.stride
        self.temporal_compression_ratio = traits.time_stride or 1
        if traits.windows is not None:
            self.tokens_chunk_size = traits.windows.latents
        self.use_tiling = self.use_slicing = False
        self.eval()

    def follow(self) -> None:
        """On a rank other than 0, serves the pipeline on rank 0 until that closes its VAE."""
        self.vae.follow()

    def _check_gets_results(self) -> None:
        if self.vae.gather == "rank0" and self.vae.rank != 0:
            raise InputError('this rank gets no results; call `follow` here, or load the VAE with gather="all"')

    @apply_forward_hook
    def encode(self, x: Tensor, return_dict: bool = True) -> AutoencoderKLOutput | tuple[Any]:
        self._check_gets_results()
        moments = self._moments(x)
        self._release_if_offloaded()
        posterior = DiagonalGaussianDistribution(moments.to(x.device, self.dtype))
        return AutoencoderKLOutput(latent_dist=posterior) if return_dict else (posterior,)

    def _moments(self, x: Tensor) -> Tensor:
        """As in diffusers, frames that do not fill a latent frame are dropped, where `vae.encode` would pad them."""
        time_stride, windows = self.vae.info.time_stride, self.vae.info.traits.windows
        if x.ndim != 5 or time_stride is None or x.shape[2] == 1:
            return self.vae.encode(x).moments
        frames = x.shape[2]
        if windows is not None:
            latent_frames = ceil_div(frames, windows.frames) * windows.latents - windows.drop
            return self.vae.encode(x).moments[:, :, :latent_frames]
        short_tail = (frames - 1) % time_stride
        return self.vae.encode(x[:, :, : frames - short_tail]).moments

    @apply_forward_hook
    def decode(self, z: Tensor, return_dict: bool = True, generator: Any = None) -> DecoderOutput | tuple[Tensor]:
        self._check_gets_results()
        sample = self.vae.decode(z, device=z.device).to(self.dtype)
        self._release_if_offloaded()
        return DecoderOutput(sample=sample) if return_dict else (sample,)

    def forward(
        self,
        sample: Tensor,
        sample_posterior: bool = False,
        return_dict: bool = True,
        generator: torch.Generator | None = None,
    ) -> DecoderOutput | tuple[Tensor]:
        (posterior,) = self.encode(sample, return_dict=False)
        return self.decode(posterior.sample(generator) if sample_posterior else posterior.mode(), return_dict)

    # halovae already tiles, exactly, as far as memory demands, and runs batch items in turn.

    def enable_tiling(self, *args: Any, **kwargs: Any) -> None:
        self.use_tiling = True

    def disable_tiling(self) -> None:
        self.use_tiling = False

    def enable_slicing(self) -> None:
        self.use_slicing = True

    def disable_slicing(self) -> None:
        self.use_slicing = False

    def save_pretrained(self, *args: Any, **kwargs: Any) -> None:
        raise InputError("this VAE's weights are in its bundle; put the original VAE back before saving the pipeline")

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)  # type: ignore[misc]
        self._release_if_offloaded()
        return self

    def _release_if_offloaded(self) -> None:
        """Holds no memory on a device that the pipeline has moved this module off."""
        if self.device != self.vae.device:
            self.vae.release()
