"""The base classes of every family of VAEs, and of its config.

A clip is all the frames of a video, and an image is a clip of one frame. A chunk is the part of a clip that one call
takes.
"""

import hashlib
from collections.abc import Collection, Mapping
from typing import Annotated, Any, ClassVar, Self, TypeAlias

import torch
from msgspec import Meta, Struct
from torch import Tensor, nn

from halovae.bundle.traits import PARTS, LatentSpace, OverlappingFrames, PartName, SegmentedFrames, Traits
from halovae.errors import CheckpointError
from halovae.models.checkpoints.checkpoint import Checkpoint
from halovae.models.checkpoints.settings import Settings
from halovae.models.nn.layers import Conv, State
from halovae.models.nn.ops import rearrange, widen

AboveZero: TypeAlias = Annotated[float, Meta(gt=0)]
Epsilon: TypeAlias = Annotated[float, Meta(ge=0)]


class Statistics(Struct, frozen=True, kw_only=True):
    """The part of a config that every family has: how its latents and its pixels are normalised."""

    latents_mean: tuple[float, ...] | None = None
    latents_std: tuple[AboveZero, ...] | None = None
    # These two are of RGB in [0, 1]. None stands for the family's own.
    pixel_mean: tuple[Annotated[float, Meta(ge=0, le=1)], ...] | None = None
    pixel_std: tuple[Annotated[float, Meta(gt=0, le=1)], ...] | None = None

    def standardised_space(self, channels: int) -> LatentSpace | None:
        """Returns the space of a VAE whose latents have a mean and a deviation for each channel, if both are known."""
        if self.latents_mean and self.latents_std and len(self.latents_mean) == len(self.latents_std) == channels:
            return LatentSpace(mean=self.latents_mean, std=self.latents_std)
        return None

    def scaled_space(self, channels: int, scale: float | None, shift: float | None) -> LatentSpace | None:
        """Returns the space of a VAE whose latents have one scale, if that is known and any statistics fit."""
        mean = self.latents_mean or (0.0,)
        std = self.latents_std or (1.0,)
        if scale is None or len(mean) not in (1, channels) or len(std) not in (1, channels):
            return None
        return LatentSpace(scale=scale, shift=shift or 0.0, mean=mean, std=std)


