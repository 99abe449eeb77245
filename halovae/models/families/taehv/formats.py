"""Reads TAEHV's checkpoints: tells the form of the decoder, and the full VAE that the weights were trained for."""

import math
import re
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from halovae.bundle.traits import FullVAE, Hosts, LatentSpace
from halovae.models.checkpoints.checkpoint import Checkpoint
from halovae.models.checkpoints.settings import ConfigKeys, Settings, configure
from halovae.models.families.taehv.network import COLOURS, LEVELS, Form, TAEHVConfig
from halovae.models.families.wan.formats import STATISTICS as WAN_STATISTICS
from halovae.models.nn.tiny import Release, TinyStatistics, release_named, released_name


def _wan(title: str, channels: int, *names: str) -> Release:
    space = LatentSpace(mean=WAN_STATISTICS[channels]["latents_mean"], std=WAN_STATISTICS[channels]["latents_std"])
    hosts = Hosts(diffusers_class="AutoencoderKLWan")
    return Release(names, channels, FullVAE(families=("wan",), title=title, space=space, hosts=hosts))


def _release(name: str, channels: int, family: str, title: str, diffusers_class: str, **fields: Any) -> Release:
    hosts = Hosts(diffusers_class=diffusers_class, comfy_normalises=fields.pop("comfy_normalises", False))
    return Release((name,), channels, FullVAE(families=(family,), title=title, hosts=hosts, **fields))


RELEASES = {
    "wan2.1": _wan("Wan 2.1", 16, "taew2_1", "lighttaew2_1"),
    "wan2.2": _wan("Wan 2.2", 48, "taew2_2", "lighttaew2_2"),
    "hunyuan-video": _release(
        "taehv", 16, "hunyuan-video", "HunyuanVideo", "AutoencoderKLHunyuanVideo", space=LatentSpace(0.476986)
    ),
    "hunyuan-video-1.5": _release(
        "taehv1_5",
        32,
        "hunyuan-video-1.5",
        "HunyuanVideo 1.5",
        "AutoencoderKLHunyuanVideo15",
        space=LatentSpace(1.03682),
    ),
    # Its author feeds it the VAE's own latents. This scale is that of the 5B models.
    "cogvideox": _release(
        "taecvx", 16, "cogvideox", "CogVideoX", "AutoencoderKLCogVideoX", space=LatentSpace(0.7), shares_vae_space=True
    ),
    "open-sora-1.3": Release(("taeos1_3",), 16, FullVAE(families=(), title="Open-Sora 1.3")),
    "ltx-2": _release("taeltx_2", 128, "ltx", "LTX-2", "AutoencoderKLLTX2Video", comfy_normalises=True),
    "minimax-h3": _release(
        "taeh3",
        24,
        "minimax-h3",
        "MiniMax H3",
        "AutoencoderKLMiniMaxH3",
        comfy_normalises=True,
        pixel_mean=(0.485, 0.456, 0.406),
        pixel_std=(0.229, 0.224, 0.225),
    ),
}
# Those whose channels tell them. Wan 2.2's do not, since LightTAE's weights for it take other latents than TAEHV's.
_BY_CHANNELS = {RELEASES[key].latent_channels: key for key in ("hunyuan-video-1.5", "ltx-2", "minimax-h3")}
_KEYS = ConfigKeys()
_JOINERS = (2, 7, 12)  # the numbers of the encoder's layers that join frames


class _Numbers(NamedTuple):
    """The numbers of a decoder's layers."""

    first: int  # convolution
    blocks: tuple[int, ...]  # the first of each level
    makers: tuple[int, ...]  # which make frames
    last: int


_NUMBERS: dict[Form, _Numbers] = {
    "plain": _Numbers(1, (3, 9, 15), (7, 13, 19), 22),
    "wide": _Numbers(1, (3, 9, 15), (7, 13, 19), 22),
    "super": _Numbers(0, (1, 8, 15), (7, 14, 21), 22),
    "deep": _Numbers(1, (5, 11, 17), (9, 15, 21), 26),
}


def _reads_two_frames(checkpoint: Checkpoint, layer: str) -> bool:
    weight = checkpoint.tensors.get(f"{layer}.weight")
    return weight is not None and weight.ndim == 4 and weight.shape[1] == 2 * weight.shape[0]


def _form_of(checkpoint: Checkpoint) -> Form | None:
    """Returns the form of the decoder, or None if it is not TAEHV's."""
    if _reads_two_frames(checkpoint, "decoder.3.conv.0"):
        return "wide" if "decoder.3.conv.6.weight" in checkpoint.tensors else "plain"
    if _reads_two_frames(checkpoint, "decoder.5.conv.0") and "decoder.3.weight" in checkpoint.tensors:
        return "deep"
    is_depthwise = (
        checkpoint.has_tensor("decoder.1.conv.0.weight", 4) and checkpoint.size("decoder.1.conv.0.weight", 1) == 1
    )
    return "super" if is_depthwise and "decoder.7.conv.weight" in checkpoint.tensors else None


