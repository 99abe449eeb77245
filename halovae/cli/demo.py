"""`halovae demo`."""

import importlib.util
import logging
from fractions import Fraction
from pathlib import Path

import torch
from PIL import Image, ImageDraw

from halovae._util.files import atomic_file
from halovae.cli import MISS
from halovae.cli.launch import launch
from halovae.demo import TOY
from halovae.demo.scenes import scenes
from halovae.exporters.export import export
from halovae.io.encoding import encode_file, to_frames
from halovae.io.media import write_clip
from halovae.runtime.vae import load
from halovae.tools.validation.compare import validate
from halovae.tools.validation.pictures import difference_picture, picture

log = logging.getLogger("halovae")

SIZE, FRAMES = (128, 192), 17


def run_demo(out: Path) -> int:
    out = out.absolute()
    bundle, clip, latents, video = (out / name for name in ("bundle", "input.mp4", "latents.safetensors", "output.mp4"))
    export(TOY, bundle, dtype="float32")
    with load(bundle, device="cpu") as vae:
        traits = vae._manifest.traits
        pixels = scenes(1, FRAMES, SIZE, torch.Generator().manual_seed(3), shapes=22)
        write_clip(clip, to_frames(traits, pixels[0]), Fraction(12))
        encode_file(vae, clip, latents)

    log.info("decoding and validating on 2 ranks")
    for command in (
        ["decode", bundle, latents, "-o", video],
        ["validate", bundle, "--checkpoint", TOY, "--input", clip, "--frames", FRAMES],
    ):
        if code := launch([*map(str, command), "--device", "cpu", "--quiet"], 2, "cpu"):
            return code

    report = validate(bundle, checkpoint=TOY, input=clip, frames=FRAMES, device="cpu", tiles=2)  # the ranks' two bands
    assert report is not None
    encoded, decoded = report.comparisons
    if not report.passed or decoded.result is None:
        print(report)
        return MISS
    shown = [x[0, :, FRAMES // 2] for x in (encoded.source, decoded.reference, decoded.result)]
    difference, largest = difference_picture(shown[2], shown[1])
    panels = [*(picture(traits, frame) for frame in shown), difference]
    _write_strip(
        out / "demo.png", panels, ["input", "eager PyTorch", "halovae, 2 bands", f"difference, white = {largest:.0e}"]
    )

    if not can_build():
        log.info("tensorrt-rtx is not installed, so no engines are built")
    else:
        from halovae.engines.build import build

        build(bundle, backend="tensorrt-rtx", max_size=SIZE, gpus=2)
    print(f"wrote {video} and {out / 'demo.png'}")
    return 0


def can_build() -> bool:
    return importlib.util.find_spec("tensorrt_rtx") is not None


def _write_strip(path: Path, panels: list[Image.Image], titles: list[str]) -> None:
    height, width, margin, caption = SIZE[0] * 3 // 2, SIZE[1] * 3 // 2, 8, 24
    strip = Image.new("RGB", (len(panels) * (width + margin) + margin, height + caption + margin), "white")
    for index, (panel, title) in enumerate(zip(panels, titles, strict=True)):
        left = margin + index * (width + margin)
        strip.paste(panel.resize((width, height), Image.Resampling.BICUBIC), (left, caption))
        ImageDraw.Draw(strip).text((left, 4), title, "black", font_size=15)
    with atomic_file(path) as partial:
        strip.save(partial)
