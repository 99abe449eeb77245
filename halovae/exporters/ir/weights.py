"""Stores the graphs' constants. A large one goes to disk at once, named by its hash, so that it is stored once."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from halovae._util.files import sha256, write_atomically
from halovae.bundle.folder import STAGES
from halovae.errors import CheckpointError

_INLINE_BYTES = 1024


@dataclass(frozen=True)
class Weight:
    nbytes: int
    data: bytes = b""  # of a small one, which stays inside its graph
    location: str = ""  # of a large one's file, relative to the graph


class InlineStore:
    """Keeps every constant inside its graph, as the bodies of fused operators do.

    Of a tensor on the meta device it keeps only the size, which is enough to count a graph's work.
    """

    def add(self, tensor: Tensor, dtype: torch.dtype, layer: str) -> Weight:
        data = b"" if tensor.is_meta else _raw_bytes(tensor, dtype, layer).tobytes()
        return Weight(tensor.numel() * dtype.itemsize, data)


class WeightStore:
    """Writes the large constants, and the graphs, into the bundle at `root`."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.files: dict[str, str] = {}  # the SHA-256 of each file saved, by its path in the bundle
        self._new_files: set[str] = set()  # those that no earlier export had left there

    def add(self, tensor: Tensor, dtype: torch.dtype, layer: str) -> Weight:
        data = _raw_bytes(tensor, dtype, layer)
        if data.nbytes <= _INLINE_BYTES:
            return Weight(data.nbytes, data.tobytes())
        return Weight(data.nbytes, location=self.save("weights/{}.bin", data))

    def save(self, pattern: str, data: bytes | memoryview) -> str:
        """Writes a file into the graphs' folder, and returns its name there: `pattern`, filled in with its hash."""
        digest = hashlib.sha256(data).hexdigest()
        name = pattern.format(digest[:20])
        path_in_bundle = f"{STAGES}/{name}"
        if path_in_bundle not in self.files:
            path = self.root / path_in_bundle
            if not path.exists():
                self._new_files.add(path_in_bundle)
            if path_in_bundle in self._new_files or sha256(path) != digest:
                write_atomically(path, data)
            self.files[path_in_bundle] = digest
        return name

    def discard(self, names: Iterable[str]) -> None:
        """Deletes those of the files that this store added. The others may belong to a bundle that is in use."""
        for name in self._new_files.intersection(names):
            (self.root / name).unlink(missing_ok=True)


def _raw_bytes(tensor: Tensor, dtype: torch.dtype, layer: str) -> memoryview:
    flat = tensor.detach().to("cpu", dtype).reshape(-1).contiguous()
    if dtype == torch.float16 and not all(bound.isfinite() for bound in flat.aminmax()):
        raise CheckpointError(f"the weights of {layer} overflow float16; export with --dtype bfloat16")
    return flat.view(torch.uint8).numpy().data
