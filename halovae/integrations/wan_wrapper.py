"""Stands in for the VAE wrapper of the real-time hosts: Self-Forcing, StreamDiffusionV2 and scope.

Their latents are normalised. Decoders take (B, T, C, H, W) and give pixels with the same axes, and encoders take
(B, C, T, H, W).
"""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from halovae._util.arguments import check_type, converted
from halovae.bundle.traits import PartName, Traits
from halovae.errors import InputError
from halovae.integrations.hosted import HostedVAE
from halovae.integrations.modules import DropIn
from halovae.runtime.pushing import PushStream
from halovae.runtime.tensors import checked_floats, from_diffusion, stated_space, to_diffusion
from halovae.runtime.timelines import pad_frames
from halovae.runtime.vae import VAE

_TIME_STRIDE = 4  # which all these hosts take for granted


class Clip:
    """A clip that a host gives to a part block by block. Its stream opens with the first block."""

    def __init__(self, hosted: HostedVAE, part: PartName) -> None:
        self.hosted, self._part = hosted, part
        self._stream: PushStream[Any] | None = None
        self.first_length = 0  # the frames of its first block

    @property
    def has_started(self) -> bool:
        return self._stream is not None

    def push(self, block: Tensor) -> Tensor:
        """Returns the pixels, or the latents' mean, of a block of (B, C, T, H, W), on the block's device."""
        frames = self._in_whole_latent_frames(block) if self._part == "encoder" else block
        stream = self._stream or self.hosted.open_stream(self._part, block.shape[-2:], block.device)
        result = stream.push(frames)
        if self._stream is None:  # only now, since a block that is refused starts no clip
            self._stream, self.first_length = stream, block.shape[2]
        return result.mean if self._part == "encoder" else result

    def _in_whole_latent_frames(self, pixels: Tensor) -> Tensor:
        """Fits a block as the hosts do. Wan's encoder drops the frames that are left over, and TAEHV's pads them."""
        frames, count = self.hosted.traits.frames, pixels.shape[2]
        if self.has_started:
            length = (count + frames.lookahead) // frames.stride * frames.stride
        else:
            length = frames.frames_read(frames.source_latent_frames(count))
        if count == 0 or length == 0:
            raise InputError(f"a block of {count} frames makes no latent frame; give {frames.stride} or more")
        return pad_frames(pixels[:, :, :length], length)

    def end(self) -> None:
        if self._stream is not None:
            self._stream.close()
            self._stream = None


class ModelStandIn:
    """The wrapper's `model`, through which Self-Forcing and StreamDiffusionV2 end their clips."""

    def __init__(self, encoded: Clip, decoded: Clip) -> None:
        self.encoded, self.decoded = encoded, decoded

    def clear_cache(self) -> None:
        self.encoded.end()
        self.decoded.end()

    @property
    def first_encode(self) -> bool:
        return not self.encoded.has_started

    @first_encode.setter
    def first_encode(self, is_first: bool) -> None:
        if is_first:
            self.encoded.end()

    @property
    def first_decode(self) -> bool:
        return not self.decoded.has_started

    @first_decode.setter
    def first_decode(self, is_first: bool) -> None:
        if is_first:
            self.decoded.end()


