"""Exports a few layers as a bundle of their own, in float64 if need be, so that one lowering can be tested alone."""

from msgspec import Struct

import halovae
from halovae.bundle.manifest import Origin
from halovae.bundle.traits import Traits
from halovae.exporters.bundles import write_bundle
from halovae.exporters.ir.weights import WeightStore
from halovae.exporters.options import ExportOptions, layout_for
from halovae.models.nn.autoencoder import Autoencoder
from halovae.models.nn.layers import Conv


class EmptyConfig(Struct, frozen=True):
    pass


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

    class Probe(Autoencoder):
        family = "probe"

        def __init__(self, config):
            super().__init__()
            self.config = config
            self.traits = Traits(
                "probe",
                latent_channels,
                stride=stride,
                time_stride=time_stride,
                half="float16",
                space=None,
                pixel_channels=(pixel_channels, pixel_channels),
                max_latent_frames=max_latent_frames,
            )
            setattr(self, part, make())

    model = Probe(EmptyConfig()).double().seed()
    for layer in model.modules():
        if isinstance(layer, Conv):
            layer.weight.mul_(conv_gain)
            layer.bias.mul_(conv_gain)
    folder.mkdir(exist_ok=True)
    if layout is None:
        layout = layout_for(dtype)
    options = ExportOptions(dtype=dtype, layout=layout, parts=(part,), rewrites=tuple(rewrites), axis=axis)
    write_bundle(model, WeightStore(folder), options, origin=Origin(sha256=""), stated_config={})
    return model, folder


def load(folder, **options):
    return halovae.load(folder, **{"backend": "torch", "device": "cpu", **options})
