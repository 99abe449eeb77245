"""Runs another library's VAE module as a reference: in its input's type, on whole frames, and without changing it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from halovae.bundle.traits import PartName, Traits
from halovae.errors import CheckpointError, brief

_METHODS = {"encoder": "encode", "decoder": "decode"}
_TILING_SWITCHES = ("use_tiling", "use_framewise_encoding", "use_framewise_decoding")
_SMALL_LATENT_SIZE = (3, 4)
_SMALL_LATENT_FRAMES = 3  # the first frame, and two that read its history


def small_input(traits: Traits, part: PartName) -> Tensor:
    """Returns (1, C, T, H, W) of seeded noise in [-1, 1]. SDXL's encoder would amplify rounding on a smooth picture."""
    latent_frames = 1 if traits.time_stride is None else _SMALL_LATENT_FRAMES
    if traits.windows is not None:
        latent_frames = traits.windows.span
    return seeded_noise(traits.input_shape(part, latent_frames, _SMALL_LATENT_SIZE))


def seeded_noise(shape: tuple[int, ...]) -> Tensor:
    return torch.rand(shape, generator=torch.Generator().manual_seed(0)) * 2 - 1


class SourceModule:
    """A module with diffusers' `encode` and `decode`, or the latent-diffusion code's. `traits` describe it."""

    def __init__(self, module: nn.Module, traits: Traits) -> None:
        self.module, self._traits = module, traits
        original = getattr(module, "_orig_mod", module)  # inside torch.compile's wrapper
        self.name = type(original).__name__

    def run(self, part: PartName, x: Tensor) -> Tensor:
        """Takes and returns (1, C, T, H, W), at the `sample_timestep` if any. It computes on the device of `x`."""
        traits, frames = self._traits, x.shape[2]
        if traits.time_stride is None:
            images = x[0].transpose(0, 1)
            if traits.stills_have_time_axis:
                return self._call(part, images.unsqueeze(2)).transpose(0, 2)
            return self._call(part, images).transpose(0, 1)[None]
        if part == "decoder" and traits.windows is not None and frames < traits.windows.span:
            # diffusers refuses less than a window, which halovae fills by repeating the last frame.
            x = x[:, :, torch.arange(traits.windows.span).clamp(max=frames - 1)]
            return self._call(part, x)[:, :, : traits.pixel_frames(frames)]
        result = self._call(part, x)
        return result if result.ndim == x.ndim else result.unsqueeze(2)  # SeedVR leaves out a still's time axis

    def run_small(self, part: PartName) -> tuple[Tensor, Tensor]:
        """Returns a small seeded input and its result. Raises CheckpointError if the module cannot be run this way."""
        x = small_input(self._traits, part)
        try:
            return x, self.run(part, x)
        except Exception as error:  # the module is anybody's code
            raise CheckpointError(
                f"{self.name}.{_METHODS[part]} cannot be called as diffusers' is, in float32 on the CPU: {brief(error)}"
            ) from error

    def _call(self, part: PartName, x: Tensor) -> Tensor:
        method = _Method(self.module, _METHODS[part])
        tensors = {}
        for name, tensor in chain(method.named_parameters(), method.named_buffers()):
            dtype = x.dtype if tensor.is_floating_point() else tensor.dtype
            tensors[name] = tensor.detach().to(x.device, dtype)
        timestep = self._traits.sample_timestep(part)
        arguments = (x,) if timestep is None else (x, x.new_full((len(x),), timestep))
        with torch.no_grad(), torch.compiler.set_stance("force_eager"), self._plain_settings():
            result = torch.func.functional_call(method, tensors, arguments)
        if part == "decoder":
            return _pixels_of(result)
        return _moments_of(result) if self._traits.has_variance else _latents_of(result)

    @contextmanager
    def _plain_settings(self) -> Iterator[None]:
        """Switches off training, CPU offload, and tiling unless the model is defined on tiles."""
        changes: list[tuple[nn.Module, str, Any]] = [(layer, "training", False) for layer in self.module.modules()]
        changes.append((self.module, "_hf_hook", None))
        if self._traits.tiling is None:
            changes += [(self.module, name, False) for name in _TILING_SWITCHES]
        with ExitStack() as restore:
            for owner, name, value in changes:
                if hasattr(owner, name):
                    restore.callback(setattr, owner, name, getattr(owner, name))
                    setattr(owner, name, value)
            yield


class _Method(nn.Module):
    """Has one method of a module as its `forward`, which is all that `functional_call` calls."""

    def __init__(self, module: nn.Module, name: str) -> None:
        super().__init__()
        self.module, self._name = module, name

    def forward(self, *arguments: Tensor) -> Any:
        return getattr(self.module, self._name)(*arguments)


def _pixels_of(result: Any) -> Tensor:
    return result if isinstance(result, Tensor) else result.sample


def _latents_of(result: Any) -> Tensor:
    return result if isinstance(result, Tensor) else result.latents


def _moments_of(result: Any) -> Tensor:
    posterior = getattr(result, "latent_dist", result)
    if not isinstance(getattr(posterior, "parameters", None), Tensor):
        raise TypeError(f"it returns a {type(result).__name__}, and no distribution")
    return posterior.parameters
