"""A few layers as a bundle of their own, in float64 if need be, so that one lowering can be tested alone."""

from msgspec import Struct

import halovae
from halovae.bundle.manifest import Origin
from halovae.bundle.traits import Traits
from halovae.exporters.export import layout_for, write_bundle
from halovae.exporters.ir.weights import WeightStore
from halovae.models.nn.autoencoder import Autoencoder


class Nothing(Struct, frozen=True):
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
):
    """`make()` as the `part` of a model, and the bundle of it. `channels` is (in, out)."""

    class Probe(Autoencoder):
        family = "probe"

        def __init__(self, config):
            super().__init__()
            self.config = config
            latents, pixels = channels if part == "decoder" else (channels[1] // 2, channels[0])
            self.traits = Traits("probe", latents, stride, time_stride, "float16", None, (pixels, pixels))
            setattr(self, part, make())

    model = Probe(Nothing()).double().seed()
    folder.mkdir(exist_ok=True)
    layout = layout or layout_for(dtype)
    write_bundle(model, WeightStore(folder), dtype, layout, [part], list(rewrites), axis, False, Origin(""), {})
    return model, folder


def load(folder, **options):
    return halovae.load(folder, **{"backend": "torch", "device": "cpu", **options})
