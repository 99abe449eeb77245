"""Stands in for the modules of ComfyUI that the nodes import. It is written from ComfyUI's behaviour, not its code.

Its VAE follows each family's conventions around one of diffusers' modules, or around the plain SeedVR2 model.
"""

import sys
from dataclasses import dataclass, field
from types import ModuleType

import torch
from families import reference
from original_names import (
    original_h3,
    original_hunyuan,
    original_ldm,
    original_ltx,
    original_mochi,
    original_taesd,
    original_wan,
)
from safetensors.torch import load_file
from support import TINY
from torch.nn import functional

from halovae.models import load_model

RESERVED_BYTES = 1000
STRIDES = {"sdxl": 4, "flux1": 2, "flux2": 4, "wan2.2": 16, "h3": 16, "ltx2.3": 32, "hunyuan1.5": 16}
IMAGENET = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])


class Interrupted(BaseException):
    """What ComfyUI raises when the user cancels."""


@dataclass
class Host:
    """What ComfyUI has been asked to do."""

    rooms: list = field(default_factory=list)  # (bytes, device) for each call of `free_memory`
    progress: list = field(default_factory=list)  # (done, total)
    cancel_after: int | None = None  # this many updates of the progress bar
    folders: dict = field(default_factory=dict)


host = Host()


class ProgressBar:
    def __init__(self, total):
        self.total = total

    def update_absolute(self, value, total=None):
        host.progress.append((value, self.total if total is None else total))


def throw_exception_if_processing_interrupted():
    if host.cancel_after is not None and len(host.progress) >= host.cancel_after:
        host.cancel_after = None
        raise Interrupted


class VAE:
    """With this `sd`, it is the VAE that has no weights. `StockVAE` has some."""

    def __init__(self, sd):
        assert sd.keys() == {"pixel_space_vae"}
        self.device = self.output_device = torch.device("cpu")
        self.vae_dtype = torch.float32
        self.downscale_ratio, self.latent_dim = 1, 2
        self.memory_used_decode = self.memory_used_encode = lambda shape, dtype: 1

    def throw_exception_if_invalid(self):
        pass

    def spacial_compression_encode(self):
        return self.downscale_ratio if isinstance(self.downscale_ratio, int) else self.downscale_ratio[-1]

    def vae_encode_crop_pixels(self, pixels):
        for axis in (1, 2):
            side, extra = pixels.shape[axis], pixels.shape[axis] % self.spacial_compression_encode()
            pixels = pixels.narrow(axis, extra // 2, side - extra)
        return pixels

    def blend_tiles(self, *args, **kwargs):
        raise AssertionError("ComfyUI would blend tiles here, or after running out of memory")

    encode = decode = encode_tiled = decode_tiled = blend_tiles


class StockVAE(VAE):
    """`name` is "seedvr2", or the name of one of families.CONFIGS."""

    def __init__(self, name, module=None):
        super().__init__({"pixel_space_vae": None})
        self.name = name
        self.module = module or (load_model(TINY).float() if name == "seedvr2" else reference(name))
        self.first_stage_model = torch.nn.Module()  # it states no settings
        self.latent_dim = 2 if name in ("sdxl", "flux1", "flux2", "taesd") else 3
        self.downscale_ratio = STRIDES.get(name, 8)
        self.pixel_mean, self.pixel_std = IMAGENET if name == "h3" else (0.5, 0.5)

    def get_sd(self):
        if self.name == "seedvr2":
            return load_file(TINY)
        if self.name == "h3":
            return original_h3(self.module)
        if self.name == "ltx2.3":
            return original_ltx(self.module)
        if self.name == "mochi":
            return original_mochi(self.module)
        if self.name == "hunyuan1.5":
            return original_hunyuan(self.module) | {"decoder.mid.block_1.temb_proj.bias": torch.ones(16)}
        if self.name == "hunyuan1.0":
            return original_ldm(self.module)
        if self.name == "cogvideox":
            return self.module.state_dict()
        if self.name == "taesd":
            parts = {part: original_taesd(self.module, part) for part in ("encoder", "decoder")}
            return {f"taesd_{part}.{key}": tensor for part in parts for key, tensor in parts[part].items()}
        return original_wan(self.module) if self.latent_dim == 3 else original_ldm(self.module)

    def latent_statistics(self):
        if self.name == "flux2":
            norm = self.module.bn
            return norm.running_mean.view(-1, 1, 1), (norm.running_var.view(-1, 1, 1) + 1e-4).sqrt()
        if self.name == "h3":
            config = self.module.config
            return (torch.tensor(values).view(-1, 1, 1, 1) for values in (config.latents_mean, config.latents_std))
        if self.name == "ltx2.3":
            return self.module.latents_mean.view(-1, 1, 1, 1), self.module.latents_std.view(-1, 1, 1, 1)
        return 0, (1 / 0.9152 if self.name == "seedvr2" else 1)

    def encode(self, pixels):
        if pixels.ndim == 4:
            pixels = self.vae_encode_crop_pixels(pixels)
            pixels = pixels[None] if self.latent_dim == 3 else pixels
        encoded = self.module.encode(((pixels - self.pixel_mean) / self.pixel_std).movedim(-1, 1))
        if self.name == "seedvr2":
            latents, _ = encoded.chunk(2, dim=1)
        else:
            latents = encoded.latents if self.name == "taesd" else encoded.latent_dist.mean
        if self.name == "flux2":
            latents = functional.pixel_unshuffle(latents, 2)
        mean, std = self.latent_statistics()
        return (latents - mean) / std

    def decode(self, latents):
        mean, std = self.latent_statistics()
        latents = latents * std + mean
        if self.name == "flux2":
            latents = functional.pixel_shuffle(latents, 2)
        decoded = self.module.decode(latents)
        pixels = decoded if self.name == "seedvr2" else decoded.sample
        return (pixels.movedim(1, -1) * self.pixel_std + self.pixel_mean).clamp(0, 1)


def add_model_folder_path(kind, path):
    if path not in host.folders.setdefault(kind, []):
        host.folders[kind].append(path)


def install(monkeypatch, models_dir):
    """Makes the modules importable, and returns a new record of what they are asked."""
    host.__init__()
    members = {
        "comfy": {},
        "comfy.sd": {"VAE": VAE},
        "comfy.utils": {"ProgressBar": ProgressBar},
        "comfy.model_management": {
            "extra_reserved_memory": lambda: RESERVED_BYTES,
            "free_memory": lambda nbytes, device: host.rooms.append((nbytes, device)),
            "throw_exception_if_processing_interrupted": throw_exception_if_processing_interrupted,
            "vae_device": lambda: torch.device("cpu"),
        },
        "folder_paths": {
            "models_dir": str(models_dir),
            "add_model_folder_path": add_model_folder_path,
            "get_folder_paths": lambda kind: list(host.folders[kind]),
        },
    }
    for name, values in members.items():
        module = _MODULES.setdefault(name, ModuleType(name))
        vars(module).update(values)
        monkeypatch.setitem(sys.modules, name, module)
        if "." in name:
            setattr(_MODULES["comfy"], name.removeprefix("comfy."), module)
    return host


_MODULES = {}  # the nodes keep those that they imported first
