"""Reads a graph's constants as tensors, and puts its weights on the device."""

from collections.abc import Callable, Collection, Hashable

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
        self._by_file: dict[Hashable, Tensor] = {}
        self._derived: dict[Hashable, tuple[Tensor, ...]] = {}

    def get(self, constant: ir.TensorProtocol) -> Tensor:
        if not isinstance(constant, ir.ExternalTensor):  # it is stored inside the graph's own file
            return self._placed(constant)
        key = _key(constant)
        if key not in self._by_file:
            self._by_file[key] = self._placed(constant)
        return self._by_file[key]

    def derived(
        self, constant: ir.TensorProtocol, function: Callable[[Tensor], tuple[Tensor, ...]]
    ) -> tuple[Tensor, ...]:
        """Returns what `function` makes of a constant on the device. The constant itself does not stay there."""
        if not isinstance(constant, ir.ExternalTensor):
            return function(self._placed(constant))
        key = (_key(constant), function)
        if key not in self._derived:
            self._derived[key] = function(self._placed(constant))
        return self._derived[key]

    def clear(self) -> None:
        self._by_file.clear()
        self._derived.clear()

    def _placed(self, constant: ir.TensorProtocol) -> Tensor:
        tensor = read_tensor(constant)
        has_channels_last = tensor.ndim == 4 and tensor.dtype not in self._planar_dtypes
        layout = torch.channels_last if has_channels_last else torch.contiguous_format
        return tensor.to(self._device, memory_format=layout)


def _key(constant: ir.ExternalTensor) -> Hashable:
    return constant.path, constant.dtype, constant.shape.numpy()  # a file is named by its content
