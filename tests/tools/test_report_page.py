"""The HTML page of a validation report, made from a report that needs no bundle."""

from html.parser import HTMLParser
from types import SimpleNamespace

import pytest
from support import noise

from halovae.bundle.metrics import measure
from halovae.bundle.traits import Traits
from halovae.tools.validation.page import write_page

MARKUP = '<script>alert("a & b")</script>'


class Page(HTMLParser):
    """The tags and the text of a page, as a browser would part them."""

    def __init__(self, path):
        super().__init__()
        self.tags = []
        self.text = ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


def make_page(folder, part="decoder", users_text="plain", finite=True):
    traits = Traits(title=users_text, latent_channels=4, stride=8, time_stride=4, half="float16", space=None)
    reference = noise(1, 3 if part == "decoder" else 8, 2, 6, 4)
    result = reference.clone()
    result[:, :, 1] += 0.01
    comparison = SimpleNamespace(
        part=part,
        source=reference,
        reference=reference,
        result=result if finite else None,
        metrics=measure(traits, part, result, reference, dim=3, borders=[3]) if finite else None,
        dtype="float32",
        tolerance=1e-4,
        passed=False,
        diagnosis=f"diagnosis {users_text}",
    )
    report = SimpleNamespace(
        setup={f"key {users_text}": f"value {users_text}"},
        comparisons=[comparison],
        passed=False,
        to_json=lambda: "{}",
    )
    write_page(folder, traits, "height", report)
    assert (folder / "report.json").read_text() == "{}"
    return Page(folder / "index.html")


@pytest.mark.parametrize(("part", "caption"), [("decoder", "frame 1, the worst"), ("encoder", "channel 0 of frame 1")])
def test_a_part_gets_its_numbers_three_pictures_and_two_plots(tmp_path, part, caption):
    page = make_page(tmp_path, part)
    assert (page.tags.count("img"), page.tags.count("polyline")) == (3, 2)
    for text in (
        f"{part}: miss",
        "2 x 6 x 4",
        "(tolerance 1e-04 for float32)",
        caption,
        "white is 1.0e-02",
        "error by row",
    ):
        assert text in page.text


def test_a_result_that_is_not_finite_gets_no_pictures(tmp_path):
    page = make_page(tmp_path, finite=False)
    assert "NaN or infinity" in page.text and "img" not in page.tags


def test_users_text_stays_text(tmp_path):
    page = make_page(tmp_path, users_text=MARKUP)
    assert "script" not in page.tags
    for text in (f"{MARKUP} validation", f"key {MARKUP}", f"value {MARKUP}", f"diagnosis {MARKUP}"):
        assert text in page.text
