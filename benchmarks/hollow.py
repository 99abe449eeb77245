"""Bundles of the released architectures whose weights are all zeros. They export in seconds, and take no memory."""

from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from halovae.bundle.folder import Bundle
from halovae.bundle.manifest import Origin
from halovae.bundle.traits import PARTS, PartName
from halovae.exporters.export import layout_for, write_bundle
from halovae.exporters.ir.weights import Weight, WeightStore
from halovae.exporters.lowerings.table import REWRITES
from halovae.models.families.autoencoder_kl import AutoencoderKL, KLConfig
from halovae.models.families.minimax_h3 import H3Config, MiniMaxH3
from halovae.models.families.seedvr2 import SeedVR2, SeedVR2Config
from halovae.models.families.wan import Wan, WanConfig
from halovae.models.nn.autoencoder import Autoencoder

_LDM_WIDTHS = (128, 256, 512, 512)
_HALVES_TIME = (False, True, True)

MODELS: dict[str, Callable[[], Autoencoder]] = {
    "seedvr2": lambda: SeedVR2(SeedVR2Config()),
    "wan2.1": lambda: Wan(
        WanConfig((96, 192, 384, 384), (384, 384, 192, 96), 16, 2, _HALVES_TIME, 3, 3, False, None, 8, 4)
    ),
    "wan2.2": lambda: Wan(
        WanConfig((160, 320, 640, 640), (1024, 1024, 512, 256), 48, 2, _HALVES_TIME, 12, 12, True, 2, 16, 4)
    ),
    "flux": lambda: AutoencoderKL(KLConfig(3, 3, 16, _LDM_WIDTHS, _LDM_WIDTHS, 2, False, False, True)),
    "h3": lambda: MiniMaxH3(
        H3Config(
            3, 3, 24, (128, 256, 256, 512, 512, 1024), 2, 36, 2048, 8192, 4, (2, 2, 2, 2, 1, 1), (1, 2, 2, 1, 1, 1)
        )
    ),
}


class _ZeroWeights(WeightStore):
    """Stores zeros for a weight that has no values. Files are named by content, so there is one of each size."""

    def __init__(self, root: Path) -> None:
        super().__init__(root)
        self._by_size: dict[int, Weight] = {}

    def add(self, tensor: Tensor, dtype: torch.dtype, layer: str) -> Weight:
        if not tensor.is_meta:
            return super().add(tensor, dtype, layer)
        nbytes = tensor.numel() * dtype.itemsize
        if nbytes not in self._by_size:
            self._by_size[nbytes] = super().add(torch.zeros(tensor.shape, dtype=dtype), dtype, layer)
        return self._by_size[nbytes]


def hollow_model(name: str) -> Autoencoder:
    with torch.device("meta"):
        return MODELS[name]()


def hollow_bundle(name: str, dtype: str, folder: Path, parts: Sequence[PartName] = PARTS) -> Bundle:
    folder.mkdir(parents=True, exist_ok=True)
    store, layout = _ZeroWeights(folder), layout_for(dtype)
    write_bundle(hollow_model(name), store, dtype, layout, list(parts), list(REWRITES), "height", False, Origin(""), {})
    return Bundle(folder)
