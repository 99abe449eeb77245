"""A validation report as one self-contained HTML page, and its pictures. The markup is in page.html.jinja."""

import base64
import io
import math
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import jinja2
from PIL import Image
from torch import Tensor

from halovae._util.files import output_file, writing
from halovae.bundle.manifest import Axis
from halovae.bundle.traits import Traits
from halovae.errors import OutputError
from halovae.io.pixels import to_frames
from halovae.tools.validation.report import Comparison, Report

_PLOT_AREA = SimpleNamespace(left=44, top=8, right=530, bottom=158)  # in SVG units, where y grows downwards
_SMALLEST_PLOTTED_ERROR = 1e-9  # a logarithmic scale has no zero


def check_destination(folder: Path) -> None:
    """Refuses to replace a file that is not an earlier report's."""
    for path in (folder / "index.html", folder / "report.json"):
        with writing(path):
            if path.is_file() and b"checkpoint_sha256" not in path.read_bytes():
                raise OutputError(f"{path} is not a report of halovae's; move it, or choose another folder")


def write_page(folder: Path, traits: Traits, axis: Axis, report: Report) -> None:
    """Writes index.html and report.json into `folder`. The report's errors by line run along `axis`."""
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["png_base64"] = _png_base64
    page = environment.get_template("page.html.jinja").render(
        title=traits.title,
        report=report,
        sections=[(comparison, _illustrate(traits, comparison)) for comparison in report.comparisons],
        line_name="row" if axis == "height" else "column",
        area=_PLOT_AREA,
    )
    for name, text in (("index.html", page.lstrip()), ("report.json", report.to_json())):
        with output_file(folder / name) as partial:
            partial.write_bytes(text.encode())


def _png_base64(image: Image.Image) -> str:
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return base64.b64encode(buffer.getvalue()).decode()


def _illustrate(traits: Traits, comparison: Comparison) -> dict[str, Any] | None:
    """Returns three pictures of the worst frame and two plots, or None if the result was not finite."""
    metrics = comparison.metrics
    if metrics is None or comparison.result is None:
        return None
    worst_frame = metrics.by_frame.index(max(metrics.by_frame))
    reference = comparison.reference[0, :, worst_frame]  # (C, H, W)
    result = comparison.result[0, :, worst_frame]

    in_colour = comparison.part == "decoder" and traits.pixel_channels[1] == 3
    if in_colour:
        reference_picture = picture(traits, reference)
        result_picture = picture(traits, result)
    else:
        black, white = float(reference[0].min()), float(reference[0].max())
        reference_picture = grey_picture(reference[0], black, white)
        result_picture = grey_picture(result[0], black, white)
    difference, largest_difference = difference_picture(result, reference)
    return {
        "worst_frame": worst_frame,
        "in_colour": in_colour,  # if not, the pictures show channel 0
        "reference": reference_picture,
        "result": result_picture,
        "difference": difference,
        "largest_difference": largest_difference,
        "by_frame": _plot(metrics.by_frame, comparison.tolerance, borders=[]),
        "by_line": _plot(metrics.by_line, comparison.tolerance, borders=metrics.borders),
    }


def _plot(errors: Sequence[float], tolerance: float, borders: Sequence[int]) -> dict[str, Any]:
    """Lays the errors out from left to right, on a logarithmic scale that includes the tolerance."""
    exponents = [math.log10(max(error, _SMALLEST_PLOTTED_ERROR)) for error in errors]
    tolerance_exponent = math.log10(tolerance)
    lowest = math.floor(min(tolerance_exponent, *exponents))
    highest = math.floor(max(tolerance_exponent, *exponents)) + 1
    width = _PLOT_AREA.right - _PLOT_AREA.left
    height = _PLOT_AREA.bottom - _PLOT_AREA.top

    def x(index: int) -> float:
        return round(_PLOT_AREA.left + width * index / len(errors), 1)

    def y(exponent: float) -> float:
        return round(_PLOT_AREA.top + height * (highest - exponent) / (highest - lowest), 1)

    return {
        "steps": [(x(index), x(index + 1), y(exponent)) for index, exponent in enumerate(exponents)],  # level stretches
        "gridlines": {exponent: y(exponent) for exponent in range(lowest, highest + 1)},  # at the powers of ten
        "border_xs": [x(border) for border in borders],
        "tolerance_y": y(tolerance_exponent),
    }


def picture(traits: Traits, pixels: Tensor) -> Image.Image:
    """Returns one (3, H, W) frame of the VAE's pixels in colour."""
    (rgb,) = to_frames(traits, pixels.unsqueeze(1))
    return Image.fromarray((rgb * 255).round().astype("uint8"))


def grey_picture(values: Tensor, low: float, high: float) -> Image.Image:
    """Returns (H, W) values in grey, with `low` as black and `high` as white."""
    span = max(high - low, 1e-30)  # a flat picture must not divide by zero
    brightness = ((values - low) / span).clamp(0, 1)
    return Image.fromarray((brightness * 255).round().byte().numpy())


def difference_picture(result: Tensor, reference: Tensor) -> tuple[Image.Image, float]:
    """Returns a picture of each pixel's largest difference over the channels, and the value that it shows as white."""
    difference = (result - reference).abs().amax(dim=0)  # (C, H, W) -> (H, W)
    largest = float(difference.max())
    return grey_picture(difference, 0, largest), largest
