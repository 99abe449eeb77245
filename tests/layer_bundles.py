"""A few layers as a bundle of their own, in float64 if need be, so that one lowering can be tested alone."""

import torch
from msgspec import Struct

import halovae
from halovae.exporters.export import write_bundle
from halovae.exporters.lowering import REWRITES
from halovae.exporters.programs import export_part
from halovae.exporters.weights import WeightStore
from halovae.manifest import Origin
from halovae.models.base import Autoencoder
from halovae.traits import Traits


class Nothing(Struct, frozen=True):
    pass


def layer_vae(
    folder,
    make,
    channels,
    part="decoder",
    stride=1,
    time_stride=4,
    windows=None,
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
            self.traits = Traits(
                "probe", latents, stride, time_stride, "float16", None, (pixels, pixels), windows=windows
            )
            setattr(self, part, make())

    model = Probe(Nothing()).double().seed()
    folder.mkdir(exist_ok=True)
    layout = layout or ("planar" if dtype in ("float32", "float64") else "channels-last")
    write_bundle(model, WeightStore(folder), dtype, layout, [part], list(rewrites), axis, False, Origin(""), {})
    return model, folder


def load(folder, **options):
    return halovae.load(folder, **{"backend": "torch", "device": "cpu", **options})


class _Nowhere(WeightStore):
    def save(self, pattern, data):
        return pattern.format(hash(bytes(data)))


def hollow_decoder(model, dtype):
    """The exported decoder of a full-size model on the meta device: its plan and its counts, with no files."""
    layout = "planar" if dtype == torch.float32 else "channels-last"
    return export_part(model, "decoder", _Nowhere(None), dtype, layout, frozenset(REWRITES), "height", False)
