"""`halovae demo`: takes the toy model through export, two ranks, validation and, where it can, an engine build."""

import importlib.util
import logging
from fractions import Fraction
from pathlib import Path

import torch

import halovae
from halovae._util.files import check_replaceable, record_own_files, sha256, visible_names
from halovae.bundle.traits import Traits
from halovae.cli.exits import VALIDATION_MISSED, print_result
from halovae.cli.launch import launch
from halovae.demo import TOY
from halovae.demo.scenes import scenes
from halovae.demo.strip import write_strip
from halovae.io.encoding import encode_file
from halovae.io.media import write_clip
from halovae.io.pixels import to_frames
from halovae.runtime.backends.names import TENSORRT_MODULES, TENSORRT_RTX
from halovae.tools.validation.pictures import difference_picture, picture
from halovae.tools.validation.report import Report

log = logging.getLogger("halovae")

SIZE = (128, 192)
FRAMES = 17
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
    with halovae.load(bundle, device="cpu") as vae:
        pixels = scenes(1, FRAMES, SIZE, torch.Generator().manual_seed(3), shapes=22)
        write_clip(source, to_frames(vae.info.traits, pixels[0]), Fraction(12))
        encode_file(vae, source, latents)

    log.info("decoding and validating on 2 ranks")
    decode = ["decode", bundle, latents, "-o", decoded]
    validate = ["validate", bundle, "--checkpoint", TOY, "--input", source, "--frames", FRAMES]
    for words in (decode, validate):
        exit_code = launch([*map(str, words), "--device", "cpu", "--quiet"], ranks=2)
        if exit_code != 0:
            return exit_code

    # The picture needs the tensors, so validate again in this process, on the same two bands.
    report = halovae.validate(bundle, checkpoint=TOY, input=source, frames=FRAMES, device="cpu", tiles=2)
    assert report is not None
    if not report.passed:
        print_result(report)
        return VALIDATION_MISSED
    _write_picture(out / "demo.png", vae.info.traits, report)

    if can_build():
        halovae.build(bundle, backend=TENSORRT_RTX, max_size=SIZE, gpus=2)
    else:
        log.info("tensorrt-rtx is not installed, so no engines are built")
    print_result(f"wrote {decoded} and {out / 'demo.png'}")
    return 0


def can_build() -> bool:
    return importlib.util.find_spec(TENSORRT_MODULES[TENSORRT_RTX]) is not None


def _write_picture(path: Path, traits: Traits, report: Report) -> None:
    encoder, decoder = report.comparisons
    assert decoder.result is not None
    source, eager, ours = (clip[0, :, FRAMES // 2] for clip in (encoder.source, decoder.reference, decoder.result))
    difference, largest = difference_picture(ours, eager)
    panels = {
        "input": picture(traits, source),
        "eager PyTorch": picture(traits, eager),
        "halovae, 2 bands": picture(traits, ours),
        f"difference, white = {largest:.0e}": difference,
    }
    write_strip(path, panels, panel_size=(SIZE[0] * 3 // 2, SIZE[1] * 3 // 2))
