"""Constants of the graphs. Large ones go to disk at once, each under the hash of its bytes, so each is stored once."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from halovae.bundle.folder import STAGES
from halovae.errors import CheckpointError

_INLINE_BYTES = 1024


@dataclass(frozen=True)
class Weight:
    nbytes: int
    data: bytes = b""  # if small
    location: str = ""  # otherwise, relative to the graph


class WeightStore:
    """Writes into the bundle at `root`. With no root it keeps only sizes, which is enough to count a graph's work."""

    def __init__(self, root: Path | None) -> None:
        self.root = root
        self.files: dict[str, str] = {}

    def add(self, tensor: Tensor, dtype: torch.dtype, layer: str) -> Weight:
        nbytes = tensor.numel() * dtype.itemsize
        if self.root is None:
            return Weight(nbytes)
        data = _raw_bytes(tensor, dtype, layer)
        if nbytes <= _INLINE_BYTES:
            return Weight(nbytes, data.tobytes())
        return Weight(nbytes, location=self.save("weights/{}.bin", data))

    def save(self, pattern: str, data: bytes | memoryview) -> str:
        """Store `data` under `pattern` filled with its hash, relative to the graphs' folder."""
        assert self.root is not None
        digest = hashlib.sha256(data).hexdigest()
        name = pattern.format(digest[:20])
        if f"{STAGES}/{name}" not in self.files:
            path = self.root / STAGES / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
            self.files[f"{STAGES}/{name}"] = digest
        return name


class InlineStore(WeightStore):
    """For the small constants of a fused operator's body, which stay inside its graph."""

    def __init__(self) -> None:
        super().__init__(None)

    def add(self, tensor: Tensor, dtype: torch.dtype, layer: str) -> Weight:
        data = _raw_bytes(tensor, dtype, layer).tobytes()
        return Weight(len(data), data)


def _raw_bytes(tensor: Tensor, dtype: torch.dtype, layer: str) -> memoryview:
    flat = tensor.detach().to("cpu", dtype).reshape(-1).contiguous()
    if dtype == torch.float16 and not all(bound.isfinite() for bound in flat.aminmax()):
        raise CheckpointError(f"the weights of {layer} overflow float16; export with --dtype bfloat16")
    return flat.view(torch.uint8).numpy().data
