"""`halovae.as_diffusers`: a loaded VAE as a component of diffusers' pipelines.

A drop-in gets the class of the VAE that it replaces, since pipelines branch on it.
"""

import inspect
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import diffusers
import torch
from diffusers import ConfigMixin, ModelMixin
from diffusers.models.attention_processor import AttnProcessor2_0
from diffusers.models.autoencoders.autoencoder_tiny import AutoencoderTinyOutput
from diffusers.models.autoencoders.vae import DecoderOutput, DiagonalGaussianDistribution, EncoderOutput
from diffusers.models.modeling_outputs import AutoencoderKLOutput
from diffusers.utils.accelerate_utils import apply_forward_hook
from torch import Tensor, nn

from halovae.bundle.traits import PartName, Traits
from halovae.errors import InputError
from halovae.integrations.diffusers.previews import (
    CertainLatents,
    PreviewOutput,
    TinyOutput,
    in_other_range,
    preview_config,
)
from halovae.integrations.hosted import HostedVAE
from halovae.integrations.modules import AbsentLayer, DropIn, placeholder_for
from halovae.runtime.tensors import checked_floats
from halovae.runtime.vae import VAE, Info


class DiffusersVAE(DropIn, ModelMixin, ConfigMixin):
    """The members that a drop-in does not inherit from the original's class."""

    config_name = "config.json"  # type: ignore[assignment]
    _keep_in_fp32_modules = None
    _supports_gradient_checkpointing = False
    scale_keys: tuple[str, ...] = ("scaling_factor", "latents_std", "batch_norm_variance")  # a pipeline reads one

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
        if (windows := traits.windows or traits.cycle) is not None:
            self.tokens_chunk_size = windows.latents
        self.use_tiling = self.use_slicing = False
        self._add_layers()
        self.eval()

    def _add_layers(self) -> None:
        """Adds the layers that pipelines look into. SDXL's do so to run some of them in float32."""
        vae, config = self.vae, {**self.vae.info.config, **self.config}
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
    def encode(self, x: Tensor, return_dict: bool = True) -> AutoencoderKLOutput | AutoencoderTinyOutput | tuple[Any]:
        moments = self._encode(x)
        output: AutoencoderKLOutput | AutoencoderTinyOutput
        if self.hosted.traits.has_variance:
            output = AutoencoderKLOutput(latent_dist=DiagonalGaussianDistribution(moments))
        elif _passes_for_a_full_vae(self.hosted.traits):
            output = PreviewOutput(latent_dist=CertainLatents(moments))
        else:
            output = TinyOutput(latents=moments)
        return output if return_dict else output.to_tuple()

    def _encode(self, x: Tensor) -> Tensor:
        return self.run("encoder", x)

    @apply_forward_hook
    def decode(self, z: Tensor, return_dict: bool = True, generator: Any = None) -> DecoderOutput | tuple[Tensor]:
        sample = self.run("decoder", z)
        return DecoderOutput(sample=sample) if return_dict else (sample,)

    # halovae already tiles, exactly, as far as memory demands. It runs batch items in turn, and keeps no cache.

    def tiled_decode(self, z: Tensor, return_dict: bool = True) -> DecoderOutput | tuple[Tensor]:
        return self.decode(z, return_dict=return_dict)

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
        raise InputError("this VAE's weights are in its bundle; call `halovae.restore` before saving the pipeline")


class PlainAutoencoder(ModelMixin):
    """Takes the place of the original's class for a family that diffusers lacks."""

    # These come from the drop-in.
    hosted: HostedVAE
    encode: Any
    decode: Any

    def forward(
        self,
        sample: Tensor,
        sample_posterior: bool = False,
        return_dict: bool = True,
        generator: torch.Generator | None = None,
    ) -> DecoderOutput | tuple[Tensor]:
        (encoded,) = self.encode(sample, return_dict=False)
        if isinstance(encoded, DiagonalGaussianDistribution):
            encoded = encoded.sample(generator) if sample_posterior else encoded.mode()
        return self.decode(encoded, return_dict=return_dict)


class HunyuanVAE(DiffusersVAE):
    """Has the results of AutoencoderKLHunyuanVideo15."""

    def tiled_decode(self, z: Tensor) -> Tensor:  # type: ignore[override]
        return self.run("decoder", z)


class MochiVAE(DiffusersVAE):
    """Has the switch of AutoencoderKLMochi, which a bundle cannot turn off."""

    @property
    def drop_last_temporal_frames(self) -> bool:
        return True

    @drop_last_temporal_frames.setter
    def drop_last_temporal_frames(self, is_on: bool) -> None:
        if not is_on:
            raise InputError(
                "halovae makes one frame of a clip's first latent frame; for all six, use the original VAE"
            )


