"""Reads a graph's constants as tensors, and puts its weights on the device."""

from collections.abc import Callable, Collection, Hashable
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from halovae.bundle.graphs import DTYPE_NAMES


def torch_dtype(data_type: ir.DataType) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, DTYPE_NAMES[data_type])
    return dtype


def read_tensor(constant: ir.TensorProtocol) -> Tensor:
    dtype, shape = torch_dtype(constant.dtype), constant.shape.numpy()
    if isinstance(constant, ir.ExternalTensor):
        return torch.from_file(constant.path, size=constant.size, dtype=dtype).view(shape)
    return torch.frombuffer(bytearray(constant.tobytes()), dtype=dtype).view(shape)


class DeviceWeights:
    """The weights on one device. A file that several stages read is put there only once.

    The filters of convolutions have their channels last in memory, unless their type is one of `planar_dtypes`.
    """

    def __init__(self, device: torch.device, planar_dtypes: Collection[torch.dtype] = ()) -> None:
        self._device = device
        self._planar_dtypes = planar_dtypes
        self._by_file: dict[Hashable, Any] = {}

    def get(self, constant: ir.TensorProtocol, transform: Callable[[Tensor], Any] = lambda tensor: tensor) -> Any:
        """Returns a constant on the device, or else what `transform` makes of it, which alone stays there."""
        if not isinstance(constant, ir.ExternalTensor):  # it is stored inside the graph's own file
            return transform(self._placed(constant))
        key = (constant.path, constant.dtype, constant.shape.numpy(), transform)  # a file is named by its content
        if key not in self._by_file:
            self._by_file[key] = transform(self._placed(constant))
        return self._by_file[key]

    def clear(self) -> None:
        self._by_file.clear()

    def _placed(self, constant: ir.TensorProtocol) -> Tensor:
        tensor = read_tensor(constant)
        has_channels_last = tensor.ndim == 4 and tensor.dtype not in self._planar_dtypes
        layout = torch.channels_last if has_channels_last else torch.contiguous_format
        return tensor.to(self._device, memory_format=layout)
