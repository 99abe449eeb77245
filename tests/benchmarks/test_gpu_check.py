"""The check of a GPU: its report, what it needs installed, and that it lets no skip hide."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from conftest import pytest_collection_modifyitems
from cuda_double import simulated_cuda
from gpu_skips import OPTIONAL_PACKAGES
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from benchmarks.gpu_backends import build_engines
from benchmarks.gpu_check import report
from benchmarks.gpu_check.__main__ import tests_command as command_for
from halovae.errors import BackendError

ROOT = Path(__file__).parents[2]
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
        command = [sys.executable, *arguments, "-c", ROOT / "pyproject.toml", "-p", "no:cacheprovider", "-ra", tmp_path]
        finished = subprocess.run(command, capture_output=True, text=True, check=False)
        return finished.returncode, finished.stdout

    check = command_for([], is_quick=False)
    (tmp_path / "test_some.py").write_text(SKIPPING_TESTS)
    code, printed = run(*check)
    assert code == 1 and "1 failed, 1 skipped" in printed
    assert "no_such_backend" in printed and "not applicable: SM75" in printed

    (tmp_path / "test_whole.py").write_text("import pytest\npytest.importorskip('no_such_package')")
    code, printed = run(*check)
    assert code != 0 and "no_such_package" in printed
    code, printed = run("-m", "pytest", "-m", "gpu")
    assert code == 0 and "3 skipped" in printed


@pytest.mark.exhaustive
def test_engines_are_built_in_another_process(tmp_path):
    with pytest.raises(BackendError, match=r"exit code 3: .*has no manifest"):
        build_engines(tmp_path, "tensorrt-rtx", (96, 64), gpus=2, tiles=1)


@pytest.fixture
def a_bare_machine(tmp_path, monkeypatch):
    """In new processes, the optional packages cannot be imported."""
    for name in OPTIONAL_PACKAGES:
        (tmp_path / f"{name}.py").write_text("raise ModuleNotFoundError(f'No module named {__name__}', name=__name__)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")  # some of those packages bring plugins
    monkeypatch.setenv("PYTEST_ADDOPTS", "-p xdist.plugin")


def test_the_gpu_tests_are_collected_on_a_bare_machine(a_bare_machine):
    command = [sys.executable, "-m", "pytest", "-m", "gpu", "--collect-only", "-q"]
    finished = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert finished.returncode == 0 and "needs av" in finished.stdout, finished.stdout[-5000:]
    for file in ("test_real_gpu", "test_first_call", "test_kernels", "test_own_gpus", "test_commands_on_a_gpu"):
        assert f"{file}.py::" in finished.stdout


def test_the_quick_check_at_a_toy_size_on_a_bare_machine(a_bare_machine, tmp_path):
    test = "tests/runtime/cuda/test_devices_and_streams.py::test_stages_are_nvtx_ranges"
    flags = ["--quick", "--models", "toy", "--tests", test, "-o", tmp_path / "report.md"]
    with simulated_cuda(), pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTEST_XDIST_AUTO_NUM_WORKERS", "1")
        code = subprocess.run([sys.executable, "-m", "benchmarks.gpu_check", *flags], cwd=ROOT, check=False).returncode
    text = (tmp_path / "report.md").read_text()
    assert code == 0, text
    patterns = [
        "# halovae on Simulated GPU",
        r"\| toy \| decoder \| 1x4x6 \| float16 \| \d\.\de-0[34] .* pass \|",
        r"\| prologue_kernel \| [\dx]+ \| \d+ \| [\d.]+ \| [\d.]+ \|",
        "1 passed",
    ]
    assert re.search("(?s:.*)".join(patterns), text) and re.search(r"\| convolution \| [\dx]+ by 8x\d+x3x3", text), text


def test_a_report_keeps_what_was_printed_before_a_failure_or_the_deadline(tmp_path):
    written = report.Report(tmp_path / "report.md", seconds=report._SECONDS_TO_STOP + 2)
    written.section("One", [["-c", "print('a row'); 1 / 0"]], header="")
    written.section("Two", [["-uc", "import time; print('begun'); time.sleep(600)"], ["-c", "print('too', 'late')"]])
    text = (tmp_path / "report.md").read_text()
    assert written.failures == 3 and "too late" not in text
    assert re.search(r"a row.*ZeroDivisionError.*\nbegun\n.*was stopped.*did not start", text, re.DOTALL)
