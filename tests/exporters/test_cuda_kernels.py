"""ONNX Runtime's CUDA provider has a kernel for every operator that the exporter writes, in the types that it has."""

import tomllib
from itertools import product
from typing import get_args

import onnx
import onnx_ir as ir
import pytest
from families import ONE_OF_EACH_FAMILY
from layer_bundles import layer_vae
from support import DATA, slow, slow_except
from torch import nn

from halovae.bundle.dtypes import EXPORT_DTYPES
from halovae.bundle.folder import Bundle
from halovae.bundle.graphs import read_inlined
from halovae.bundle.manifest import Axis
from halovae.bundle.traits import Padding
from halovae.models.nn.layers import Chain, Conv
from halovae.models.registry import families

KERNELS = tomllib.loads((DATA / "onnxruntime_cuda_kernels.toml").read_text())

MODELS = ("seedvr2", "wan2.2", "flux2", "h3")
# These have no layer that the options of an export would lower in a way that those above do not show.
MODELS_WITH_DEFAULTS = [model for model in ONE_OF_EACH_FAMILY if model not in MODELS]
# bfloat16 has the fewest kernels, and the same bodies as float16. float32 has the planar bodies.
EXPORTS = {
    **{dtype: (dtype, {}) for dtype in EXPORT_DTYPES},
    "bfloat16, no rewrites, by width": ("bfloat16", {"rewrites": (), "axis": "width"}),
    "bfloat16, no rewrites, whole": ("bfloat16", {"rewrites": (), "whole": True}),
}


@pytest.fixture
def bundle_of(exported, family_bundle):
    def export(model, dtype, **options):
        return exported(dtype, **options) if model == "seedvr2" else family_bundle(model, dtype, **options)

    return export


def without_kernel(folder):
    """Returns the operators of a bundle that the CUDA provider cannot run, each with its types."""
    bundle = Bundle(folder)
    missing = set()
    for part in bundle.manifest.parts.values():
        for stage in part.stages.values():
            missing |= missing_in(ir.to_proto(read_inlined(bundle.graph(stage))))
    return missing


def missing_in(model):
    (opset,) = model.opset_import
    graph = onnx.shape_inference.infer_shapes(model, strict_mode=True).graph
    types = {value.name: value.type.tensor_type.elem_type for value in (*graph.input, *graph.value_info, *graph.output)}
    types |= {weight.name: weight.data_type for weight in graph.initializer}
    missing = set()
    for node in graph.node:
        if node.op_type == "Constant":  # it becomes an initializer, and needs no kernel
            continue
        schema = onnx.defs.get_schema(node.op_type, opset.version)
        arguments = type_arguments(node, schema, types)
        if not has_kernel(schema, arguments):
            missing.add((node.op_type, *arguments.values()))
    return missing


def type_arguments(node, schema, types):
    """Returns the type that each of the operator's type parameters has in this node, such as {"T": "float16"}."""
    parameters = {constraint.type_param_str for constraint in schema.type_constraints}
    ports = [*zip(schema.inputs, node.input, strict=False), *zip(schema.outputs, node.output, strict=True)]
    return {
        formal.type_str: onnx.TensorProto.DataType.Name(types[name]).lower()
        for formal, name in ports
        if formal.type_str in parameters
    }


def has_kernel(schema, arguments):
    if schema.name not in KERNELS:
        return False
    kernel = KERNELS[schema.name]
    # A kernel with no last opset serves only the version of its operator that began at its first.
    first, last = kernel["opsets"][0], kernel["opsets"][-1]
    if not first <= schema.since_version <= last:
        return False
    return all(arguments[parameter] in allowed for parameter, allowed in kernel["types"].items())


def test_every_family_has_a_model(bundle_of):
    bundles = [Bundle(bundle_of(model, "bfloat16")) for model in ("seedvr2", *ONE_OF_EACH_FAMILY)]
    assert {bundle.manifest.family for bundle in bundles} == families().keys()


# Every family in the type that has the fewest kernels, one family in every type, and the bundle that most tests use.
QUICK_EXPORTS = [*product(MODELS, ["bfloat16"]), *product(["flux2"], EXPORT_DTYPES), ("seedvr2", "float32")]


@pytest.mark.parametrize(("model", "export"), slow_except(product(MODELS, EXPORTS), *QUICK_EXPORTS))
def test_every_family(bundle_of, model, export):
    dtype, options = EXPORTS[export]
    assert without_kernel(bundle_of(model, dtype, **options)) == set()


@pytest.mark.parametrize("dtype", [slow("float32"), "bfloat16"])
@pytest.mark.parametrize("model", MODELS_WITH_DEFAULTS)
def test_the_other_families(bundle_of, model, dtype):
    assert without_kernel(bundle_of(model, dtype)) == set()


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["sana", "vq", "own"])
def test_converted_autoencoders(converted, name):
    assert without_kernel(converted(name, "float16")) == set()


def test_every_activation(tmp_path):
    def layers():
        activations = (nn.ReLU(), nn.LeakyReLU(), nn.GELU(), nn.GELU("tanh"), nn.Tanh(), nn.Sigmoid(), nn.Mish())
        return Chain(*activations, Conv(8, 8), *activations)

    layer_vae(tmp_path, layers, channels=(8, 8), time_stride=1, dtype="bfloat16")
    assert without_kernel(tmp_path) == set()


@pytest.mark.parametrize("axis", get_args(Axis))
@pytest.mark.parametrize("dtype", EXPORT_DTYPES)
@pytest.mark.parametrize("padding", get_args(Padding))
def test_every_padding(tmp_path, padding, dtype, axis):
    def layers():
        return Chain(nn.SiLU(), Conv(8, 8, space=padding), Conv(8, 8, stride=(1, 2), space=padding))

    layer_vae(tmp_path, layers, channels=(8, 8), part="encoder", stride=2, time_stride=1, dtype=dtype, axis=axis)
    assert without_kernel(tmp_path) == set()


@pytest.mark.parametrize(
    ("dtype", "opset", "missing"),
    [("float16", 22, set()), ("bfloat16", 22, {("Clip", "bfloat16")}), ("float16", 12, {("Clip", "float16")})],
)
def test_the_check_can_tell(dtype, opset, missing):
    text = f'<ir_version: 10, opset_import: ["": {opset}]> g ({dtype}[2] x) => ({dtype}[2] y) {{ y = Clip(x) }}'
    assert missing_in(onnx.parser.parse_model(text)) == missing
