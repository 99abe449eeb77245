"""The manual's Python examples run as written, and its links lead somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


def test_the_examples_run(tmp_path):
    assert [page.name for page in PAGES if examples(page)] == ["deployment.md", "python.md"]
    (tmp_path / "tour.py").write_text(examples(ROOT / "docs/python.md"))
    (tmp_path / "serve.py").write_text(examples(ROOT / "docs/deployment.md"))
    subprocess.run([sys.executable, "tour.py"], cwd=tmp_path, check=True)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    served = subprocess.run(
        [*torchrun, "--nproc-per-node=2", "serve.py", "toy"], cwd=tmp_path, capture_output=True, text=True
    )
    assert served.returncode == 0 and "(1, 3, 9, 64, 96)" in served.stdout, served.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
