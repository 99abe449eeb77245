"""Reading a stage's ONNX file, with its fused operators or with their bodies in their place."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from halovae.bundle.dtypes import DTYPES
from halovae.bundle.manifest import TensorSpec
from halovae.bundle.operators import DOMAIN, OPERATORS, Operator
from halovae.errors import BundleError

DATA_TYPES = {name: ir.DataType(dtype.onnx) for name, dtype in DTYPES.items()}
DTYPE_NAMES = {data_type: name for name, data_type in DATA_TYPES.items()}


@dataclass(frozen=True)
class FusedCall:
    """A node that calls a fused operator, with its tensors under the names that the operator gives them."""

    operator: Operator
    inputs: dict[str, ir.Value]
    outputs: dict[str, ir.Value]
    function: onnx.FunctionProto

    def body(self) -> ir.Graph:
        """Returns the operator's definition, in standard operators."""
        return ir.serde.deserialize_function(self.function).graph


class FusedGraph:
    """A stage with its fused operators as single nodes. Their bodies are most of the file, and are read on demand."""

    def __init__(self, path: Path) -> None:
        model = onnx.load(path, load_external_data=False)
        self.graph = ir.serde.deserialize_graph(model.graph)
        ir.external_data.set_base_dir(self.graph, path.parent)
        self._functions = {function.name: function for function in model.functions}

    def call_of(self, node: ir.Node) -> FusedCall | None:
        """Returns what `node` calls, or None if it is a standard operator."""
        if node.domain != DOMAIN:
            return None
        name = node.op_type.partition("_")[0]  # a number follows, since each body is a function of its own
        try:
            operator = msgspec.convert(attributes_of(node), OPERATORS[name], strict=False)
        except (KeyError, msgspec.ValidationError) as error:
            message = f"this halovae does not know the operator {name} as stored ({error}); upgrade it"
            raise BundleError(message) from error
        function = self._functions[node.op_type]
        inputs = {formal: value for formal, value in zip(function.input, node.inputs, strict=True) if value}
        outputs = dict(zip(function.output, node.outputs, strict=True))
        return FusedCall(operator, inputs, outputs, function)


def read_inlined(path: Path) -> ir.Model:
    """Returns the stage in standard operators alone. A node's name still starts with its layer's, for profiles."""
    model = ir.load(path)
    for node in model.graph:
        if node.domain == DOMAIN:
            node.metadata_props["caller"] = str(node.name)  # the inliner hands it on to the body's nodes
    InlinePass()(model)
    for node in model.graph:
        if caller := node.metadata_props.pop("caller", None):
            node.name = f"{caller}/{node.name}"
    model.opset_imports.pop(DOMAIN, None)
    return model


def attributes_of(node: ir.Node) -> dict[str, Any]:
    """Returns a node's attributes as plain Python values."""
    return {
        name: attribute.value.numpy().tolist() if attribute.type == ir.AttributeType.TENSOR else attribute.value
        for name, attribute in node.attributes.items()
    }


def spec_of(value: ir.Value) -> TensorSpec:
    """Returns the type and shape that the file states. Inner tensors have them only if the bundle `is_fused`."""
    assert value.dtype is not None and value.shape is not None
    shape = tuple(size if isinstance(size, int) else str(size.value) for size in value.shape)
    return TensorSpec(DTYPE_NAMES[value.dtype], shape)
