"""The manual's Python examples run as written, and its links lead somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import av
import pytest
import torch
from servers import server_process
from support import error

from halovae.bundle.dtypes import dtype_name
from halovae.tools.validation.metrics import TOLERANCES

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


def test_the_examples_run(tmp_path, monkeypatch):
    assert [page.name for page in PAGES if examples(page)] == ["README.md", "deployment.md", "hosts.md", "python.md"]
    monkeypatch.chdir(tmp_path)
    Path("tour.py").write_text("\n".join(examples(ROOT / "docs/python.md")))
    subprocess.run([sys.executable, "tour.py"], check=True)

    first_request, on_ranks = examples(ROOT / "docs/deployment.md")
    (flags,) = re.findall(r"^halovae serve demo/bundle (.*)", (ROOT / "docs/deployment.md").read_text(), re.MULTILINE)
    with server_process("toy", *flags.split()) as server, pytest.warns(FutureWarning, match="do_scaling"):
        exec(first_request.replace("http://127.0.0.1:8000", server.url), {})
    with av.open("first.mp4") as video:
        assert [(frame.height, frame.width) for frame in video.decode()] == [(64, 96)] * 9

    Path("ranks.py").write_text(on_ranks)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    done = subprocess.run([*torchrun, "--nproc-per-node=2", "ranks.py", "toy"], capture_output=True, text=True)
    assert done.returncode == 0 and "(1, 3, 9, 64, 96)" in done.stdout, done.stderr


def test_the_examples_of_accelerate_run(shared_cache):
    """The README's line takes the pipeline that the other example has made."""
    names = {}
    for example in examples(ROOT / "docs/hosts.md") + examples(ROOT / "README.md"):
        exec(example, names)
    vae = names["pipe"].vae.vae
    after, before = (torch.from_numpy(names[name]) for name in ("after", "before"))
    assert vae.counters.frames_decoded > 1 and error(after, before) < TOLERANCES[dtype_name(vae.dtype)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(",", "").replace(" ", "-") for heading in headings]
