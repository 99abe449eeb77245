"""A file of torch's that names classes beside its weights opens, and nothing that it names is imported or run."""

import argparse
import collections
import contextlib
import fractions
import pathlib
import sys
import tarfile
import types

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import TINY, Trap

from halovae.errors import CheckpointError
from halovae.models import load_model
from halovae.models.checkpoints.readers import read_checkpoint

both_formats = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])
WEIGHTS = {"a.weight": torch.arange(6.0).view(2, 3).t(), "a.bias": torch.tensor([0.5, 2.0], dtype=torch.bfloat16)}


def save(content, path, zipped, **options):
    torch.save(content, path, _use_new_zipfile_serialization=zipped, **options)
    return path


def assert_holds_weights(path, prefix="state_dict."):
    tensors = read_checkpoint(path).tensors
    for key, tensor in WEIGHTS.items():
        assert type(tensors[prefix + key]) is torch.Tensor and tensors[prefix + key].dtype == tensor.dtype
        assert torch.equal(tensors[prefix + key], tensor)


@pytest.fixture
def trainer(tmp_path, monkeypatch):
    """A module that a file may name. It could be imported from `tmp_path` too, and would then leave a mark."""
    (tmp_path / "some_trainer.py").write_text(f"open({str(tmp_path / 'imported')!r}, 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    module = types.ModuleType("some_trainer")
    for name, base in {"EarlyStopping": object, "AttributeDict": dict, "History": list}.items():
        setattr(module, name, type(name, (base,), {"__module__": "some_trainer"}))
    monkeypatch.setitem(sys.modules, "some_trainer", module)
    return module


@both_formats
@pytest.mark.parametrize("protocol", [2, 4])
def test_a_trainers_classes_are_neither_imported_nor_in_the_way(model, trainer, tmp_path, zipped, protocol):
    callback = trainer.EarlyStopping()
    callback.best = torch.tensor(0.25)
    content = {
        "state_dict": collections.OrderedDict(load_file(TINY)),
        "callbacks": {trainer.EarlyStopping: {"wait": 2}, callback: callback},
        "hyper_parameters": trainer.AttributeDict(rate=np.float64(1e-4), root=pathlib.PurePath("runs"), tags={"a"}),
        "history": trainer.History([fractions.Fraction(1, 3), np.arange(3), collections.deque([1]), b"\xff"]),
        "arguments": argparse.Namespace(device=torch.device("cpu"), dtype=torch.float16),
        "optimizer_states": [{"state": {0: {"exp_avg": torch.ones(2)}}}],
        "counts": collections.defaultdict(int, steps=3),
    }
    path = save(content, tmp_path / "anime.vae.pt", zipped, pickle_protocol=protocol)
    del sys.modules["some_trainer"]
    assert load_model(path, config={"groups": 4}).fingerprint() == model.fingerprint()
    assert "some_trainer" not in sys.modules and not (tmp_path / "imported").exists()


class Evaluated:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return eval, (f"open({str(self.path)!r}, 'w')",)


class SetAsState(Evaluated):
    """Names its function as the one that sets an object's state."""

    def __reduce__(self):
        return str, (str(self.path),), "w", None, None, open


class RebuiltAsTensor(Evaluated):
    """Hands its function to one of torch's own, which calls it."""

    def __reduce__(self):
        return torch._tensor._rebuild_from_type_v2, (open, torch.Tensor, (str(self.path), "w"), {})


@both_formats
@pytest.mark.parametrize("payload", [Trap, Evaluated, SetAsState, RebuiltAsTensor])
def test_a_payload_does_not_run(tmp_path, zipped, payload):
    mark = tmp_path / "sprung"
    path = save({"extra": payload(mark), "state_dict": WEIGHTS}, tmp_path / "last.ckpt", zipped)
    assert_holds_weights(path)
    assert not mark.exists()
    with contextlib.suppress(AttributeError):  # one payload gives torch a file where it expects a tensor
        torch.load(path, weights_only=False)
    assert mark.exists()  # so the payload is a real one


@both_formats
def test_weights_that_are_parameters_in_a_trainers_own_dictionary(trainer, tmp_path, zipped):
    parameters = trainer.AttributeDict({key: torch.nn.Parameter(tensor) for key, tensor in WEIGHTS.items()})
    assert_holds_weights(save({"model": parameters}, tmp_path / "last.ckpt", zipped), prefix="model.")


@both_formats
def test_a_pickle_with_the_suffix_of_safetensors(tmp_path, zipped):
    content = {"state_dict": WEIGHTS, "arguments": argparse.Namespace()}
    assert_holds_weights(save(content, tmp_path / "vae.ckpt", zipped).rename(tmp_path / "vae.safetensors"))


@both_formats
@pytest.mark.parametrize("wrap", [lambda module: module, lambda module: {"model": module, "step": torch.ones(())}])
def test_a_whole_module_is_refused(tmp_path, zipped, wrap):
    path = save(wrap(torch.nn.Conv2d(1, 1, 1)), tmp_path / "module.pt", zipped)
    with pytest.raises(CheckpointError, match=r"whole module \(torch.nn.modules.conv.Conv2d\).*state_dict\(\)"):
        read_checkpoint(path)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_archives_that_torch_would_open_without_the_unpickler_are_refused(tmp_path):
    torch.jit.trace(torch.nn.Linear(1, 1), torch.ones(1)).save(tmp_path / "script.pt")
    with pytest.raises(CheckpointError, match="is a TorchScript program"):
        read_checkpoint(tmp_path / "script.pt")
    with tarfile.open(tmp_path / "ancient.pt", "w") as archive:
        archive.addfile(tarfile.TarInfo("storages"))
    with pytest.raises(CheckpointError, match=r"legacy \.tar format"):
        read_checkpoint(tmp_path / "ancient.pt")


def test_numpys_file_is_no_checkpoint(tmp_path):
    np.savez(tmp_path / "weights.npz", weight=np.ones(2))
    with pytest.raises(CheckpointError, match="not a checkpoint: it holds NumPy's arrays"):
        read_checkpoint(tmp_path / "weights.npz")


def test_torchs_strict_setting_is_respected(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_WEIGHTS_ONLY_LOAD", "1")
    assert_holds_weights(save({"state_dict": WEIGHTS}, tmp_path / "plain.ckpt", zipped=True))
    path = save({"state_dict": WEIGHTS, "arguments": argparse.Namespace()}, tmp_path / "last.ckpt", zipped=True)
    with pytest.raises(CheckpointError, match="TORCH_FORCE_WEIGHTS_ONLY_LOAD is set"):
        read_checkpoint(path)
