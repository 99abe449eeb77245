"""Seeded tiny autoencoders that have the shapes of diffusers' narrow VAEs, and those VAEs' two spaces by hand."""

import math

import torch
from support import noise
from torch.nn import functional

import halovae
from halovae.models.families.taehv import TAEHV, TAEHVConfig
from halovae.models.families.taesd import TAESD, TAESDConfig


def tiny_model(channels, stride, time_stride=None, **settings):
    """Its colours are near grey, and follow the latents: biases are zero, and filters make up for the activations."""
    model = _architecture(channels, stride, time_stride, settings).seed()
    for name, parameter in model.named_parameters():
        parameter.mul_(0 if name.endswith("bias") and "pool" not in name else 1.1)
    *_, last = model.decoder.children()
    last.weight.mul_(0.3 / model.decoder(noise(1, channels, 1, 2, 2))[0].std())
    last.bias.fill_(0.5)
    return model


def _architecture(channels, stride, time_stride, settings):
    if time_stride is not None:
        widths = {"encoder_width": 8, "decoder_widths": (8, 8, 8, 8)}
        return TAEHV(TAEHVConfig(channels, stride // 8, time_stride, **widths, **settings))
    blocks = (1,) * (1 + int(math.log2(stride)))
    return TAESD(TAESDConfig(3, 3, channels, 8, 8, blocks, blocks, **settings))


def tiny_bundle(bundle_cache, model):
    options = {"dtype": "float32", "whole": True, "rewrites": []}
    return bundle_cache.get(("tiny", repr(model.config)), lambda folder: halovae.export(model, folder, **options))


def statistics(vae, like):
    """Returns the offset and the factor by which pipelines normalise this VAE's latents, in the shape of `like`."""
    config, (batch, _, *_, rows, columns) = vae.config, like.shape
    if hasattr(vae, "bn"):
        mean, std = vae.bn.running_mean, (vae.bn.running_var + config.batch_norm_eps).sqrt()
        packed = (values.view(1, -1, 1, 1).expand(batch, -1, rows // 2, columns // 2) for values in (mean, 1 / std))
        return tuple(functional.pixel_shuffle(values, 2).view_as(like) for values in packed)
    mean, std = (vars(vae)["_buffers"].get(name, config.get(name)) for name in ("latents_mean", "latents_std"))
    if mean is None:
        return config.get("shift_factor") or 0, config.scaling_factor
    shape = (-1, *[1] * (like.ndim - 2))
    return torch.as_tensor(mean).view(shape), 1 / torch.as_tensor(std).view(shape)


def normalised(vae, latents):
    offset, factor = statistics(vae, latents)
    return (latents - offset) * factor


def denormalised(vae, latents):
    offset, factor = statistics(vae, latents)
    return latents / factor + offset
