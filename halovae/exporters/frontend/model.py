"""Makes a model of a user's module: of any that maps frames to frames, or of a 2D autoencoder that has no family."""

import math
from collections.abc import Callable, Mapping
from copy import deepcopy
from functools import partial
from typing import Any, Self, TypeVar

import msgspec
import torch
from msgspec import structs
from torch import Tensor, nn

from halovae._util.quantities import next_power_of_two
from halovae.bundle.traits import Hosts, LatentSpace, PartName, Positive, Traits
from halovae.errors import CheckpointError
from halovae.exporters.frontend.branches import check_branches
from halovae.exporters.frontend.capture import Call, Capture, capture_with_least_stride
from halovae.exporters.frontend.interpreter import convert
from halovae.exporters.frontend.sizes import COLUMNS, ROWS, quotient
from halovae.exporters.frontend.steps import FrameShape, Steps
from halovae.models.nn.autoencoder import AboveZero, Autoencoder, Statistics
from halovae.models.nn.pointwise import frozen
from halovae.models.source_module import SourceModule

Result = TypeVar("Result")

_SIDE = 1024  # of the pixels that a module is captured at. They take no memory.
_FIRST_STRIDE = 64
_ODD_STRIDES = 3 * 3 * 5 * 7  # an example's sides show which of these factors a module may need
_ANY_IMAGE_MODEL = Traits("", latent_channels=1, stride=1, time_stride=None, half="float16", space=None)
_RESULT_NAMES = {"encoder": ("latent_dist", "latents", "latent"), "decoder": ("sample",)}


class AutoencoderOptions(Statistics, frozen=True, kw_only=True):
    """What an autoencoder's config may say that its module does not show."""

    in_channels: Positive = 3
    scaling_factor: AboveZero | None = None
    shift_factor: float | None = None
    force_not_quantize: bool = False  # the decoder leaves out the codebook, as `decode` does with this argument


class ConvertedConfig(AutoencoderOptions, frozen=True, kw_only=True):
    steps: dict[PartName, str]  # a digest of each part's
    # The member of what `encode` and `decode` return that holds the result, if that is not a tensor or a distribution.
    result_names: dict[PartName, str | None] = {}


class Converted(Autoencoder):
    family = "converted"

    def __init__(self, config: ConvertedConfig, traits: Traits, parts: Mapping[PartName, Steps]) -> None:
        super().__init__(config)
        self.traits = traits
        for part, steps in parts.items():
            self.add_module(part, steps)
        self.eval()

    def float_copy(self) -> Self:
        return deepcopy(self)


def from_module(module: nn.Module, example: Tensor) -> Converted:
    """Returns a model whose decoder is the module. Its latents are the module's input, with blocks as channels."""
    _, channels, rows, columns = example.shape

    def forward(x: Tensor) -> Tensor:
        result = module(x)
        if not isinstance(result, Tensor):
            raise TypeError(f"it must return one tensor, found a {type(result).__name__}")
        return result

    call = Call(module, forward, channels, _SIDE, is_unshuffled=True)
    first_stride = _FIRST_STRIDE * math.gcd(rows, columns, _ODD_STRIDES)
    steps, found, result = in_float32(module, partial(_converted, call, first_stride), keeps_modes=True)
    traits = Traits(
        type(module).__name__,
        latent_channels=channels * found.stride**2,
        stride=_scale(found, result),
        time_stride=None,
        half="float16",
        space=_space_of(example),
        pixel_channels=(result.channels, result.channels),
    )
    model = Converted(ConvertedConfig(steps={"decoder": steps.digest()}), traits, {"decoder": steps})
    model.block_side = found.stride
    return model


def _space_of(example: Tensor) -> LatentSpace:
    """Returns the space in which export's sample pictures have the example's range, rounded out to a power of two."""
    high = next_power_of_two(max(math.ceil(float(example.abs().max())), 1))
    low = -high if example.min() < 0 else 0
    return LatentSpace(mean=((low + high) / 2,), std=((high - low) / 12**0.5,))


