"""Runs another library's VAE module as a reference: in its input's type, on whole frames, and without changing it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from halovae._util.overrides import attribute_set
from halovae.bundle.traits import PartName, Traits
from halovae.errors import CheckpointError, brief
from halovae.models.samples import frames_for_all_scenes, sample_latents, sample_pixels

_METHODS = {"encoder": "encode", "decoder": "decode"}
_TILING_SWITCHES = ("use_tiling", "use_parallel_decode")
_SWITCHES_IN_TIME = ("use_framewise_encoding", "use_framewise_decoding")
_SMALL_LATENT_SIZE = (3, 4)


def small_input(traits: Traits, part: PartName, moments: Tensor | None = None) -> Tensor:
    """Returns (1, C, T, H, W) of the sample scenes. `moments` is the encoder's result for its own, if that is known."""
    frames = frames_for_all_scenes(traits)
    if part == "encoder":
        return sample_pixels(traits, frames, _SMALL_LATENT_SIZE)
    return sample_latents(traits, frames, _SMALL_LATENT_SIZE, moments)


class SourceModule:
    """A module with diffusers' `encode` and `decode`, or the latent-diffusion code's. `traits` describe it."""

    def __init__(self, module: nn.Module, traits: Traits) -> None:
        self.module, self._traits = module, traits
        original = getattr(module, "_orig_mod", module)  # inside torch.compile's wrapper
        self.name = type(original).__name__

    def run(self, part: PartName, x: Tensor) -> Tensor:
        """Takes and returns (1, C, T, H, W), with the `sample_numbers`. It computes on the device of `x`."""
        traits, frames = self._traits, x.shape[2]
        if traits.time_stride is None:
            images = x[0].transpose(0, 1)
            if traits.stills_have_time_axis:
                return self._call(part, images.unsqueeze(2)).transpose(0, 2)
            return self._call(part, images).transpose(0, 1)[None]
        fewest_frames = traits.chunk_frames("decoder", 0)
        if part == "decoder" and frames < fewest_frames:
            # diffusers refuses less than a window, which halovae fills by repeating the last frame.
            x = x[:, :, torch.arange(fewest_frames).clamp(max=frames - 1)]
            return self._call(part, x)[:, :, : traits.pixel_frames(frames)]
        result = self._call(part, x)
        return result if result.ndim == x.ndim else result.unsqueeze(2)  # SeedVR leaves out a still's time axis

    def run_small(self, part: PartName, moments: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Returns `small_input` and its result. Raises CheckpointError if the module cannot be run this way."""
        x = small_input(self._traits, part, moments)
        try:
            return x, self.run(part, x)
        except Exception as error:  # the module is anybody's code
            raise CheckpointError(
                f"{self.name}.{_METHODS[part]} cannot be called as diffusers' is, in float32 on the CPU: {brief(error)}"
            ) from error

    def _call(self, part: PartName, x: Tensor) -> Tensor:
        numbers = [x.new_full((len(x),), number) for number in self._traits.sample_numbers(part).values()]
        with torch.no_grad(), _exact_group_norms(self.module):
            return self.call(part, x, numbers)

    def call(
        self,
        part: PartName,
        x: Tensor,
        numbers: Sequence[Tensor],
        weights: Mapping[str, Tensor] | None = None,
        then: Callable[[Tensor], Any] = lambda result: result,
    ) -> Any:
        """Returns `then` of the pixels or the moments, for `x` as the module takes it. `weights` replace its own.

        `numbers` are the module's further arguments, with a value for each item of the batch.
        `then` runs while the module still has the weights of this call, as gradient checkpointing needs it.
        """

        def work() -> Any:
            result = getattr(self.module, _METHODS[part])(x, *(each.to(x.device) for each in numbers))
            return then(_tensor_of(result, self._traits, part))

        return self.working_like(x, work, weights)

    def working_like(self, x: Tensor, work: Callable[[], Any], weights: Mapping[str, Tensor] | None = None) -> Any:
        """Returns `work()`, during which the module has plain settings, and the device and the type of `x`."""
        tensors = {}
        for name, own in chain(self.module.named_parameters(), self.module.named_buffers()):
            tensor = (weights or {}).get(name, own.detach())
            tensors[f"module.{name}"] = tensor.to(x.device, x.dtype if tensor.is_floating_point() else tensor.dtype)
        with torch.compiler.set_stance("force_eager"), self._plain_settings():
            return torch.func.functional_call(_Caller(self.module), tensors, (work,))

    @contextmanager
    def _plain_settings(self) -> Iterator[None]:
        """Switches off training, CPU offload, and any tiling that the model is not defined on."""
        changes: list[tuple[nn.Module, str, Any]] = [(layer, "training", False) for layer in self.module.modules()]
        changes.append((self.module, "_hf_hook", None))
        if self._traits.tiling is None:
            changes += [(self.module, name, False) for name in _TILING_SWITCHES]
        if self._traits.tiling is None and self._traits.segments is None:
            changes += [(self.module, name, False) for name in _SWITCHES_IN_TIME]
        with ExitStack() as restore:
            for owner, name, value in changes:
                if hasattr(owner, name):
                    restore.enter_context(attribute_set(owner, name, value))
            yield


@contextmanager
def _exact_group_norms(module: nn.Module) -> Iterator[None]:
    """Gives each group norm a planar input. With channels last, torch's on a CPU loses precision on flat frames."""
    with ExitStack() as hooks:
        for layer in module.modules():
            if isinstance(layer, nn.GroupNorm):
                hooks.enter_context(layer.register_forward_pre_hook(lambda _, x: (x[0].contiguous(), *x[1:])))
        yield


class _Caller(nn.Module):
    """Lets `functional_call`, which calls only a `forward`, replace a module's weights for any work."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, work: Callable[[], Any]) -> Any:
        return work()


def _tensor_of(result: Any, traits: Traits, part: PartName) -> Tensor:
    """Returns the pixels, the moments or the latents in what a module's `decode` or `encode` has returned."""
    if part == "decoder":
        return result if isinstance(result, Tensor) else result.sample
    if not traits.has_variance:
        if isinstance(result, Tensor):
            return result
        return result.latent if hasattr(result, "latent") else result.latents
    posterior = getattr(result, "latent_dist", result)
    if not isinstance(getattr(posterior, "parameters", None), Tensor):
        raise TypeError(f"it returns a {type(result).__name__}, and no distribution")
    return posterior.parameters
