"""The element types of a bundle's tensors. Each goes by torch's name for it."""

from collections.abc import Mapping
from typing import NamedTuple

from halovae.bundle.traits import PartName
from halovae.errors import check_choice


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


def dtypes_by_part(dtype: object, encoder_dtype: object) -> dict[PartName, str | None]:
    """Checks a caller's two arguments, and returns the name that they give to each part's type, if any."""
    of_both, of_encoder = (None if given is None else dtype_name(given) for given in (dtype, encoder_dtype))
    for what, name in (("dtype", of_both), ("encoder_dtype", of_encoder)):
        if name is not None:
            check_choice(what, name, EXPORT_DTYPES)
    return {"encoder": of_encoder or of_both, "decoder": of_both}


def describe_dtypes(by_part: Mapping[PartName, str]) -> str:
    """Returns "float16", or where the parts differ, "float32 (encoder) and float16 (decoder)"."""
    if len(set(by_part.values())) == 1:
        return next(iter(by_part.values()))
    return " and ".join(f"{dtype} ({part})" for part, dtype in by_part.items())


def item_bytes(dtype: str) -> int:
    return DTYPES[dtype].item_bytes


def is_half(dtype: str) -> bool:
    """Whether this is one of the 16-bit types."""
    return item_bytes(dtype) == 2
