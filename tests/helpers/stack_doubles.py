"""Stand-ins for the parts of SGLang and vLLM-Omni that their plug-ins touch. diffusers' layers do the computing."""

import sys
import tomllib
import types
from dataclasses import dataclass
from importlib.metadata import EntryPoint
from pathlib import Path

import diffusers
import torch
from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution
from families import CONFIGS, reference
from support import TINY

from halovae.models import load_model

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]


def entry_point(group):
    """The function that a stack finds in this group, once halovae is installed."""
    return EntryPoint("halovae", PROJECT["entry-points"][group]["halovae"], group).load()


def _install(monkeypatch, plug_in, members_by_module):
    for name, members in members_by_module.items():
        module = types.ModuleType(name)
        vars(module).update(members)
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setitem(sys.modules, plug_in, None)  # so that the test's end removes it
    del sys.modules[plug_in]


def stock(kind, name):
    """One of the narrow models, as a new module of a stack's class."""
    module = kind(**CONFIGS[name][1])
    module.load_state_dict(reference(name).state_dict())
    return module.eval().requires_grad_(False)


def _coordinator(group):
    return types.SimpleNamespace(device_group=group)


# SGLang


class SGLangKL(diffusers.AutoencoderKL):
    def decode(self, z):
        return super().decode(z).sample


class SGLangQwenImage(diffusers.AutoencoderKLQwenImage):
    def encode(self, x, return_dict=True):
        return super().encode(x).latent_dist

    def decode(self, z, return_dict=True):
        return super().decode(z).sample


class SGLangWan(diffusers.AutoencoderKLWan):
    past = ()

    def encode(self, x, latent_frames=None):
        moments = super().encode(x).latent_dist.parameters
        if latent_frames is not None:
            padding = moments.new_zeros(*moments.shape[:2], latent_frames - moments.shape[2], *moments.shape[3:])
            moments = torch.cat([moments, self.quant_conv(padding)], dim=2)
        return DiagonalGaussianDistribution(moments)

    def encode_video(self, x):
        return self.encode(x).mean

    def encode_causal_groups(self, groups):
        return self.encode(torch.cat(list(groups), dim=2))

    def decode(self, z, on_frames=None):
        pixels = super().decode(z).sample.float()
        if on_frames is not None:
            on_frames(pixels)
        return pixels

    supports_decode_on_frames = True

    def causal_decode(self, z):
        self.past = (*self.past, z)
        return self.decode(torch.cat(self.past, dim=2))[:, :, -4 * z.shape[2] :]

    def reset_causal_decode_state(self):
        self.past = ()


class ServerArgs:
    def __init__(self, mode="resident"):
        self.mode = mode

    def residency_mode(self, component_name):
        return self.mode

    def require_component_resident(self, component_name, *, feature_name):
        self.mode = "resident"


def install_sglang(monkeypatch, group=None, device="cpu"):
    """Returns the stand-in's members. Its hooks apply at once, and its loader's `module` is what it loads."""

    class ComponentLoader:
        def __init__(self, module):
            self.module = module

        def structural_component_type(self, component_name):
            return component_name

        def load(self, component_model_path, server_args, component_name, transformers_or_diffusers):
            return self.module, 0.5

    class WeightsUpdater:
        def _collect_modules(self, modules):
            return list(modules.items())

    def build_pipeline(pipeline):
        return pipeline

    sglang = types.SimpleNamespace(ComponentLoader=ComponentLoader, WeightsUpdater=WeightsUpdater)
    sglang.build_pipeline, sglang.decodes_alone = build_pipeline, False

    def plugin_hook(target, kind):
        *_, owner, method = target.split(".")
        owner = getattr(sglang, owner, sglang)  # a function has no class
        original = getattr(owner, method)

        def register(hook):
            def around(*args, **kwargs):
                return hook(original, *args, **kwargs)

            def after(*args, **kwargs):
                result = original(*args, **kwargs)
                return hook(result, *args, **kwargs) or result

            setattr(owner, method, {"around": around, "after": after}[kind])

        return register

    members = {
        "cache.conditioning": {"cached_vae_encode": lambda encode: encode},
        "distributed": {
            "get_decode_parallel_group_coordinator": lambda: _coordinator(group),
            "get_local_torch_device": lambda: torch.device(device),
            "get_sp_group": lambda: _coordinator(group),
            "model_parallel_is_initialized": lambda: group is not None,
        },
        "layers.parallel_conv": {"spatial_parallel_decode_disabled": lambda: sglang.decodes_alone},
        "loader.component_loaders.component_loader": {"ComponentLoader": ComponentLoader},
        "managers.memory_managers.component_residency": {"LAYERWISE_OFFLOAD": "layerwise-offload"},
        "models.vaes.common": {"DiagonalGaussianDistribution": DiagonalGaussianDistribution},
        "pipelines_core": {"build_pipeline": build_pipeline},
        "platforms.plugins": {
            "HookType": types.SimpleNamespace(AROUND="around", AFTER="after"),
            "plugin_hook": plugin_hook,
        },
        "post_training.weights_updater": {"WeightsUpdater": WeightsUpdater},
    }
    modules = {f"sglang.multimodal_gen.runtime.{name}": each for name, each in members.items()}
    _install(monkeypatch, "halovae.integrations.stacks.sglang", modules)
    return sglang