def recognises(checkpoint: Checkpoint) -> bool:
    if checkpoint.main_part == "encoder":
        return _reads_two_frames(checkpoint, "encoder.4.conv.0")
    return _form_of(checkpoint) is not None


def adapt(checkpoint: Checkpoint) -> tuple[Settings[TAEHVConfig], Checkpoint]:
    measured, stated = _measure(checkpoint), _KEYS.stated(checkpoint)
    channels = measured["latent_channels"]
    full_vae = _BY_CHANNELS.get(channels) or release_named(checkpoint, RELEASES, channels)
    scaling = TinyStatistics.defaults(stated)
    defaults = {**scaling, "time_stride": 4, "full_vae": full_vae}
    if full_vae == "ltx-2":
        defaults |= {"time_stride": 8, "has_vae_scale": True}  # ComfyUI has LTX's latents as this network takes them
    elif full_vae in ("wan2.1", "wan2.2") and released_name(checkpoint).startswith("light"):
        defaults["has_vae_scale"] = True  # it takes Wan's own latents, as ComfyUI has them
    unused = (*scaling, "encoder_width", "decoder_widths", "decoder_form", "decoder_groups")
    settings = configure(checkpoint, TAEHVConfig, _KEYS, measured=measured, defaults=defaults, unused=unused)
    is_plain = settings.config.decoder_form == "plain"
    if full_vae == "hunyuan-video-1.5" and is_plain and "act_fn" in settings.assumed:
        settings = settings.with_doubt(
            f"{checkpoint.name} may be TAEHV or LightTAE for HunyuanVideo 1.5, which have the same keys; give a "
            '--config of {"act_fn": "relu"} for TAEHV, or for LightTAE of '
            '{"act_fn": "leaky_relu", "signed_pixels": true, "vae_scale": 1.03682}'
        )
    checkpoint = _with_own_filters(checkpoint, settings.config)
    if settings.config.decoder_form == "super":
        return settings, checkpoint
    upsamplers = "|".join(str(number + 1) for number in _NUMBERS[settings.config.decoder_form].makers)
    return settings, checkpoint.renamed([(rf"^decoder\.({upsamplers})\.weight$", r"decoder.\1.conv.weight")])


def _measure(checkpoint: Checkpoint) -> dict[str, Any]:
    """Returns the fields that shapes settle. The decoder's do not tell its time stride."""
    measured: dict[str, Any] = {}
    if "encoder" in checkpoint.parts:
        width = checkpoint.size("encoder.0.weight")
        rates = [checkpoint.size(f"encoder.{number}.conv.weight", axis=1) // width for number in _JOINERS]
        measured |= {
            "latent_channels": checkpoint.size("encoder.17.weight"),
            "patch_size": math.isqrt(checkpoint.size("encoder.0.weight", axis=1) // COLOURS),
            "time_stride": math.prod(rates),
            "encoder_width": width,
        }
    if (form := _form_of(checkpoint)) is not None:
        first, blocks, makers, last = _NUMBERS[form]
        # A frame maker reads the width of its own level, or in the super form of the next.
        widths = [checkpoint.size(f"decoder.{number}.conv.weight", axis=1) for number in makers]
        if form == "super":
            widths.insert(0, checkpoint.size(f"decoder.{first}.weight"))
        else:
            widths.append(checkpoint.size(f"decoder.{last}.weight", axis=1))
        measured |= {
            "latent_channels": checkpoint.size(f"decoder.{first}.weight", axis=1),
            "patch_size": math.isqrt(checkpoint.size(f"decoder.{last}.weight") // COLOURS),
            "decoder_widths": widths,
            "decoder_form": form,
        }
        if form == "wide":
            filters = [f"decoder.{number}.conv.2.weight" for number in blocks]
            measured["decoder_groups"] = [checkpoint.size(key) // checkpoint.size(key, axis=1) for key in filters]
    return measured


def _with_own_filters(checkpoint: Checkpoint, config: TAEHVConfig) -> Checkpoint:
    tensors = dict(checkpoint.tensors)
    for key, tensor in checkpoint.tensors.items():
        if re.fullmatch(r"\w+\.\d+\.conv\.0\.weight", key) and tensor.ndim == 4 and tensor.shape[1] % 2 == 0:
            current, previous = tensor.chunk(2, dim=1)  # the original joins the two frames along channels
            tensors[key] = torch.stack([previous, current], dim=2)
    for level, number in enumerate(_NUMBERS[config.decoder_form].makers):
        if (key := f"decoder.{number}.conv.weight") in tensors:
            rows = config.rate(LEVELS - 1 - level) * checkpoint.size(key, axis=1)
            tensors[key] = tensors[key][-rows:]  # a file may have rows for more frames, and the last ones count
    return replace(checkpoint, tensors=tensors)