class WanWrapper(DropIn):
    """Has the calls of all three hosts' wrappers."""

    def __init__(self, hosted: HostedVAE, encoder: HostedVAE, normalises_encoded: bool) -> None:
        super().__init__(hosted)
        self.encoder = DropIn(encoder)
        self.model = ModelStandIn(Clip(encoder, "encoder"), Clip(hosted, "decoder"))
        self._normalises_encoded = normalises_encoded
        self._host_is_scope = False  # where a call without `use_cache` continues a clip. Only it calls `clear_cache`.

    @torch.compiler.disable
    def _push(self, clip: Clip, block: Tensor) -> Tensor:
        try:
            return clip.push(block)
        finally:
            (self if clip is self.model.decoded else self.encoder).release_after_a_call()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """A new type changes no result, since each call states its own."""
        super()._apply(fn, recurse)
        self.result_dtype = self.encoder.result_dtype = None
        return self

    # Decoding

    def decode_to_pixel(self, latent: Tensor, use_cache: bool | None = None) -> Tensor:
        """Returns float32 pixels in [-1, 1]. With `use_cache`, the latents are the next block of a clip."""
        latents = from_diffusion(self.hosted.traits, _checked_clip("latents", latent).transpose(1, 2).float())
        if self._host_is_scope if use_cache is None else use_cache:
            pixels = self._push(self.model.decoded, latents)
        else:
            pixels = self.run("decoder", latents)
            self.model.clear_cache()  # as the hosts' own wrappers do
        return pixels.float().clamp_(-1, 1).transpose(1, 2)

    def stream_decode_to_pixel(self, latent: Tensor) -> Tensor:
        return self.decode_to_pixel(latent, use_cache=True)

    def decode(self, latent: Tensor) -> Tensor:
        """Decodes a whole clip to (B, C, T, H, W), in the latents' type."""
        return self.decode_to_pixel(latent, use_cache=False).transpose(1, 2).to(latent.dtype)

    # Encoding

    def encode_to_latent(
        self, pixel: Tensor, use_cache: bool | None = None, encoder_cache: Clip | None = None
    ) -> Tensor:
        """Returns latents of (B, T, C, H, W). With `use_cache`, the pixels are the next block of a clip."""
        pixel = _checked_clip("pixels", pixel)
        if use_cache is None and not self._host_is_scope:
            return self._encode_for_self_forcing(pixel)
        is_a_block = use_cache is None or use_cache
        mean = self._mean_of_block(pixel, encoder_cache) if is_a_block else self._mean_of_clip(pixel)
        return self._as_latents(mean, self._normalises_encoded).transpose(1, 2).to(pixel.dtype)

    def stream_encode(self, video: Tensor, is_scale: bool = False) -> Tensor:
        """Encodes the next block of a clip to (B, C, T, H, W). Only with `is_scale` are the latents normalised."""
        if not is_scale:
            _check_has_raw_latents(self.encoder.hosted.traits)
        mean = self._push(self.model.encoded, _checked_clip("pixels", video))
        return self._as_latents(mean, is_scale).to(video.dtype)

    def create_encoder_cache(self) -> Clip | None:
        """Returns a further clip for `encode_to_latent`. As in scope, only TAEHV has more than one."""
        return Clip(self.encoder.hosted, "encoder") if _is_tiny(self.encoder.hosted.traits) else None

    def clear_cache(self) -> None:
        """Ends the clips that are open. scope calls this before each video."""
        self.model.clear_cache()
        self._host_is_scope = True

    def _encode_for_self_forcing(self, pixels: Tensor) -> Tensor:
        if pixels.shape[2] % _TIME_STRIDE == 0:
            raise InputError(
                f"{pixels.shape[2]} frames could be a whole clip, or the next block of one; say which with `use_cache`"
            )
        mean = self._mean_of_clip(pixels)
        self.model.clear_cache()  # as Self-Forcing's own wrapper does
        return self._as_latents(mean, self._normalises_encoded).transpose(1, 2)

    def _mean_of_clip(self, pixels: Tensor) -> Tensor:
        return self.encoder.run("encoder", pixels.float())[:, : self.hosted.traits.latent_channels]

    def _mean_of_block(self, pixels: Tensor, clip: Clip | None) -> Tensor:
        if clip is not None:
            check_type("encoder_cache", clip, Clip, "what `create_encoder_cache` returns")
            return self._push(clip, pixels)
        # Until its first decode, scope's Wan starts again with each first block. VACE encodes two of those.
        clip, length = self.model.encoded, pixels.shape[2]
        is_a_first_block = length % _TIME_STRIDE == 1 or length == clip.first_length
        if is_a_first_block and not self.model.decoded.has_started and not _is_tiny(clip.hosted.traits):
            clip.end()
        return self._push(clip, pixels)

    def _as_latents(self, mean: Tensor, normalised: bool) -> Tensor:
        return to_diffusion(self.encoder.hosted.traits, mean.float()) if normalised else mean.float()


def as_wan_wrapper(vae: VAE, *, encoder: VAE | None = None, normalises_encoded: bool = True) -> WanWrapper:
    """Returns a module that takes the place of a real-time host's VAE wrapper. `vae` is Wan's VAE, or TAEHV.

    `encoder` is another VAE to encode with, as when TAEHV decodes for Wan's encoder. Without `normalises_encoded`,
    `encode_to_latent` gives the VAE's own latents, as scope's StreamDiffusionV2 pipeline wants them.
    """
    hosted = HostedVAE(vae)
    if encoder is not None:
        check_type("encoder", encoder, VAE, "what `halovae.load` returns")
    hosted_encoder = hosted if encoder is None else HostedVAE(encoder)
    for traits in (hosted.traits, hosted_encoder.traits):
        _check_fits_the_hosts(traits)
    decoding, encoding = hosted.traits, hosted_encoder.traits
    if (encoding.latent_channels, encoding.stride) != (decoding.latent_channels, decoding.stride):
        raise InputError(f"the latents of this {encoding.title} have another shape than those of {decoding.title}")
    if not converted("normalises_encoded", normalises_encoded, bool):
        _check_has_raw_latents(encoding)
    return WanWrapper(hosted, hosted_encoder, normalises_encoded)


def _is_tiny(traits: Traits) -> bool:
    return not traits.has_variance


def _check_fits_the_hosts(traits: Traits) -> None:
    if traits.time_stride != _TIME_STRIDE or traits.windows is not None or traits.segments is not None:
        raise InputError(
            f"these hosts need a causal video VAE with {_TIME_STRIDE} frames for each latent frame, such as Wan's or "
            f"TAEHV; found {traits.title}"
        )
    space = stated_space(traits)
    if _is_tiny(traits) and traits.hosts.comfy_scale_is_known and space.scale == 1:
        raise InputError(
            f"this {traits.title} was exported with a vae_scale of 1, for latents that are not normalised, and these "
            "hosts normalise theirs; use taew2_1, exported with no --config"
        )


def _check_has_raw_latents(traits: Traits) -> None:
    if _is_tiny(traits):
        raise InputError(
            f"{traits.title} gives only normalised latents, and the host wants Wan's own; "
            "pass Wan's VAE as `encoder` to `as_wan_wrapper`"
        )


def _checked_clip(name: str, x: object) -> Tensor:
    clip = checked_floats(name, x)
    if clip.ndim != 5:
        axes = "(B, T, C, H, W)" if name == "latents" else "(B, C, T, H, W)"
        raise InputError(f"{name} must be {axes}, found {tuple(clip.shape)}")
    return clip
