"""What can be asked of a backend without opening it: whether it is ready, and how its memory is counted."""

import sys
from types import SimpleNamespace

import pytest
import torch

from halovae.bundle.folder import Bundle
from halovae.errors import BackendError, InputError
from halovae.runtime.backends import choice
from halovae.runtime.backends.base import require
from halovae.runtime.backends.names import BACKEND_NAMES
from halovae.tools import doctor

CPU_AND_CUDA = [torch.device("cpu"), torch.device("cuda", 0)]


def test_the_names_and_the_classes_agree():
    assert set(choice.BACKENDS) == set(choice._FASTEST_FIRST["cuda"]) == set(BACKEND_NAMES)


def test_a_footprint_needs_no_installed_backend(bundle, monkeypatch):
    for module in ("tensorrt", "tensorrt_rtx", "triton", "onnxruntime"):
        monkeypatch.setitem(sys.modules, module, None)
    opened = Bundle(bundle)
    assert {name: type(choice.offline_backend(name, opened, "decoder")[0]).__name__ for name in BACKEND_NAMES} == {
        "tensorrt": "Footprint",
        "tensorrt-rtx": "Footprint",
        "triton": "FusedFootprint",
        "onnxruntime": "Footprint",
        "torch": "SharedWeights",
    }
    with pytest.raises(InputError, match="unknown backend 'jax'"):
        choice.offline_backend("jax", opened, "decoder")


def test_what_doctor_says_beside_a_gpu(monkeypatch):
    monkeypatch.setattr("onnxruntime.get_available_providers", lambda: ["CPUExecutionProvider"])
    monkeypatch.setitem(sys.modules, "tensorrt", SimpleNamespace())
    assert doctor._backend_state("torch", CPU_AND_CUDA) == "ready on cpu and cuda"
    assert doctor._backend_state("tensorrt", CPU_AND_CUDA).startswith("ready on cuda, once `halovae build`")
    state = doctor._backend_state("onnxruntime", CPU_AND_CUDA)
    assert state.startswith("ready on cpu; not on cuda") and state.endswith("install onnxruntime-gpu")


def test_a_folder_with_a_backends_name_is_not_that_backend(tmp_path, monkeypatch):
    (tmp_path / "not_installed").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(BackendError, match=r"only a plain folder.*\[tensorrt\] extra"):
        require("not_installed", extra="tensorrt")


def test_doctor_notices_both_onnxruntime_packages(monkeypatch):
    installed = [SimpleNamespace(name="onnxruntime"), SimpleNamespace(name=None)]
    monkeypatch.setattr(doctor.metadata, "distributions", lambda: installed)
    assert "conflict" not in doctor._host_facts()
    installed.append(SimpleNamespace(name="onnxruntime_gpu"))
    assert "overwrite each other" in doctor._host_facts()["conflict"]