def from_autoencoder(module: nn.Module, stated: Mapping[str, Any], overrides: Mapping[str, Any]) -> Converted:
    """Returns the model of a module's `encode` and `decode`. `stated` is its own config."""
    name = type(module).__name__
    options = _options(name, stated, overrides)
    result_names: dict[PartName, str | None] = {}
    has_variance = False

    def run(part: PartName, x: Tensor) -> Tensor:
        nonlocal has_variance
        result = getattr(module, "encode" if part == "encoder" else "decode")(x)
        names = [] if isinstance(result, Tensor) else [each for each in _RESULT_NAMES[part] if hasattr(result, each)]
        result_names[part] = names[0] if names else None
        result = getattr(result, names[0]) if names else result
        if part == "encoder" and isinstance(getattr(result, "parameters", None), Tensor):
            has_variance, result = True, result.parameters
        if not isinstance(result, Tensor):
            raise TypeError(f"its {part} must return a tensor or what diffusers' do, found a {type(result).__name__}")
        return result

    encode = Call(module, partial(run, "encoder"), options.in_channels, _SIDE)
    encoder, found, moments = in_float32(module, partial(_converted, encode, 3 * _FIRST_STRIDE))
    stride, latent_channels = found.stride, moments.channels // 2 if has_variance else moments.channels
    if _scale(found, moments) != 1:
        raise found.refusal("", "its encoder works at a lower resolution than its latents have")

    decode = Call(module, partial(run, "decoder"), latent_channels, _SIDE // stride)
    decoder, found, pixels = in_float32(module, partial(_converted, decode, 1))
    if found.stride != 1:
        raise found.refusal("", "its decoder works at a lower resolution than its latents have")
    if _scale(found, pixels) != stride:
        raise found.refusal("", f"its encoder divides the size by {stride}, and its decoder does not restore that")

    traits = Traits(
        name,
        latent_channels,
        stride,
        time_stride=None,
        half="float16",
        space=options.scaled_space(latent_channels, options.scaling_factor, options.shift_factor),
        pixel_channels=(options.in_channels, pixels.channels),
        pixel_mean=options.pixel_mean or (0.5,),
        pixel_std=options.pixel_std or (0.5,),
        has_variance=has_variance,
        hosts=Hosts(diffusers_class=name),
    )
    parts: dict[PartName, Steps] = {"encoder": encoder, "decoder": decoder}
    digests = {part: steps.digest() for part, steps in parts.items()}
    return Converted(
        ConvertedConfig(**structs.asdict(options), steps=digests, result_names=result_names), traits, parts
    )


def _options(name: str, stated: Mapping[str, Any], overrides: Mapping[str, Any]) -> AutoencoderOptions:
    fields = AutoencoderOptions.__struct_fields__
    if unknown := overrides.keys() - fields:
        raise CheckpointError(f"the config of a {name} can be given only {', '.join(fields)}; found {min(unknown)}")
    try:
        return msgspec.convert({**stated, **overrides}, AutoencoderOptions)
    except msgspec.ValidationError as error:
        raise CheckpointError(f"the config of this {name} is wrong: {error}") from error


def in_float32(module: nn.Module, work: Callable[[], Result], keeps_modes: bool = False) -> Result:
    """Returns `work()`, during which the module computes whole frames in float32 on the CPU.

    It is in evaluation mode too, unless it `keeps_modes`.
    """
    in_training = [layer for layer in module.modules() if layer.training and keeps_modes]

    def work_in_own_modes() -> Result:
        for layer in in_training:
            layer.training = True
        return work()

    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False), torch.device("cpu"):
        like = torch.empty(0, dtype=torch.float32)
        weights: dict[str, Tensor] = {
            name: frozen(weight.detach().to(like)) for name, weight in module.named_parameters()
        }
        weights |= {name: buffer.clone() for name, buffer in module.named_buffers()}  # training changes them
        return SourceModule(module, _ANY_IMAGE_MODEL).working_like(like, work_in_own_modes, weights)


def _converted(call: Call, first_stride: int) -> tuple[Steps, Capture, FrameShape]:
    """Returns a call's steps, the capture that they come from, and the shape of their result."""
    found = capture_with_least_stride(call, first_stride)
    listed = convert(found, call.is_unshuffled)
    steps = Steps(listed)
    for name, weight in steps.named_parameters():
        if not weight.isfinite().all():
            raise found.refusal(name.rpartition(".")[0], "its weights hold NaN or infinity")
    check_branches(call, found, steps, lambda other: Steps(convert(other, call.is_unshuffled)))
    return steps, found, listed[-1].shape


def _scale(found: Capture, result: FrameShape) -> int:
    """Returns the result's lines for each stride of the input's."""
    rows, columns = quotient(result.rows, ROWS), quotient(result.columns, COLUMNS)
    if rows is None or rows != columns:
        raise found.refusal("", "it must change the height and the width by the same factor")
    return int(rows)
