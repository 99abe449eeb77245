"""Exports a few layers as a bundle of their own, in float64 if need be, so that one lowering can be tested alone."""

from msgspec import Struct
from torch import nn

import halovae
from halovae.bundle.manifest import Origin
from halovae.bundle.traits import Traits
from halovae.exporters.bundles import ExportOptions, write_bundle
from halovae.exporters.ir.weights import WeightStore
from halovae.exporters.precision import Precision
from halovae.models.nn.autoencoder import Autoencoder
from halovae.models.nn.layers import Chain, Conv, FrameAttention, GroupNorm, ShuffleUp


class EmptyConfig(Struct, frozen=True):
    pass


def _model(traits, **makers):
    """Returns a seeded model in float64. `makers` has a function for each part, which makes its layers."""

    class Probe(Autoencoder):
        family = "probe"

        def __init__(self, config):
            super().__init__(config)
            self.traits = traits
            for part, make in makers.items():
                setattr(self, part, make())

    return Probe(EmptyConfig()).double().seed()


def write_model(model, folder, dtype, rewrites=(), axis="height", layout=None):
    folder.mkdir(exist_ok=True)
    options = ExportOptions(
        parts=dict.fromkeys(model.parts, Precision(dtype)), layout=layout, rewrites=tuple(rewrites), axis=axis
    )
    write_bundle(model, WeightStore(folder), options, origin=Origin(model.fingerprint()), stated_config={})


def small_model():
    """A whole video VAE in float32, which halves space and time. Its latents have 4 channels."""

    def encoder():
        return Chain(Conv(3, 8), GroupNorm(2, 8), nn.SiLU(), Conv(8, 8, stride=(2, 2)))

    def decoder():
        attention = FrameAttention(8, GroupNorm(2, 8))
        return Chain(Conv(4, 8), attention, ShuffleUp(8, rate=2), GroupNorm(2, 8), nn.SiLU(), Conv(8, 3))

    traits = Traits("probe", 4, stride=2, time_stride=2, half="float16", space=None)
    return _model(traits, encoder=encoder, decoder=decoder).float()


def layer_vae(
    folder,
    make,
    channels,
    part="decoder",
    stride=1,
    time_stride=4,
    rewrites=(),
    dtype="float64",
    axis="height",
    layout=None,
    conv_gain=1.0,
    max_latent_frames=None,
):
    """Returns a model whose `part` is `make()`, and the folder of its bundle. `channels` is the part's (in, out)."""
    inputs, outputs = channels
    if part == "decoder":
        latent_channels, pixel_channels = inputs, outputs
    else:  # an encoder gives a mean and a log-variance for each latent channel
        latent_channels, pixel_channels = outputs // 2, inputs
    traits = Traits(
        "probe",
        latent_channels,
        stride=stride,
        time_stride=time_stride,
        half="float16",
        space=None,
        pixel_channels=(pixel_channels, pixel_channels),
        max_latent_frames=max_latent_frames,
    )
    model = _model(traits, **{part: make})
    for layer in model.modules():
        if isinstance(layer, Conv):
            layer.weight.mul_(conv_gain)
            layer.bias.mul_(conv_gain)
    write_model(model, folder, dtype, rewrites, axis, layout)
    return model, folder


def load(folder, **options):
    return halovae.load(folder, **{"backend": "torch", "device": "cpu", **options})
