"""`halovae.as_diffusers`: a loaded VAE as a component of diffusers' pipelines."""

from collections.abc import Mapping
from typing import Any

import torch
from diffusers import ConfigMixin, ModelMixin
from diffusers.models.attention_processor import AttnProcessor2_0
from diffusers.models.autoencoders.vae import DecoderOutput, DiagonalGaussianDistribution
from diffusers.models.modeling_outputs import AutoencoderKLOutput
from diffusers.utils.accelerate_utils import apply_forward_hook
from torch import Tensor, nn

from halovae.errors import InputError
from halovae.integrations.diffusers.classes import original_class, passing_for
from halovae.integrations.hosted import HostedVAE
from halovae.integrations.modules import AbsentLayer, DropIn, placeholder_for
from halovae.runtime.vae import VAE

_SCALE_KEYS = ("scaling_factor", "latents_std", "batch_norm_variance")  # a pipeline reads one of them


def as_diffusers(vae: VAE) -> "DiffusersVAE":
    """Returns a drop-in for `pipe.vae`."""
    hosted = HostedVAE(vae)
    if all(vae.info.config.get(key) is None for key in _SCALE_KEYS):
        keys = "scaling_factor" if "scaling_factor" in vae.info.config else "latents_mean and latents_std"
        raise InputError(
            f"a pipeline needs the latent scale, which the checkpoint of this {vae.info.title} did not state; export "
            f"it again with a --config (config= in Python) that gives {keys}, or use `halovae.accelerate(pipe)`"
        )
    return passing_for(DiffusersVAE, original_class(vae.info))(hosted, vae.info.config)


class DiffusersVAE(DropIn, ModelMixin, ConfigMixin):
    """The members that a drop-in does not inherit from the original's class."""

    config_name = "config.json"  # type: ignore[assignment]
    _keep_in_fp32_modules = None
    _supports_gradient_checkpointing = False

    def __init__(self, hosted: HostedVAE, config: Mapping[str, Any]) -> None:
        super().__init__(hosted)
        self.register_to_config(**config)
        traits = hosted.traits
        self.z_dim = traits.latent_channels
        self.spatial_compression_ratio = traits.stride
        self.temporal_compression_ratio = traits.time_stride or 1
        if "temperal_downsample" in config:
            self.temperal_downsample = list(config["temperal_downsample"])
            self.temperal_upsample = self.temperal_downsample[::-1]
        if traits.windows is not None:
            self.tokens_chunk_size = traits.windows.latents
        self.use_tiling = self.use_slicing = False
        self._add_layers()
        self.eval()

    def _add_layers(self) -> None:
        """Adds the layers that pipelines look into. SDXL's do so to run some of them in float32."""
        vae, config = self.vae, self.vae.info.config
        mid_block = AbsentLayer(attentions=nn.ModuleList([AbsentLayer(processor=AttnProcessor2_0())]))
        self.encoder = AbsentLayer()
        self.decoder = AbsentLayer(conv_in=AbsentLayer(), mid_block=mid_block)
        self.quant_conv = AbsentLayer()
        self.post_quant_conv = placeholder_for(vae)
        if config.get("batch_norm_mean"):
            self.bn = nn.BatchNorm2d(len(config["batch_norm_mean"]), config["batch_norm_eps"], affine=False)
            self.bn.running_mean = torch.tensor(config["batch_norm_mean"], device=vae.device)
            self.bn.running_var = torch.tensor(config["batch_norm_variance"], device=vae.device)

    @apply_forward_hook
    def encode(self, x: Tensor, return_dict: bool = True) -> AutoencoderKLOutput | tuple[Any]:
        posterior = DiagonalGaussianDistribution(self._encode(x))
        return AutoencoderKLOutput(latent_dist=posterior) if return_dict else (posterior,)

    def _encode(self, x: Tensor) -> Tensor:
        return self.run("encoder", x)

    @apply_forward_hook
    def decode(self, z: Tensor, return_dict: bool = True, generator: Any = None) -> DecoderOutput | tuple[Tensor]:
        sample = self.run("decoder", z)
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

    # halovae already tiles, exactly, as far as memory demands. It runs batch items in turn, and keeps no cache.

    def tiled_decode(self, z: Tensor, return_dict: bool = True) -> DecoderOutput | tuple[Tensor]:
        return self.decode(z, return_dict)

    def enable_tiling(self, *args: Any, **kwargs: Any) -> None:
        self.use_tiling = True

    def disable_tiling(self) -> None:
        self.use_tiling = False

    def enable_slicing(self) -> None:
        self.use_slicing = True

    def disable_slicing(self) -> None:
        self.use_slicing = False

    def clear_cache(self) -> None:
        pass

    def save_pretrained(self, *args: Any, **kwargs: Any) -> None:
        raise InputError("this VAE's weights are in its bundle; put the original VAE back before saving the pipeline")
