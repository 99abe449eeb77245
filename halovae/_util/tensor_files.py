"""Tells the format of a file of weights or latents, and opens torch's without running anything that the file names.

Training code pickles its callbacks and settings beside the weights, and torch's restricted loader refuses such a file.
Its allow-list is no remedy: that is shared by the whole process, and cannot admit a subclass of dict such as
Lightning's `hyper_parameters`. So those files go through an unpickler that builds tensors and dictionaries, and puts an
inert stand-in wherever the file names anything else.
"""

import os
import pickle
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, BinaryIO, Literal, TypeAlias

import torch
from torch import Tensor

from halovae._util.files import system_reason
from halovae.errors import HalovaeError, brief

TensorFormat: TypeAlias = Literal["safetensors", "npy", "npz", "gguf", "torch"]


class UnreadableFile(Exception):
    """Says what a file is, in words that follow its path. `reading_tensors` turns it into the caller's error."""


@contextmanager
def reading_tensors(path: Path, error_class: type[HalovaeError], expected: str) -> Iterator[TensorFormat]:
    """Gives the format of a file that should be `expected`, and raises `error_class` if the block cannot parse it."""
    try:
        with path.open("rb") as file:
            head = file.read(64)
    except OSError as error:
        raise error_class(f"cannot read {path}: {system_reason(error)}") from error
    try:
        yield _format_of(path, head)
    except (HalovaeError, MemoryError):
        raise
    except UnreadableFile as error:
        raise error_class(f"{path} {error}") from error
    except Exception as error:  # the parsers raise many types for a damaged file
        raise error_class(f"{path} is damaged or not {expected} ({brief(error)}); fetch or save it again") from error


def _format_of(path: Path, head: bytes) -> TensorFormat:
    """Tells the format from the content. The suffix is ignored, since programs save these formats under any."""
    if head.startswith(b"version https://git-lfs"):
        raise UnreadableFile("is a Git LFS pointer, not the file itself; run `git lfs pull`")
    if head.startswith(b"GGUF"):
        return "gguf"
    if head[8:9] == b"{":  # eight bytes of length, and then a JSON object
        if any("\ud800" <= character <= "\udfff" for character in str(path)):
            raise UnreadableFile("has a path that is not UTF-8, which the safetensors library refuses; rename it")
        return "safetensors"
    if head.startswith(b"\x93NUMPY"):
        return "npy"
    if head.startswith(b"PK"):  # torch's newer format is a zip file too
        with zipfile.ZipFile(path) as archive:
            if any(name.endswith(".npy") for name in archive.namelist()):
                return "npz"
    return "torch"


class StandIn(dict[Any, Any]):
    """Takes the place of an object whose class is not loaded. It keeps the object's items, as they may be weights."""

    pickled_name = ""
    is_module = False
    dump_patches = False  # torch reads this from a module's class in its older format, and writes a file if it is true

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__()

    def __setstate__(self, state: object) -> None:
        self.is_module = isinstance(state, dict) and "_modules" in state and "_parameters" in state

    def __hash__(self) -> int:  # type: ignore[override]
        """Lets a stand-in be a key, as the object may have been."""
        return id(self)

    def __call__(self, *args: object, **kwargs: object) -> "StandIn":
        return StandIn()

    def extend(self, items: object) -> None:
        """Discards what the pickle adds to a subclass of list or set."""

    append = add = extend


def _data_of_parameter(data: Tensor, *ignored: object) -> Tensor:
    return data


def _data_of_subclass(rebuild: Callable[..., Tensor], kind: object, arguments: tuple, attributes: object) -> Tensor:
    return rebuild(*arguments)


_BUILDERS: dict[str, Callable[..., object]] = {
    "collections.OrderedDict": OrderedDict,
    "torch._utils._rebuild_tensor": torch._utils._rebuild_tensor,
    "torch._utils._rebuild_tensor_v2": torch._utils._rebuild_tensor_v2,
    "torch._utils._rebuild_tensor_v3": torch._utils._rebuild_tensor_v3,
    "torch._utils._rebuild_parameter": _data_of_parameter,
    "torch._utils._rebuild_parameter_with_state": _data_of_parameter,
    "torch._tensor._rebuild_from_type_v2": _data_of_subclass,
}
_DTYPES = {f"torch.{name}": value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        full_name = f"{module}.{name}"
        if full_name in _BUILDERS:
            return partial(_BUILDERS[full_name])  # a pickle can set attributes, so it never gets the original
        if full_name in _DTYPES:
            return _DTYPES[full_name]
        if full_name == "torch.storage.UntypedStorage":  # torch asks a storage's class only for its dtype
            return SimpleNamespace(dtype=torch.uint8)
        return type("StandIn", (StandIn,), {"pickled_name": full_name})


def _load_inert(file: BinaryIO, **options: Any) -> object:
    return _InertUnpickler(file, **options).load()


_INERT_PICKLE = SimpleNamespace(__name__="inert_pickle", Unpickler=_InertUnpickler, load=_load_inert)
_STRICT_VARIABLE = "TORCH_FORCE_WEIGHTS_ONLY_LOAD"


def read_pickle(path: Path) -> object:
    """Returns a file's content, with a `StandIn` for each object that is not plain data."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Detected pickle protocol|Couldn't retrieve source code|source code of class")
        warnings.filterwarnings("ignore", ".*looks like a TorchScript archive")
        try:
            return _torch_load(path, weights_only=True)
        except pickle.UnpicklingError as error:
            if os.environ.get(_STRICT_VARIABLE, "").lower() in ("1", "y", "yes", "true"):
                raise UnreadableFile(
                    f"holds more than tensors, and torch opens no such file while {_STRICT_VARIABLE} is set; "
                    "unset it, as halovae runs nothing that a file names"
                ) from error
        except RuntimeError as error:
            if "TorchScript" not in str(error):
                raise
            raise UnreadableFile("is a TorchScript program, which is never loaded; save its state_dict()") from error
        # A TorchScript or tar archive, which torch would open by other means than the unpickler, never gets here: the
        # call above refuses it with a RuntimeError.
        return _torch_load(path, weights_only=False, pickle_module=_INERT_PICKLE)


def _torch_load(path: Path, **options: Any) -> object:
    with path.open("rb") as file:
        is_zip = file.read(2) == b"PK"  # torch's older format is none, and cannot be mapped
        if is_zip and path.suffix != ".safetensors":  # given a path with that suffix, torch would trust it
            return torch.load(path, map_location="cpu", mmap=True, **options)
        file.seek(0)
        return torch.load(file, map_location="cpu", mmap=False, **options)
