"""`make gpu-check`: what it installs, what it expects to run, and that it lets no skip hide."""

import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from conftest import pytest_collection_modifyitems
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from halovae.errors import BackendError
from scripts import gpu_check
from scripts.gpu_backends import build_engines

ROOT = Path(__file__).parent.parent
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]


def packages_of(extra):
    """Returns each package that an extra installs, with the package's own extras."""
    packages = {}
    for requirement in map(Requirement, EXTRAS[extra]):
        if requirement.name != "halovae":
            packages[requirement.name] = requirement.extras
            continue
        for inner in requirement.extras:
            packages |= packages_of(inner)
    return packages


def test_no_extra_has_both_onnxruntimes():
    assert not [extra for extra in EXTRAS if {"onnxruntime", "onnxruntime-gpu"} <= packages_of(extra).keys()]


def test_onnxruntime_gpu_brings_its_libraries():
    assert packages_of("onnxruntime-gpu") == {"onnxruntime-gpu": {"cuda", "cudnn"}}


@pytest.mark.skipif(shutil.which("make") is None, reason="needs make")
@pytest.mark.parametrize(
    ("cuda", "backends"),
    [
        ("13", {"tensorrt", "tensorrt-rtx", "onnxruntime-gpu"}),
        ("12", {"tensorrt-cu12", "tensorrt-rtx-cu12", "onnxruntime"}),
    ],
)
def test_its_environment_has_every_backend_at_a_pinned_version(cuda, backends):
    make = ["make", "--dry-run", "--always-make", "gpu-check", f"CUDA={cuda}"]
    commands = subprocess.run(make, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert set(re.findall(r"\.venv[\w-]*", commands)) == {f".venv-cu{cuda}"}
    assert ("/whl/cu12" in commands) == (cuda == "12")
    (extra,) = re.findall(r"'\.\[(.*)\]'", commands)
    installed = packages_of(extra).keys()
    assert {name for name in installed if name.startswith(("tensorrt", "onnxruntime"))} == backends
    pinned = re.findall(r"^(\S+)==", (ROOT / "constraints.txt").read_text(), re.MULTILINE)
    assert installed <= set(map(canonicalize_name, pinned))


@pytest.mark.parametrize(
    ("capability", "cuda", "backend", "dtype", "reason"),
    [
        ((8, 9), "13.0", "tensorrt-rtx", "bfloat16", None),
        ((9, 0), "13.0", "tensorrt", "float16", None),
        ((9, 0), "13.0", "tensorrt-rtx", "float16", "TensorRT-RTX has no target for SM90"),
        ((10, 0), "13.0", "tensorrt-rtx", "float16", "TensorRT-RTX has no target for SM100"),
        ((7, 5), "13.0", "tensorrt-rtx", "float16", None),
        ((7, 5), "13.0", "torch", "bfloat16", "SM75 has no bfloat16"),
        ((7, 0), "12.6", "tensorrt", "float16", "TensorRT needs SM75 or later, and this is SM70"),
        ((8, 9), "13.0", "onnxruntime", "float32", None),
        ((8, 9), "12.6", "onnxruntime", "float32", "onnxruntime-gpu is built for CUDA 13, and this torch for CUDA 12"),
    ],
)
def test_what_applies_to_a_gpu(monkeypatch, capability, cuda, backend, dtype, reason):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    skips, callspec = [], SimpleNamespace(params={"backend": backend, "dtype": dtype})
    item = SimpleNamespace(get_closest_marker=lambda _: True, add_marker=skips.append, callspec=callspec)
    pytest_collection_modifyitems([item])
    assert [skip.kwargs["reason"] for skip in skips] == ([] if reason is None else [f"not applicable: {reason}"])


SKIPPING_TESTS = """
import pytest

@pytest.mark.gpu
def test_lacks_its_backend():
    pytest.importorskip("no_such_backend")

@pytest.mark.gpu
@pytest.mark.skip(reason="not applicable: SM75 has no bfloat16")
def test_does_not_apply():
    pass
"""


def test_a_skip_fails_the_check_but_not_plain_pytest(tmp_path):
    def run(*arguments):
        command = [sys.executable, *arguments, "-c", ROOT / "pyproject.toml", "-p", "no:cacheprovider", tmp_path]
        finished = subprocess.run(command, capture_output=True, text=True, check=False)
        return finished.returncode, finished.stdout

    (check,) = [shlex.split(step) for step in gpu_check.CHECKS if "pytest" in step]
    (tmp_path / "test_some.py").write_text(SKIPPING_TESTS)
    code, printed = run(*check)
    assert code == 1 and "1 failed, 1 skipped" in printed
    assert "no_such_backend" in printed and "not applicable: SM75" in printed

    (tmp_path / "test_whole.py").write_text("import pytest\npytest.importorskip('no_such_package')")
    code, printed = run(*check)
    assert code != 0 and "no_such_package" in printed
    code, printed = run("-m", "pytest", "-m", "gpu")
    assert code == 0 and "3 skipped" in printed


def test_engines_are_built_in_another_process(tmp_path):
    with pytest.raises(BackendError, match=r"exit code 3: .*has no manifest"):
        build_engines(tmp_path, "tensorrt-rtx", (96, 64), gpus=2, tiles=1)