# vLLM-Omni


class OmniWan(diffusers.AutoencoderKLWan):
    def decode_with_chunks(self, z, *, on_chunk):
        on_chunk(self.decode(z).sample)

    def encode_tile_split(self, x):
        raise NotImplementedError("only a VAE that divides its encoder has this")


class OmniSeedVR(torch.nn.Module):
    """Has no config, and torch's group norms."""

    _spatial_group = None

    def __init__(self):
        super().__init__()
        model = load_model(TINY).float()
        self.encoder, self.decoder = model.encoder, model.decoder
        self.norm = torch.nn.GroupNorm(model.config.groups, model.config.groups, affine=False)

    def encode(self, x, *, chunk_size=None):
        return DiagonalGaussianDistribution(self.encoder(x, None)[0])

    def decode(self, z, *, chunk_size=None):
        return self.decoder(z, None)[0]


class Pipeline(torch.nn.Module):
    def __init__(self, vae):
        super().__init__()
        self.vae = vae


class RealTimePipeline(Pipeline):
    _cached_streaming_decoder = None

    def _streaming_decoder(self):
        def declared_state_bytes(*, height, width, dtype):
            return height * width * dtype.itemsize

        return self._cached_streaming_decoder or types.SimpleNamespace(declared_state_bytes=declared_state_bytes)


class StagedPipeline(Pipeline):
    """A later stage of pipeline parallelism. It decodes only if the VAE is divided, and then the first's latents."""

    def __init__(self, vae, latents_of_first_stage):
        super().__init__(vae)
        self.latents_of_first_stage = latents_of_first_stage
        self._wrapped_vae_decode()

    def _wrapped_vae_decode(self):
        vae, decode = self.vae, self.vae.decode
        is_divided = getattr(vae, "is_distributed_enabled", lambda: False)
        vae.decode = lambda z: decode(self.latents_of_first_stage) if is_divided() else (None,)


@dataclass
class WanStreamingDecoder:
    vae: torch.nn.Module


@dataclass
class StreamingDecodeState:
    session_id: str
    feat_map: list
    frames_decoded: int = 0
    chunks_decoded: int = 0

    def release(self):
        self.frames_decoded = self.chunks_decoded = 0


def install_vllm_omni(monkeypatch, group=None):
    """Returns the class of the stand-in's loader, whose `pipeline` is what it loads."""

    class DiffusersPipelineLoader:
        def __init__(self, pipeline):
            self.pipeline, self.od_config = pipeline, types.SimpleNamespace(vae_fast_path="lossless")

        def load_model(self, load_device):
            self.fast_path = self.od_config.vae_fast_path
            return self.pipeline

    def wrap_methods_by_paths(pipeline, paths):
        pipeline.profiled = paths

    members = {
        "diffusion.distributed.parallel_state": {"get_sp_group": lambda: _coordinator(group)},
        "diffusion.distributed.utils": {"get_local_device": lambda: torch.device("cpu")},
        "diffusion.model_loader.diffusers_loader": {"DiffusersPipelineLoader": DiffusersPipelineLoader},
        "diffusion.profiler.diffusion_pipeline_profiler": {"wrap_methods_by_paths": wrap_methods_by_paths},
        "experimental.ar_diffusion.streaming_decode": {
            "StreamingDecodeState": StreamingDecodeState,
            "WanStreamingDecoder": WanStreamingDecoder,
        },
    }
    modules = {f"vllm_omni.{name}": each for name, each in members.items()}
    _install(monkeypatch, "halovae.integrations.stacks.vllm_omni", modules)
    return DiffusersPipelineLoader
