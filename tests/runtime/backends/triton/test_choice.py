"""When the triton backend is taken, and what is said when it is not."""

import logging
import shutil
import sys

import pytest
import torch
import triton
from support import DATA, slow

import halovae
from halovae.bundle.folder import Bundle
from halovae.bundle.operators import Epilogue
from halovae.cli import main
from halovae.errors import BackendError
from halovae.runtime.backends import choice
from halovae.runtime.backends.triton import stage
from halovae.runtime.backends.triton.backend import require_triton

pytestmark = pytest.mark.usefixtures("interpreter")

REAL_EPILOGUE = stage.LAUNCHERS[Epilogue]
TILED_AND_JOINED = ("TiledFilter", "EpilogueEdges", "EpilogueAndPrologue")


@pytest.fixture
def as_on_a_gpu(monkeypatch, caplog):
    """The CPU takes a GPU's order of preference. No bundle here has engines."""
    monkeypatch.setitem(choice._FASTEST_FIRST, "cpu", choice._FASTEST_FIRST["cuda"])
    caplog.set_level(logging.INFO, "halovae")


def drops_a_pixel(operator, launch):
    REAL_EPILOGUE(operator, launch)
    launch.outputs["y"][-1, :, -1, -1] = 0


def leaves_moments_unwritten(operator, launch):
    REAL_EPILOGUE(operator, launch)
    launch.outputs["moments"][1, 0, 0] = torch.nan


def does_not_compile(operator, launch):
    raise RuntimeError("in kernel ...") from OSError("Failed to find C compiler")


def test_triton_comes_after_engines_and_before_torch(as_on_a_gpu, bundle, caplog):
    assert halovae.load(bundle).backend == "triton"
    assert "passing over tensorrt-rtx" in caplog.text
    assert halovae.load(bundle, compile=True).backend == "torch"


@pytest.mark.parametrize(
    ("launcher", "reason"),
    [(drops_a_pixel, "is off by"), (leaves_moments_unwritten, "is off by inf"), (does_not_compile, "C compiler")],
)
def test_a_kernel_that_fails_the_check(as_on_a_gpu, exported, monkeypatch, caplog, launcher, reason):
    monkeypatch.setitem(stage.LAUNCHERS, Epilogue, launcher)
    assert halovae.load(exported("float16")).backend == "torch"
    (warning,) = (record.getMessage() for record in caplog.records if record.levelno == logging.WARNING)
    assert warning.startswith("passing over triton: the Epilogue kernel") and reason in warning
    with pytest.raises(BackendError, match=reason):
        halovae.load(exported("float16"), backend="triton")
    assert main(["bench", str(exported("float16")), "--backend", "triton"]) == 4


@pytest.mark.parametrize(
    ("name", "kernels"),
    [
        slow("seedvr2", {"Prologue", "Epilogue", *TILED_AND_JOINED}),
        slow("wan2.2", {"Prologue", "Epilogue", "Rearrange", "ShortcutEpilogue", *TILED_AND_JOINED}),
        ("flux", {"Prologue", "Epilogue", *TILED_AND_JOINED}),
        slow("h3", {"Prologue", "Epilogue", "Rearrange", "AddNorm", "Rotary", "Gate", "EpilogueAndPrologue"}),
    ],
)
def test_released_architectures_pass_the_check_of_each_kernel_that_they_use(hollow, name, kernels):
    backend = choice.open_backend("triton", hollow(name), torch.device("cpu"), compile=False, cuda_graphs=False)
    assert backend.kernel_errors.keys() == kernels | {"result"}


def test_format_1_keeps_its_backend(as_on_a_gpu, tmp_path, caplog):
    shutil.unpack_archive(DATA / "format1/bundle.tar.xz", tmp_path, filter="data")
    assert halovae.load(tmp_path).backend == "torch"
    assert "a new export is faster" in caplog.text
    with pytest.raises(BackendError, match=r"format 1.*`halovae export"):
        halovae.load(tmp_path, backend="triton")
    with pytest.raises(BackendError, match=r"format 1.*`halovae export"):
        choice.offline_backend("triton", Bundle(tmp_path), "decoder")


def test_a_cpu_never_takes_the_interpreter_by_itself(bundle):
    assert halovae.load(bundle).backend == "onnxruntime"


def test_a_cpu_needs_the_interpreter_and_a_gpu_must_not_have_it(bundle, monkeypatch):
    with pytest.raises(BackendError, match="TRITON_INTERPRET is set"):
        require_triton(torch.device("cuda"))
    monkeypatch.setattr(type(triton.knobs.runtime), "interpret", False)
    with pytest.raises(BackendError, match=r"needs a CUDA device.*TRITON_INTERPRET=1"):
        halovae.load(bundle, backend="triton")


def test_a_triton_that_is_missing_or_too_old(as_on_a_gpu, bundle, monkeypatch, caplog):
    monkeypatch.setattr("triton.__version__", "3.5.1")
    assert halovae.load(bundle).backend == "torch" and "3.6 or later is needed, found 3.5.1" in caplog.text
    monkeypatch.setitem(sys.modules, "triton", None)
    assert halovae.load(bundle).backend == "torch" and "cannot import triton" in caplog.text


@pytest.mark.exhaustive
def test_doctor_shows_the_check(capsys, monkeypatch):
    assert main(["doctor", "-q"]) == 0
    assert "its kernels match their definitions (" in capsys.readouterr().out
    monkeypatch.setitem(stage.LAUNCHERS, Epilogue, drops_a_pixel)
    assert main(["doctor", "-q"]) == 0
    assert "triton        no: the Epilogue kernel is off by" in capsys.readouterr().out


@pytest.mark.parametrize("version", ["3.6.0.post25", "3.7.0+rocm7.2.0.git1a2b3c4d"])
def test_the_tritons_of_windows_and_rocm_are_taken(as_on_a_gpu, bundle, monkeypatch, version):
    monkeypatch.setattr("triton.__version__", version)
    assert halovae.load(bundle).backend == "triton"
