"""torch modules that stand in for a host's VAE and its layers. The weights are in a bundle.

A call of the VAE is one operator of torch, which `torch.compile` leaves whole, and its gradient is another.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn, Self, cast

import torch
from torch import Tensor, nn

from halovae.bundle.traits import PartName
from halovae.errors import InputError, reporting_memory
from halovae.integrations.hosted import HOSTED_BY_KEY, HostedVAE
from halovae.runtime.inputs import latent_size_of
from halovae.runtime.tensors import checked_floats, refuse_gradient
from halovae.runtime.vae import VAE

log = logging.getLogger("halovae")


class AbsentLayer(nn.Module):
    """A layer that hosts look at, move or compile, and that cannot be called. `members` become its attributes."""

    def __init__(self, **members: Any) -> None:
        super().__init__()
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise InputError("halovae runs this VAE from a bundle, so it has no layers to call; use `encode` or `decode`")


def placeholder_for(vae: VAE) -> AbsentLayer:
    """Returns a layer with one parameter, since hosts read a model's type and device from its parameters."""
    return AbsentLayer(weight=nn.Parameter(torch.zeros(1, dtype=vae.dtype, device=vae.device), requires_grad=False))


class DropIn(nn.Module):
    """A module that takes the place of a host's VAE. The bundle fixes where, and in what type, the work is done.

    Results have their input's device and type, unless `to` has set a type. Moving the module off the VAE's own device
    releases the VAE's memory, which is what CPU offload is for.
    """

    def __init__(self, hosted: HostedVAE) -> None:
        nn.Module.__init__(self)  # not `super()`: a subclass may also inherit from the host's VAE, which makes layers
        self.hosted = hosted
        self.placeholder = placeholder_for(hosted.vae)
        self.home = hosted.vae.device  # where the host keeps this module while it is not offloaded
        self.result_dtype: torch.dtype | None = None
        self.releases_after_each_call = False  # as it also does while it is offloaded
        self.keeps_buffers = True  # without it, only the weights stay from one call to the next
        self.training = False

    @property
    def vae(self) -> VAE:
        return self.hosted.vae

    def follow(self) -> None:
        """On a rank other than 0, serves the host on rank 0 until that closes its VAE."""
        self.vae.follow()

    def appear_as(self, device: torch.device, dtype: torch.dtype) -> None:
        """Shows the host this device and type. Unlike after `to`, results still have their input's type."""
        nn.Module.to(self, device, dtype)
        self.result_dtype = None

    def run(self, part: PartName, x: Tensor, timesteps: Tensor | None = None) -> Tensor:
        x = checked_floats("pixels" if part == "encoder" else "latents", x)
        dtype = x.dtype if self.result_dtype is None else self.result_dtype
        weights = self._weights_for_autograd()
        needs_gradient = torch.is_grad_enabled() and (x.requires_grad or weights[0].requires_grad)
        function = run_part_operator if needs_gradient or torch.compiler.is_compiling() else run_part
        return function(x, self.hosted.key, part, dtype, self._what_to_release(), timesteps, weights)

    def release_after_a_call(self) -> None:
        """Gives back the memory that `run` would, for a call that is made in another way."""
        _release(self.vae, self._what_to_release())

    def _what_to_release(self) -> str:
        if self.releases_after_each_call or self._is_offloaded():
            return "all"
        return "nothing" if self.keeps_buffers else "buffers"

    def _weights_for_autograd(self) -> list[Tensor]:
        """Returns the placeholder, and the original's weights unless the host has frozen this module."""
        placeholder, original = self.placeholder.get_parameter("weight"), self.hosted.original
        if original is None or not placeholder.requires_grad or not torch.is_grad_enabled():
            return [placeholder]
        return [placeholder, *original.weights]

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        if state_dict.keys() - self.state_dict().keys():
            raise InputError("this VAE's weights are in its bundle; load others into the original, and export that")
        return super().load_state_dict(state_dict, strict, assign)

    def extra_repr(self) -> str:
        return f"halovae: {self.vae.backend} on {self.vae.device}, in {self.vae.dtype}"

    def _is_offloaded(self) -> bool:
        return self.placeholder.weight.device not in (self.home, self.vae.device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Notes a new type or device. torch calls this for `to`, `half`, `cuda` and the like."""
        super()._apply(fn, recurse)
        narrow, wide = (fn(torch.zeros(1, dtype=dtype)) for dtype in (torch.float16, torch.float32))
        if narrow.dtype == wide.dtype:  # so `fn` sets a type, and does not just move
            self.result_dtype = wide.dtype
        if self._is_offloaded():
            self.vae.release()
            if wide.device.type not in ("cpu", "meta"):
                log.warning("the VAE still runs on %s; to run it on %s, give `device`", self.vae.device, wide.device)
        return self


@reporting_memory()
def run_part(
    x: Tensor, key: str, part: str, dtype: torch.dtype, release: str, timesteps: Tensor | None, weights: list[Tensor]
) -> Tensor:
    """Runs a part of the VAE that has this key. `release` is the memory that is given back afterwards.

    `timesteps` has one for each item of the batch, or one for all. `weights` are there only for autograd to see: the
    drop-in's own placeholder, and then any of the original's.
    """
    hosted = HOSTED_BY_KEY[key]
    if hosted.original is not None:
        hosted.original.check_unchanged()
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
        _release(hosted.vae, release)


def _release(vae: VAE, what: str) -> None:
    """`what` is "nothing", "buffers" or "all". An operator cannot take an enum."""
    if what != "nothing":
        vae.release(keep_weights=what == "buffers")


@reporting_memory()
def _gradients(
    upstream: Tensor, x: Tensor, key: str, part: str, timesteps: Tensor | None, weights: list[Tensor], wanted: list[int]
) -> list[Tensor]:
    """Returns the gradients of those among `x` and the `weights` whose places are `wanted`."""
    original = HOSTED_BY_KEY[key].original
    if original is None:
        refuse_gradient()
    with torch.inference_mode(False):  # which switches autograd on again within an operator
        numbers = [] if timesteps is None else [timesteps]
        return original.gradients(cast(PartName, part), x, numbers, weights[0], upstream, wanted)


# The runtime waits for the device and has a stream of its own, so a caller's CUDA graph must not capture it.
_as_operator = partial(torch.library.custom_op, mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
run_part_operator = _as_operator("halovae::run_part")(run_part)
_gradients_operator = _as_operator("halovae::gradients")(_gradients)


@run_part_operator.register_fake
def _empty_result(x: Tensor, key: str, part: PartName, dtype: torch.dtype, *others: Any) -> Tensor:
    traits = HOSTED_BY_KEY[key].traits
    output_frames = traits.frames.source_latent_frames if part == "encoder" else traits.pixel_frames
    frames = [output_frames(int(count)) for count in x.shape[2:-2]]  # none for images
    size = [lines * traits.output_scale(part) for lines in latent_size_of(traits, part, x)]
    return x.new_empty((x.shape[0], traits.output_channels(part), *frames, *size), dtype=dtype)


@_gradients_operator.register_fake
def _empty_gradients(
    upstream: Tensor, x: Tensor, key: str, part: str, timesteps: Tensor | None, weights: list[Tensor], wanted: list[int]
) -> list[Tensor]:
    sources = [x, *weights]
    return [sources[place].new_empty(sources[place].shape) for place in wanted]


def _keep_inputs(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    x, ctx.key, ctx.part, _, _, timesteps, weights = inputs
    ctx.hosted = HOSTED_BY_KEY[ctx.key]  # which must outlive the drop-in, if a graph does
    ctx.save_for_backward(x, timesteps, *weights)
    ctx.wanted = [place for place, source in enumerate([x, *weights]) if source.requires_grad]


def _backward(ctx: Any, upstream: Tensor) -> tuple[Any, ...]:
    x, timesteps, *weights = ctx.saved_tensors
    if timesteps is not None and timesteps.requires_grad:
        raise InputError("halovae gives no gradient for a timestep; detach it, or use the original VAE")
    found = _gradients_operator(upstream, x, ctx.key, ctx.part, timesteps, weights, ctx.wanted)
    by_place = dict(zip(ctx.wanted, found, strict=True))
    of_x, *of_weights = (by_place.get(place) for place in range(1 + len(weights)))
    return of_x, None, None, None, None, None, of_weights


run_part_operator.register_autograd(_backward, setup_context=_keep_inputs)
