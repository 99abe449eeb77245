"""Bundles of the released architectures whose weights are all zeros. They export in seconds, and take no memory."""

import argparse
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.released import MODELS
from halovae.bundle.folder import Bundle
from halovae.bundle.manifest import Origin
from halovae.bundle.traits import PARTS, PartName
from halovae.exporters.bundles import ExportOptions, write_bundle
from halovae.exporters.ir.weights import Weight, WeightStore
from halovae.exporters.precision import Precision
from halovae.exporters.rewrites.table import REWRITES
from halovae.models.nn.autoencoder import Autoencoder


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
    options = ExportOptions(parts=dict.fromkeys(parts, Precision(dtype)), rewrites=REWRITES)
    write_bundle(hollow_model(name), _ZeroWeights(folder), options, origin=Origin(sha256=""), stated_config={})
    return Bundle(folder)


def add_bundle_flags(parser: argparse.ArgumentParser, models: Sequence[str]) -> None:
    sources = parser.add_mutually_exclusive_group()
    sources.add_argument("--models", nargs="+", choices=models, default=models)
    sources.add_argument("--bundles", nargs="+", type=Path, help="exported bundles, each named after its model")


def named_bundles(args: argparse.Namespace, parts: Sequence[PartName]) -> Iterator[tuple[str, Bundle]]:
    """Yields the exported bundles under their folders' names, or if there are none, the models' hollow ones."""
    if args.bundles:
        yield from ((folder.name, Bundle(folder)) for folder in args.bundles)
        return
    for name in args.models:
        with tempfile.TemporaryDirectory() as folder:
            yield name, hollow_bundle(name, "float16", Path(folder), parts)