class TinyVAE(DiffusersVAE):
    """Has the members and the order of arguments of AutoencoderTiny."""

    def __init__(self, hosted: HostedVAE, config: Mapping[str, Any]) -> None:
        own = hosted.vae.info.config
        levels = [own["decoder_width"]] * len(own["num_decoder_blocks"])  # pipelines count them to learn the stride
        for_a_bare_file = {
            "block_out_channels": levels,
            "force_upcast": False,
            "latent_magnitude": 3,
            "latent_shift": 0.5,
        }
        super().__init__(hosted, for_a_bare_file | dict(config))
        for name in ("latent_magnitude", "latent_shift", "scaling_factor"):
            setattr(self, name, self.config[name])

    def decode(self, x: Tensor, generator: Any = None, return_dict: bool = True) -> DecoderOutput | tuple[Tensor]:
        return super().decode(x, return_dict=return_dict)


class PreviewVAE(DiffusersVAE):
    """A tiny autoencoder that passes for its full VAE, and so has that one's range of pixels."""

    def run(self, part: PartName, x: Tensor, timesteps: Tensor | None = None) -> Tensor:
        own = self.hosted.traits
        assert own.full_vae is not None
        if part == "encoder":
            return super().run(part, in_other_range(checked_floats("pixels", x), own.full_vae, own))
        return in_other_range(super().run(part, x), own, own.full_vae)


class LTXVAE(DiffusersVAE):
    """Has the members and the order of arguments of AutoencoderKLLTXVideo."""

    scale_keys = ("latents_std",)  # its scaling_factor is always 1

    def __init__(self, hosted: HostedVAE, config: Mapping[str, Any]) -> None:
        statistics = ("latents_mean", "latents_std")  # they are tensors, which entries of the config would hide
        super().__init__(hosted, {key: value for key, value in config.items() if key not in statistics})
        for name in statistics:
            values = config.get(name) or self.vae.info.config[name]
            self.register_buffer(name, torch.tensor(values, device=self.vae.device))
        self.use_framewise_encoding = self.use_framewise_decoding = False

    @apply_forward_hook
    def decode(self, z: Tensor, temb: Tensor | None = None, return_dict: bool = True) -> DecoderOutput | tuple[Tensor]:
        sample = self.run("decoder", z, temb if self.hosted.traits.takes_timestep else None)
        return DecoderOutput(sample=sample) if return_dict else (sample,)

    def tiled_decode(self, z: Tensor, temb: Tensor | None, return_dict: bool = True) -> Any:  # type: ignore[override]
        return self.decode(z, temb, return_dict=return_dict)


class LTX2VAE(LTXVAE):
    """Has the order of arguments of AutoencoderKLLTX2Video. As there, the encoder is causal whatever `causal` says."""

    def encode(self, x: Tensor, causal: bool | None = None, return_dict: bool = True) -> Any:
        return super().encode(x, return_dict)

    def _encode(self, x: Tensor, causal: bool | None = None) -> Tensor:
        return super()._encode(x)

    def decode(
        self, z: Tensor, temb: Tensor | None = None, causal: bool | None = None, return_dict: bool = True
    ) -> Any:
        if causal and not self.vae.info.config.get("decoder_causal", True):
            raise InputError(
                "this bundle's decoder looks ahead; for a causal one, export with decoder_causal in `config`"
            )
        return super().decode(z, temb, return_dict)

    def tiled_decode(  # type: ignore[override]
        self, z: Tensor, temb: Tensor | None, causal: bool | None = None, return_dict: bool = True
    ) -> Any:
        return self.decode(z, temb, causal, return_dict)


