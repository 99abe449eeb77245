"""Bundles of the released architectures whose weights are all zeros. They export in seconds, and take no memory."""

import argparse
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from halovae.bundle.folder import Bundle
from halovae.bundle.manifest import Origin
from halovae.bundle.traits import PARTS, PartName
from halovae.exporters.bundles import write_bundle
from halovae.exporters.ir.weights import Weight, WeightStore
from halovae.exporters.options import ExportOptions
from halovae.exporters.precision import Precision
from halovae.exporters.rewrites.table import REWRITES
from halovae.models.families.autoencoder_kl import AutoencoderKL, KLConfig
from halovae.models.families.hunyuan_video15 import HunyuanVideo15, HunyuanVideo15Config
from halovae.models.families.ltx import LTX, LTXConfig
from halovae.models.families.minimax_h3 import H3Config, MiniMaxH3
from halovae.models.families.seedvr2 import SeedVR2, SeedVR2Config
from halovae.models.families.taehv import TAEHV, TAEHVConfig
from halovae.models.families.taesd import TAESD, TAESDConfig
from halovae.models.families.wan import Wan, WanConfig
from halovae.models.nn.autoencoder import Autoencoder

_WAN_2_1 = WanConfig(
    encoder_widths=(96, 192, 384, 384),
    decoder_widths=(384, 384, 192, 96),
    z_dim=16,
    num_res_blocks=2,
    temperal_downsample=(False, True, True),
    in_channels=3,
    out_channels=3,
    is_residual=False,
    patch_size=None,
    scale_factor_spatial=8,
    scale_factor_temporal=4,
)
_WAN_2_2 = WanConfig(
    encoder_widths=(160, 320, 640, 640),
    decoder_widths=(1024, 1024, 512, 256),
    z_dim=48,
    num_res_blocks=2,
    temperal_downsample=(False, True, True),
    in_channels=12,
    out_channels=12,
    is_residual=True,
    patch_size=2,
    scale_factor_spatial=16,
    scale_factor_temporal=4,
)
FLUX = KLConfig(
    in_channels=3,
    out_channels=3,
    latent_channels=16,
    block_out_channels=(128, 256, 512, 512),
    decoder_block_out_channels=(128, 256, 512, 512),
    layers_per_block=2,
    use_quant_conv=False,
    use_post_quant_conv=False,
    mid_block_add_attention=True,
)
_H3 = H3Config(
    in_channels=3,
    out_channels=3,
    latent_channels=24,
    block_out_channels=(128, 256, 256, 512, 512, 1024),
    layers_per_block=2,
    decoder_num_layers=36,
    decoder_width=2048,
    decoder_ffn_width=8192,
    decoder_num_register_tokens=4,
    spatial_downsample_factors=(2, 2, 2, 2, 1, 1),
    temporal_downsample_factors=(1, 2, 2, 1, 1, 1),
)
_LTX_2_3 = LTXConfig(
    in_channels=3,
    out_channels=3,
    latent_channels=128,
    encoder_widths=(128, 256, 512, 1024, 1024),
    encoder_depths=(4, 6, 4, 2, 2),
    encoder_factors=(4, 2, 8, 8),
    decoder_widths=(1024, 512, 512, 256, 128),
    decoder_depths=(2, 2, 4, 6, 4),
    decoder_factors=(8, 8, 2, 4),
    upsample_residual=False,
    decoder_spatial_padding_mode="zeros",
)
_TAESD = TAESDConfig(
    in_channels=3,
    out_channels=3,
    latent_channels=4,
    encoder_width=64,
    decoder_width=64,
    num_encoder_blocks=(1, 3, 3, 3),
    num_decoder_blocks=(3, 3, 3, 1),
)

MODELS: dict[str, Callable[[], Autoencoder]] = {
    "seedvr2": lambda: SeedVR2(SeedVR2Config()),
    "wan2.1": lambda: Wan(_WAN_2_1),
    "wan2.2": lambda: Wan(_WAN_2_2),
    "flux": lambda: AutoencoderKL(FLUX),
    "h3": lambda: MiniMaxH3(_H3),
    "ltx2.3": lambda: LTX(_LTX_2_3),
    "hunyuan1.5": lambda: HunyuanVideo15(HunyuanVideo15Config()),
    "taesd": lambda: TAESD(_TAESD),
    "taew2.1": lambda: TAEHV(TAEHVConfig(latent_channels=16, patch_size=1, time_stride=4)),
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
