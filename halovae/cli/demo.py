"""`halovae demo`: takes the toy model through export, two ranks, validation and, where it can, an engine build."""

import importlib.util
import logging
from fractions import Fraction
from pathlib import Path

import torch
from PIL import Image, ImageDraw

import halovae
from halovae._util.files import check_replaceable, output_file, record_own_files, sha256, visible_names
from halovae.bundle.traits import Traits
from halovae.cli.exits import VALIDATION_MISSED, print_result
from halovae.demo import TOY
from halovae.demo.scenes import scenes
from halovae.io.decoding import decode_file
from halovae.io.encoding import encode_file
from halovae.io.media import write_clip
from halovae.io.pixels import to_frames
from halovae.runtime.backends.names import TENSORRT_MODULES, TENSORRT_RTX
from halovae.tools.validation.page import difference_picture, picture
from halovae.tools.validation.report import Report

log = logging.getLogger("halovae")

SIZE = (128, 192)
FRAMES = 17
_RANKS = 2
_MARGIN, _TITLE_HEIGHT = 8, 24  # pixels of the picture
_FILES = {"latents.safetensors", "input.mp4", "output.mp4", "demo.png"}  # that it writes beside the bundle


def run_demo(out: Path) -> int:
    out = out.absolute()
    check_replaceable(out, visible_names(out) & _FILES)
    halovae.export(TOY, out / "bundle", dtype="float32")
    try:
        return _run_the_bundle(out)
    finally:
        record_own_files(out, [(name, sha256(out / name)) for name in visible_names(out) & _FILES])


def _run_the_bundle(out: Path) -> int:
    bundle, latents = out / "bundle", out / "latents.safetensors"
    source, decoded = out / "input.mp4", out / "output.mp4"
    with halovae.load(bundle, device="cpu", gpus=_RANKS) as vae:
        pixels = scenes(1, FRAMES, SIZE, torch.Generator().manual_seed(3), shapes=22)
        write_clip(source, to_frames(vae.info.traits, pixels[0]), Fraction(12))
        encode_file(vae, source, latents)
        decode_file(vae, latents, decoded)

    report = halovae.validate(bundle, checkpoint=TOY, input=source, frames=FRAMES, device="cpu", gpus=_RANKS)
    assert report is not None
    print_result(report)
    if not report.passed:
        return VALIDATION_MISSED
    _write_picture(out / "demo.png", vae.info.traits, report)

    if can_build():
        halovae.build(bundle, backend=TENSORRT_RTX, max_size=SIZE, gpus=_RANKS)
    else:
        log.info("tensorrt-rtx is not installed, so no engines are built")
    print_result(f"wrote {decoded} and {out / 'demo.png'}")
    return 0


def can_build() -> bool:
    return importlib.util.find_spec(TENSORRT_MODULES[TENSORRT_RTX]) is not None


def _write_picture(path: Path, traits: Traits, report: Report) -> None:
    """Draws the middle frame as panels side by side, each under its title."""
    encoder, decoder = report.comparisons
    assert decoder.result is not None
    source, eager, ours = (clip[0, :, FRAMES // 2] for clip in (encoder.source, decoder.reference, decoder.result))
    difference, largest = difference_picture(ours, eager)
    panels = {
        "input": picture(traits, source),
        "eager PyTorch": picture(traits, eager),
        f"halovae, {_RANKS} bands": picture(traits, ours),
        f"difference, white = {largest:.0e}": difference,
    }
    height, width = (side * 3 // 2 for side in SIZE)
    strip = Image.new("RGB", (len(panels) * (width + _MARGIN) + _MARGIN, _TITLE_HEIGHT + height + _MARGIN), "white")
    for index, (title, panel) in enumerate(panels.items()):
        left = _MARGIN + index * (width + _MARGIN)
        strip.paste(panel.resize((width, height), Image.Resampling.BICUBIC), (left, _TITLE_HEIGHT))
        ImageDraw.Draw(strip).text((left, 4), title, "black", font_size=15)
    with output_file(path) as partial:
        strip.save(partial, "PNG")