class Autoencoder(nn.Module):
    """A VAE. A subclass is a family, which `load_model` knows once it is registered."""

    family: ClassVar[str]
    released: ClassVar[Mapping[str, int]] = {}  # the family's released VAEs and their latent channels

    # Long chunks round more. A decoder whose first frames carry that into most of a short clip can put them off: a clip
    # of fewer latent frames than this decodes its second in a chunk by itself.
    second_alone_below = 0

    block_side = 1  # if its latents are a picture's pixels, each holds a block of this side

    config: Any  # a frozen msgspec.Struct, the constructor's one argument
    traits: Traits
    encoder: nn.Module
    decoder: nn.Module
    assumed: Mapping[str, Any]  # the config's values that neither the checkpoint nor the caller gave
    doubts: tuple[str, ...] = ()  # of its `Settings`

    def __init__(self, config: Any = None) -> None:
        super().__init__()
        self.config = config
        self.assumed = {}

    @classmethod
    def without_weights(cls, config: Any, parts: Collection[PartName]) -> Self:
        """Returns a model of just these parts, on the meta device, for weights to be assigned to."""
        with torch.device("meta"):
            model = cls(config)
        for part in PARTS:
            if part not in parts:
                delattr(model, part)
        return model

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        """Returns whether the checkpoint's keys and shapes are this family's."""
        raise NotImplementedError

    @classmethod
    def adapt(cls, checkpoint: Checkpoint) -> tuple[Settings[Any], Checkpoint]:
        """Returns the settings of a recognised checkpoint, and its tensors under the model's own names."""
        raise NotImplementedError

    @classmethod
    def comfy_config(cls, module: Any) -> Mapping[str, Any]:
        """Returns what ComfyUI has decided about its module of this family, and the weights do not show."""
        return {}

    @property
    def parts(self) -> tuple[PartName, ...]:
        """The parts that the model has, which are both unless its checkpoint held only one."""
        return tuple(part for part in PARTS if hasattr(self, part))

    def require(self, part: PartName) -> None:
        """Raises an error if the model lacks this part."""
        if part not in self.parts:
            (present,) = self.parts
            raise CheckpointError(
                f"this checkpoint of {self.traits.title} holds only the {present}, and no {part}; "
                f"use the whole VAE, or export with --parts {present} (parts=[{present!r}] in Python)"
            )

    def float_copy(self) -> Self:
        """Returns a copy in float32, which shares no weights with this model."""
        copy = self.without_weights(self.config, self.parts)
        weights = {key: tensor.to(torch.float32, copy=True) for key, tensor in self.state_dict().items()}
        copy.load_state_dict(weights, assign=True)
        copy.assumed = dict(self.assumed)
        return copy.requires_grad_(False).eval()

    def encode_chunk(self, pixels: Tensor, past: State = None) -> tuple[Tensor, State]:
        """Returns the mean and any log-variance, joined along channels, and the state for the next chunk."""
        self.require("encoder")
        return self.encoder(pixels, past)

    def decode_chunk(self, latents: Tensor, past: State = None) -> tuple[Tensor, State]:
        self.require("decoder")
        return self.decoder(latents, past)

    def decode_chunk_at(self, timestep: Tensor, latents: Tensor, past: State = None) -> tuple[Tensor, State]:
        """Takes the place of `decode_chunk` in a model whose decoder takes a timestep, which is (1, 1)."""
        self.require("decoder")
        return self.decoder(latents, past, timestep)

    def run_chunk(self, part: PartName, x: Tensor, past: State = None, timestep: float = 0.0) -> tuple[Tensor, State]:
        """Runs a part on one chunk. Only a decoder that takes a timestep reads it."""
        if part == "encoder":
            return self.encode_chunk(x, past)
        if self.traits.takes_timestep:
            return self.decode_chunk_at(widen(x.new_zeros(1, 1)) + timestep, x, past)
        return self.decode_chunk(x, past)

    def looks_ahead(self, part: PartName) -> bool:
        """Returns whether a part has a layer that reads later frames, so that `run_chunk` needs the whole clip."""
        return any(isinstance(layer, Conv) and layer.looks_ahead for layer in self.get_submodule(part).modules())

    def runs_in_chunks(self, part: PartName) -> bool:
        """Returns whether `run_chunk` gives a part's result for a whole clip, one chunk after another."""
        sees_whole_clips = self.traits.windows is None and self.traits.segments is None
        return self.traits.time_stride is not None and sees_whole_clips and not self.looks_ahead(part)

    def encode(self, pixels: Tensor) -> Tensor:
        """Encodes a clip in one call."""
        if self.traits.segmented is not None:
            return self._run_in_segments("encoder", pixels, self.traits.segmented)
        moments, _ = self.encode_chunk(pixels)
        return moments

    def decode(self, latents: Tensor) -> Tensor:
        """Decodes a clip in one call."""
        if self.traits.segmented is not None:
            return self._run_in_segments("decoder", latents, self.traits.segmented)
        pixels, _ = self.run_chunk("decoder", latents)
        return pixels

    def _run_in_segments(self, part: PartName, x: Tensor, frames: SegmentedFrames) -> Tensor:
        """Runs the chunks that define the result. Those that overlap start afresh, and fade into each other."""
        past: State = None
        results: list[Tensor] = []
        for span in frames.spans(part, x.shape[2]):
            result, state = self.run_chunk(part, x[:, :, span.start : span.stop], past)
            if not isinstance(frames, OverlappingFrames):
                past = state
            elif results:
                shared = self.traits.output_frames(part, frames.full_frames(part)) - frames.step_outputs(part) - 1
                results[-1], tail = results[-1][:, :, :-shared], results[-1][:, :, -shared:]
                weights = (torch.arange(shared) / shared).to(result).view(-1, 1, 1)
                faded = torch.lerp(tail, result[:, :, 1 : 1 + shared], weights)
                result = torch.cat([faded, result[:, :, 1 + shared :]], dim=2)
            results.append(result)
        return torch.cat(results, dim=2)

    def run(self, part: PartName, x: Tensor, **numbers: float) -> Tensor:
        """Runs a part on a clip in one call. `numbers` go to `run_chunk`."""
        if self.traits.time_stride is None and x.shape[2] > 1:  # each frame is a still
            stills = self.run(part, rearrange(x, "b c t h w -> (b t) c 1 h w"), **numbers)
            return rearrange(stills, "(b t) c 1 h w -> b c t h w", b=len(x))
        if part == "encoder":
            return self.encode(x)
        if not numbers:
            return self.decode(x)
        pixels, _ = self.run_chunk(part, x, **numbers)
        return pixels

    def run_in_chunks(self, part: PartName, x: Tensor, **numbers: float) -> Tensor:
        """Gives what `run` gives in far less memory, by one latent frame at a time if the part allows that."""
        if not self.runs_in_chunks(part):
            return self.run(part, x, **numbers)
        past, results = None, []
        for chunk in x.split(self.traits.chunk_lengths(part, x.shape[2]), dim=2):
            result, past = self.run_chunk(part, chunk, past, **numbers)
            results.append(result)
        return torch.cat(results, dim=2)

    def fingerprint(self) -> str:
        """Returns a SHA-256 of the weights' names and values, which is the same for every lossless repack."""
        digest = hashlib.sha256()
        for name, tensor in sorted(self.state_dict().items()):
            digest.update(name.encode())
            digest.update(tensor.detach().to("cpu", torch.float32).contiguous().numpy().data)
        return digest.hexdigest()

    @torch.no_grad()
    def seed(self, seed: int = 0) -> Self:
        """Draws every parameter at random, biases and norms included, at a scale that keeps activations near one."""
        generator = torch.Generator().manual_seed(seed)
        for name, parameter in self.named_parameters():
            parameter.normal_(generator=generator)
            if parameter.ndim > 1:
                fan_in = parameter[0].numel()
                parameter.mul_(fan_in**-0.5)
            else:
                is_norm_gain = name.endswith(("weight", "gamma"))
                parameter.mul_(0.1).add_(1.0 if is_norm_gain else 0.0)
        return self.requires_grad_(False).eval()
