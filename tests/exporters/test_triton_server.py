"""An image model's standalone folder, as a model repository of Triton Inference Server."""

import functools
import importlib.util
import re
from pathlib import Path

import onnx
import pytest
import torch
from families import expected, reference, sample
from google.protobuf import text_format
from support import error, slow

import halovae
from halovae.exporters.standalone import run

PARTS = ("encoder", "decoder")
# The names that the server's backend gives to ONNX's types.
DATA_TYPES = {"TYPE_FP32": "FLOAT", "TYPE_FP16": "FLOAT16", "TYPE_BF16": "BFLOAT16"}
CASES = [
    ("flux1", "float16", "float32"),
    slow("flux1", "bfloat16", None),
    slow("qwen-image", "float32", None),
    slow("qwen-image2.1", "float16", None),
    slow("taesd", "float16", None),
]


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    @functools.cache
    def export(name, dtype, encoder_dtype):
        folder = tmp_path_factory.mktemp(name) / "onnx"
        return halovae.export(reference(name), folder, standalone=True, dtype=dtype, encoder_dtype=encoder_dtype)

    return export


@pytest.fixture(scope="module")
def schema():
    """NVIDIA's compiled model_config.proto. It is loaded by its path, since the package around it needs gRPC."""
    package = importlib.util.find_spec("tritonclient")
    if package is None:
        pytest.skip("needs tritonclient on PYTHONPATH; see docs/standalone.md")
    path = Path(package.origin).parent / "grpc/model_config_pb2.py"
    spec = importlib.util.spec_from_file_location("model_config_pb2", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def as_the_server_sees(port):
    """Returns a graph's port as its name, type and sizes. A size that is not fixed is -1."""
    tensor = port.type.tensor_type
    sizes = [size.dim_value or -1 for size in tensor.shape.dim]
    return port.name, onnx.TensorProto.DataType.Name(tensor.elem_type), sizes


def ports_of(folder):
    """Returns all inputs, which a config must list, and the one output that is served."""
    graph = onnx.load(folder / "1/model.onnx").graph
    return [as_the_server_sees(port) for port in (*graph.input, graph.output[0])]


@pytest.mark.parametrize(("name", "dtype", "encoder_dtype"), CASES)
def test_each_config_states_its_graphs_ports(repository, name, dtype, encoder_dtype):
    folder = repository(name, dtype, encoder_dtype)
    assert {path.name for path in folder.iterdir() if path.is_dir()} == set(PARTS)  # the server loads every folder
    for part in PARTS:
        text = (folder / part / "config.pbtxt").read_text()
        stated = re.findall(r'name: "(\w+)" data_type: (\w+) dims: \[(.*)\]', text)
        ports = [(port, DATA_TYPES[kind], [-1, *map(int, dims.split(","))]) for port, kind, dims in stated]
        assert ports == ports_of(folder / part)


@pytest.mark.parametrize(("name", "dtype", "encoder_dtype"), CASES)
def test_the_servers_own_schema_accepts_each_config(schema, repository, name, dtype, encoder_dtype):
    for part in PARTS:
        folder = repository(name, dtype, encoder_dtype) / part
        config = text_format.Parse((folder / "config.pbtxt").read_text(), schema.ModelConfig())
        assert (config.backend, config.max_batch_size, config.name) == ("onnxruntime", 4, "")
        assert config.HasField("dynamic_batching") and config.dynamic_batching.max_queue_delay_microseconds == 0
        (cuda,) = config.optimization.execution_accelerators.gpu_execution_accelerator
        assert (cuda.name, dict(cuda.parameters)) == ("cuda", {"use_tf32": "0"})
        stated = [*config.input, *config.output]
        ports = [(port.name, DATA_TYPES[schema.DataType.Name(port.data_type)], [-1, *port.dims]) for port in stated]
        assert ports == ports_of(folder)


@pytest.mark.parametrize("part", PARTS)
def test_the_served_graph_gives_the_models_result(repository, part):
    graph = run.OnnxProgram(repository(*CASES[0]) / part / "1/model.onnx", "cpu")
    x = sample("flux1", part, 1, 3, 2, batch=4)
    result, _ = graph.run(x.numpy(), past={})
    assert error(torch.from_numpy(result), expected("flux1", part, x)) < {"encoder": 1e-4, "decoder": 1e-2}[part]


def test_the_served_graph_takes_no_room_of_its_own_where_it_can_be_linked(repository, tmp_path, monkeypatch):
    folder = repository(*CASES[0])
    assert (folder / "decoder/1/model.onnx").samefile(folder / "decoder_single.onnx")

    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(Path, "hardlink_to", refuse)
    folder = halovae.export(reference("flux1"), tmp_path / "onnx", standalone=True, dtype="float32", parts=["decoder"])
    assert (folder / "decoder/1/model.onnx").read_bytes() == (folder / "decoder_single.onnx").read_bytes()