class ConvertedVAE(DiffusersVAE):
    """Takes the arguments of the original's class, and returns results that have the members of that class's."""

    @apply_forward_hook
    def encode(self, *args: Any, **kwargs: Any) -> Any:
        x, options = self._arguments("encode", args, kwargs)
        result: Any = self._encode(x)
        return self._returned(
            "encoder", DiagonalGaussianDistribution(result) if self.hosted.traits.has_variance else result, options
        )

    @apply_forward_hook
    def decode(self, *args: Any, **kwargs: Any) -> Any:
        z, options = self._arguments("decode", args, kwargs)
        is_left_out = self.vae.info.config["force_not_quantize"]
        if options.get("force_not_quantize", False) != is_left_out:
            codebook = self._modules.get("quantize")
            if codebook is None:
                raise InputError(
                    f"this bundle decodes as with force_not_quantize={is_left_out}; pass that, or export it again with "
                    f"force_not_quantize set to {not is_left_out} in `config`"
                )
            z, *_ = codebook(z)
        return self._returned("decoder", self.run("decoder", z), options)

    def _arguments(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Tensor, dict[str, Any]]:
        """Returns a call's tensor, and its other arguments by name. The export knows only their defaults."""
        _, original = type(self).__bases__
        signature = inspect.signature(getattr(original, method, None) or getattr(DiffusersVAE, method))
        _, (_, x), *others = signature.bind(self, *args, **kwargs).arguments.items()
        for name, value in others:
            if name not in _KNOWN_ARGUMENTS and value is not signature.parameters[name].default:
                raise InputError(
                    f"halovae runs this VAE's `{method}` without `{name}`; leave it out, or use the original"
                )
        return x, dict(others)

    def _returned(self, part: PartName, result: Any, options: Mapping[str, Any]) -> Any:
        name = self.vae.info.config["result_names"][part]
        if not options.get("return_dict", True):
            return (result,)
        return result if name is None else _OUTPUTS[name](result)


_KNOWN_ARGUMENTS = ("return_dict", "generator", "force_not_quantize")
_OUTPUTS: dict[str, Callable[[Any], Any]] = {
    "latent_dist": AutoencoderKLOutput,
    "latents": AutoencoderTinyOutput,
    "latent": EncoderOutput,
    "sample": DecoderOutput,
}

# For the classes that have calls or members of their own.
_DROP_INS: dict[str | None, type[DiffusersVAE]] = {
    "AutoencoderKLHunyuanVideo15": HunyuanVAE,
    "AutoencoderKLLTXVideo": LTXVAE,
    "AutoencoderKLLTX2Video": LTXVAE,
    "AutoencoderKLMochi": MochiVAE,
    "AutoencoderTiny": TinyVAE,
}


def as_diffusers(vae: VAE) -> DiffusersVAE:
    """Returns a drop-in for `pipe.vae`."""
    hosted, config = HostedVAE(vae), vae.info.config
    if hosted.traits.full_vae is not None:
        config = config | preview_config(hosted.traits)
    drop_in = _DROP_INS.get(_class_name(hosted.traits), DiffusersVAE)
    if all(config.get(key) is None for key in drop_in.scale_keys):
        keys = "scaling_factor" if config.get("scaling_factor", 1) is None else "latents_mean and latents_std"
        raise InputError(
            f"a pipeline needs the latent scale, which the checkpoint of this {vae.info.title} did not state; export "
            f"it again with a --config (config= in Python) that gives {keys}, or use `halovae.accelerate(pipe)`"
        )
    return drop_in_for(hosted, original_class(vae.info), config)


def drop_in_for(hosted: HostedVAE, original: type, config: Mapping[str, Any]) -> DiffusersVAE:
    default = PreviewVAE if _passes_for_a_full_vae(hosted.traits) else DiffusersVAE
    drop_in = _DROP_INS.get(_class_name(hosted.traits), default)
    if "AutoencoderKLLTX2Video" in [kind.__name__ for kind in original.__mro__]:  # either class can hold LTX's weights
        drop_in = LTX2VAE
    if "result_names" in hosted.vae.info.config:
        drop_in = ConvertedVAE
    return _passing_for(drop_in, original)(hosted, config)


def original_class(info: Info) -> type:
    """Returns the class that diffusers has for a bundle's VAE, or a plain one if it has none."""
    for name in map(str, (info.config.get("_class_name"), _class_name(info.traits))):
        if ("Autoencoder" in name or name == "VQModel") and hasattr(diffusers, name):
            return getattr(diffusers, name)
    return PlainAutoencoder


def _passes_for_a_full_vae(traits: Traits) -> bool:
    """Tells a tiny autoencoder for which diffusers has no class."""
    return traits.full_vae is not None and traits.hosts.diffusers_class is None


def _class_name(traits: Traits) -> str | None:
    if traits.full_vae is not None and _passes_for_a_full_vae(traits):
        return traits.full_vae.hosts.diffusers_class
    return traits.hosts.diffusers_class


class _EqualsOriginal(type):
    """Makes a class equal to the original's, since `from_pipe` asks if `type(component) in expected_classes`."""

    def __eq__(cls, other: object) -> bool:
        _, original = cls.__bases__
        return other is cls or other is original

    __hash__ = type.__hash__  # so tables of classes, such as those of torch.compile, still tell the two apart


@cache
def _passing_for(drop_in: type, original: type) -> type:
    """Returns a subclass of both that has the original's name, and in which the drop-in's members come first."""
    return _EqualsOriginal(original.__name__, (drop_in, original), {"__module__": drop_in.__module__})
