"""The element types of a bundle's tensors. Each goes by torch's name for it."""

from typing import NamedTuple


class DType(NamedTuple):
    item_bytes: int
    onnx: int  # its number in ONNX's TensorProto.DataType
    tensorrt: str | None  # its name in TensorRT's DataType, if TensorRT has it


DTYPES = {
    "float16": DType(item_bytes=2, onnx=10, tensorrt="HALF"),
    "bfloat16": DType(item_bytes=2, onnx=16, tensorrt="BF16"),
    "float32": DType(item_bytes=4, onnx=1, tensorrt="FLOAT"),
    "float64": DType(item_bytes=8, onnx=11, tensorrt=None),  # for testing a rewrite with no rounding in the way
    "int32": DType(item_bytes=4, onnx=6, tensorrt="INT32"),  # for indices inside a graph
    "int64": DType(item_bytes=8, onnx=7, tensorrt="INT64"),  # for shapes inside a graph
}
EXPORT_DTYPES = ("float32", "float16", "bfloat16")


def dtype_name(dtype: object) -> str:
    """Returns the name, such as "float16", of a torch.dtype. A name is returned as it is."""
    return str(dtype).removeprefix("torch.")


def item_bytes(dtype: str) -> int:
    return DTYPES[dtype].item_bytes


def is_half(dtype: str) -> bool:
    """Whether this is one of the 16-bit types."""
    return item_bytes(dtype) == 2
