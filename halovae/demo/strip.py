"""Draws the demo's picture: panels side by side, each under its title."""

from collections.abc import Mapping
from pathlib import Path

from PIL import Image, ImageDraw

from halovae._util.files import output_file

_MARGIN = 8  # pixels
_TITLE_HEIGHT = 24


def write_strip(path: Path, panels: Mapping[str, Image.Image], panel_size: tuple[int, int]) -> None:
    height, width = panel_size
    strip = Image.new("RGB", (len(panels) * (width + _MARGIN) + _MARGIN, _TITLE_HEIGHT + height + _MARGIN), "white")
    for index, (title, panel) in enumerate(panels.items()):
        left = _MARGIN + index * (width + _MARGIN)
        strip.paste(panel.resize((width, height), Image.Resampling.BICUBIC), (left, _TITLE_HEIGHT))
        ImageDraw.Draw(strip).text((left, 4), title, "black", font_size=15)
    with output_file(path) as partial:
        strip.save(partial)
