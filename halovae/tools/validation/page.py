"""A validation report as one HTML page that needs nothing else."""

import base64
import io
import math
from collections.abc import Sequence
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING

from PIL import Image

from halovae._util.files import write_atomically
from halovae.bundle.manifest import Manifest
from halovae.tools.validation.pictures import difference_picture, grey_picture, picture

if TYPE_CHECKING:
    from halovae.tools.validation.report import Comparison, Report

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 1100px; margin: 2em auto; padding: 0 1em; color: #1c2330 }
h2 { margin-top: 1.6em } th { text-align: left; padding-right: 2em; font-weight: 500; color: #566 }
.pass { color: #117a3d } .miss { color: #c01c28 } pre { white-space: pre-wrap; background: #f3f4f6; padding: 1em }
.row { display: flex; gap: 12px; margin-top: 1em } figure { margin: 0; flex: 1; min-width: 0 }
img { width: 100%; image-rendering: pixelated } figcaption { color: #566 } svg text { font-size: 12px; fill: #566 }
"""


def write_page(folder: Path, manifest: Manifest, report: "Report") -> None:
    title = f"{escape(manifest.traits.title)} validation"
    sections = "".join(_section(manifest, comparison, report.tolerance) for comparison in report.comparisons)
    page = (
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{title}</title><style>{_STYLE}</style>'
        f"<h1>{title}: {_verdict(report.passed)}</h1>{_table(report.setup)}{sections}</html>"
    )
    write_atomically(folder / "index.html", page.encode())
    write_atomically(folder / "report.json", report.to_json().encode())


def _verdict(passed: bool) -> str:
    return '<span class="pass">pass</span>' if passed else '<span class="miss">miss</span>'


def _table(rows: dict[str, object]) -> str:
    return "<table>" + "".join(f"<tr><th>{escape(k)}<td>{escape(str(v))}" for k, v in rows.items()) + "</table>"


def _section(manifest: Manifest, c: "Comparison", tolerance: float) -> str:
    head = f"<h2>{c.part}: {_verdict(c.passed)}</h2>" + (
        f"<pre>{escape(str(c.diagnosis))}</pre>" if c.diagnosis else ""
    )
    if c.metrics is None or c.result is None:
        return f"{head}<p>The result holds NaN or infinity.</p>"
    m = c.metrics
    worst = m.by_frame.index(max(m.by_frame))
    eager, ours = c.reference[0, :, worst], c.result[0, :, worst]
    if c.part == "decoder" and manifest.traits.pixel_channels == (3, 3):
        shown, what = [picture(manifest.traits, frame) for frame in (eager, ours)], f"frame {worst}, the worst"
    else:
        low, high = float(eager[0].min()), float(eager[0].max())
        shown, what = [grey_picture(frame[0], low, high) for frame in (eager, ours)], f"channel 0 of frame {worst}"
    difference, largest = difference_picture(ours, eager)
    captions = [f"eager PyTorch: {what}", "halovae", f"difference: white is {largest:.1e}"]
    figures = "".join(map(_figure, [*shown, difference], captions))
    line = "row" if manifest.axis == "height" else "column"
    plots = _plot(m.by_frame, (), tolerance, "relative error by frame")
    plots += _plot(m.by_line, m.borders, tolerance, f"relative error by {line}; orange lines are band borders")
    facts: dict[str, object] = {
        "input (frames x height x width)": " x ".join(map(str, c.source.shape[2:])),
        "relative error": f"{m.relative_error:.1e} (tolerance {tolerance:.0e})",
        "largest error": f"{m.largest_error:.1e}",
        "worst frame": f"{m.worst_frame_psnr:.1f} dB",
        "error at band borders": "one band" if m.border_error is None else f"{m.border_error:.1e}",
    }
    return f'{head}{_table(facts)}<div class="row">{figures}</div><div class="row">{plots}</div>'


def _figure(image: Image.Image, caption: str) -> str:
    data = io.BytesIO()
    image.save(data, "PNG")
    source = f"data:image/png;base64,{base64.b64encode(data.getvalue()).decode()}"
    return f'<figure><img src="{source}" alt="{caption}"><figcaption>{caption}</figcaption></figure>'


def _plot(values: Sequence[float], borders: Sequence[int], tolerance: float, caption: str) -> str:
    """On a logarithmic scale that includes the tolerance."""
    left, width, top, height = 44, 486, 8, 150
    levels = [math.log10(max(value, 1e-9)) for value in (*values, tolerance)]
    low, high = math.floor(min(levels)), math.floor(max(levels)) + 1

    def x(position: float) -> float:
        return left + width * position / len(values)

    def y(level: float) -> float:
        return top + height * (high - level) / (high - low)

    def line(x1: float, y1: float, x2: float, y2: float, style: str) -> str:
        return f'<path d="M{x1:.1f} {y1:.1f}L{x2:.1f} {y2:.1f}" {style}/>'

    marks = [line(left, y(n), left + width, y(n), 'stroke="#dde"') for n in range(low, high + 1)]
    marks += [f'<text x="0" y="{y(n) + 4:.1f}">1e{n}</text>' for n in range(low, high + 1)]
    marks += [line(x(border), top, x(border), top + height, 'stroke="#e8871e"') for border in borders]
    marks.append(line(left, y(levels[-1]), left + width, y(levels[-1]), 'stroke="#c01c28" stroke-dasharray="5 4"'))
    marks.append(f'<text x="{left + 4}" y="{y(levels[-1]) - 4:.1f}">tolerance</text>')
    marks.append(f'<text x="{left}" y="176">0</text><text x="530" y="176" text-anchor="end">{len(values) - 1}</text>')
    steps = " ".join(f"{x(i + side):.1f},{y(level):.1f}" for i, level in enumerate(levels[:-1]) for side in (0, 1))
    marks.append(f'<polyline points="{steps}" fill="none" stroke="#1c5fc0" stroke-width="1.5"/>')
    svg = f'<svg viewBox="0 0 534 180" role="img">{"".join(marks)}</svg>'
    return f"<figure>{svg}<figcaption>{caption}</figcaption></figure>"
