"""The manual's Python examples run as written, and its links lead somewhere."""

import ast
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import av
import pytest
import torch
from servers import server_process
from support import error, noise

import halovae
from halovae.bundle.dtypes import dtype_name
from halovae.bundle.metrics import TOLERANCES
from halovae.demo import TOY

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


def test_the_examples_run(tmp_path, monkeypatch):
    with_examples = ["README", "adding-a-family", "deployment", "hosts", "live", "python", "server"]
    assert [page.stem for page in PAGES if examples(page)] == with_examples
    monkeypatch.chdir(tmp_path)
    Path("tour.py").write_text("\n".join(examples(ROOT / "docs/python.md") + examples(ROOT / "docs/live.md")))
    subprocess.run([sys.executable, "tour.py"], check=True)


@pytest.mark.exhaustive
def test_the_examples_of_deployment_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    halovae.export(TOY, "toy", dtype="float32")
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


@pytest.mark.exhaustive
def test_the_readmes_example_runs(shared_cache):
    names = {}
    (example,) = examples(ROOT / "README.md")
    exec(example, names)
    assert names["pixels"].shape == (1, 3, 256, 256) and names["vae"].vae.last_plan.tiles == 4


def test_the_examples_of_accelerate_run(shared_cache):
    names = {}
    for example in examples(ROOT / "docs/hosts.md"):
        exec(example, names)
    vae = names["pipe"].vae.vae
    after, before = (torch.from_numpy(names[name]) for name in ("after", "before"))
    assert vae.counters.frames_decoded > 1 and error(after, before) < TOLERANCES[dtype_name(vae.dtype)]


def test_the_guide_starts_with_a_compiled_module(shared_cache):
    names = {}
    exec(examples(ROOT / "docs/adding-a-family.md")[0], names)
    assert names["fast"].vae.last_plan.tiles == 3


@pytest.mark.exhaustive
def test_the_guides_family_is_a_package_of_its_own(tmp_path, monkeypatch):
    """Only the package's entry point tells halovae of the family. Its bundle then runs here, without the package."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples/sketchvae", "source")
    offline = ["--no-deps", "--no-build-isolation", "--no-index"]
    subprocess.run([sys.executable, "-m", "pip", "install", *offline, "--target=site", "./source"], check=True)
    _, example = examples(ROOT / "docs/adding-a-family.md")
    subprocess.run([sys.executable, "-c", example], env={**os.environ, "PYTHONPATH": "site"}, check=True)
    with halovae.load("sketch") as vae:
        assert vae.info.family == "sketch" and vae.decode(noise(1, 2, 2, 3, 4)).shape == (1, 3, 3, 6, 8)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[,.']", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_troubleshooting_quotes_real_messages():
    nodes = (node for path in ROOT.glob("halovae/**/*.py") for node in ast.walk(ast.parse(path.read_text())))
    strings = "\n".join(node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))
    cells = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE)
    pieces = [piece for quote in re.findall("`(.*?)`", " ".join(cells)) for piece in quote.split("...")]
    assert len(pieces) > 20 and [piece for piece in pieces if piece not in strings] == []


@pytest.mark.parametrize("page", [page for page in PAGES if page.name != "CHANGELOG.md"], ids=lambda page: page.name)
def test_the_source_files_that_a_page_names_exist(page):
    folders = ("halovae", "tests", "benchmarks", "scripts", "examples")
    files = [f"/{path.relative_to(ROOT)}" for folder in folders for path in (ROOT / folder).rglob("*.py")]
    named = set(re.findall(r"`([\w/]+\.py)`", page.read_text())) - {"ranks.py"}  # which the reader is to write
    assert [name for name in named if not any(file.endswith(f"/{name}") for file in files)] == []
