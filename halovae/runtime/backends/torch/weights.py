"""Reads a graph's constants as tensors, and puts its weights on the device."""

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

    With `channels_last`, the filters of convolutions have their channels last in memory.
    """

    def __init__(self, device: torch.device, channels_last: bool) -> None:
        self._device = device
        self._channels_last = channels_last
        self._by_file: dict[tuple[str, ir.DataType, tuple[int, ...]], Tensor] = {}

    def get(self, constant: ir.TensorProtocol) -> Tensor:
        if not isinstance(constant, ir.ExternalTensor):  # it is stored inside the graph's own file
            return self._placed(constant)
        key = (constant.path, constant.dtype, constant.shape.numpy())  # a file is named by its content
        if key not in self._by_file:
            self._by_file[key] = self._placed(constant)
        return self._by_file[key]

    def clear(self) -> None:
        self._by_file.clear()

    def _placed(self, constant: ir.TensorProtocol) -> Tensor:
        tensor = read_tensor(constant)
        is_filter = tensor.ndim == 4
        layout = torch.channels_last if self._channels_last and is_filter else torch.contiguous_format
        return tensor.to(self._device, memory_format=layout)
