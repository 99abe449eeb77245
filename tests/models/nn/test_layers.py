"""Padding modes and rotary embeddings give the reference's outputs, eagerly and through ONNX."""

import functools
import json
import math

import onnxruntime
import pytest
import torch
from layer_bundles import layer_vae
from safetensors import safe_open
from safetensors.torch import load_file
from support import DATA, error, noise, run_on_rank, slow

import halovae
from halovae.bundle.manifest import input_port
from halovae.exporters.ir.dims import COLUMNS, ROWS
from halovae.exporters.ir.graph import Graph, Value
from halovae.exporters.ir.weights import WeightStore
from halovae.exporters.rewrites.table import REWRITES, lowerings_with
from halovae.exporters.trace.tracer import TraceOptions, Tracer
from halovae.exporters.write import write_stage
from halovae.models.nn.layers import Chain, Conv, GroupNorm
from halovae.models.nn.rotary import Rotary, Segment, segment_table, wan_table

PADDING = load_file(DATA / "conv_padding.safetensors")
ROTARY = load_file(DATA / "rotary.safetensors")


def uncut_tracer(folder):
    graph = Graph(WeightStore(folder), torch.float32, planar=True)
    return Tracer(graph, TraceOptions(lowerings_with(REWRITES), banded=False, uncut=True, chunked=False))


def run_in_onnxruntime(y, inputs, tensors):
    """Returns the traced `y` as ONNX Runtime computes it, with these tensors for the graph's inputs."""
    graph = y.tracer.graph
    output = y.tracer.apply_pending(y)
    _, stage = write_stage(graph.store, graph.nodes, inputs, [output], sliced=False)
    session = onnxruntime.InferenceSession(graph.store.root / stage.graph)
    feeds = {input_port(index): tensor.contiguous().numpy() for index, tensor in enumerate(tensors)}
    (result,) = session.run(None, feeds)
    return torch.from_numpy(result)


def frames_through_onnx(folder, layer, x):
    """Runs a causal layer on (1, C, T, H, W) through ONNX. Height and width stay symbolic."""
    tracer = uncut_tracer(folder)
    frames = x[0].transpose(0, 1)
    source = Value(torch.float32, (*frames.shape[:2], ROWS, COLUMNS))
    tracer.graph.source = source
    y, _ = layer(tracer.as_frames(source))
    return run_in_onnxruntime(y, [source], [frames]).transpose(0, 1)[None]


def tokens_through_onnx(folder, layer, *tensors):
    tracer = uncut_tracer(folder)
    inputs = [Value(torch.float32, tuple(tensor.shape)) for tensor in tensors]
    tracer.graph.source = inputs[0]
    y = layer(*[tracer.as_tokens(value) for value in inputs])
    return run_in_onnxruntime(y, inputs, tensors)


@pytest.mark.parametrize("key", [key for key in PADDING if key.count(".") == 3])  # the others are inputs
def test_padding(tmp_path, key):
    space, time, mode, length = key.split(".")
    conv = Conv(2, 3, space=space, time=time, causal=mode == "causal").requires_grad_(False)
    conv.load_state_dict({name: PADDING[name] for name in ("weight", "bias")})
    x = PADDING["x"] if length == "clip" else PADDING["x"][:, :, :1]
    assert error(conv(x)[0], PADDING[key]) < 1e-6
    assert error(frames_through_onnx(tmp_path, conv, x), PADDING[key]) < 1e-6


@pytest.mark.parametrize("axis", [slow("height"), "width"])
@pytest.mark.parametrize("space", ["zeros", "reflect", "replicate"])
def test_every_spatial_mode_is_exact_across_bands(tmp_path, ranks, space, axis):
    def make():
        downs = [Conv(4, 4, stride=(2, step), space=space) for step in (2, 1)]
        return Chain(Conv(2, 4, space=space), GroupNorm(2, 4), *downs, GroupNorm(2, 4), Conv(4, 2, space=space))

    model, bundle = layer_vae(
        tmp_path, make, (2, 2), part="encoder", stride=2, rewrites=REWRITES, dtype="float32", axis=axis
    )
    x = noise(1, 2, 9, 6, 6)
    for count, tiles in ((1, 2), (1, 3), (2, 2), (3, 1)):  # the last three have edge bands of one line
        for result in ranks.run(count, run_on_rank, bundle, "encoder", x, tiles=tiles):
            assert error(result, model.encode(x.double())) < 1e-5


def test_an_encoder_cannot_look_ahead(tmp_path):
    with pytest.raises(NotImplementedError, match="centred in time"):
        layer_vae(tmp_path, lambda: Chain(Conv(2, 2, causal=False)), (2, 2), part="encoder")


@pytest.mark.parametrize("full_width", [False, True])
@pytest.mark.parametrize("layout", ["interleaved", "half-split"])
def test_rotary(tmp_path, layout, full_width):
    angle = ROTARY["angle"]
    if full_width:
        angle = angle.repeat_interleave(2, dim=1) if layout == "interleaved" else angle.repeat(1, 2)
    layer = Rotary(layout, full_width)
    inputs = (ROTARY["x"], angle.cos(), angle.sin())
    wanted = ROTARY[layout.replace("-", "_")]
    assert error(layer(*inputs), wanted) < 1e-6
    assert error(tokens_through_onnx(tmp_path, layer, *inputs), wanted) < 1e-6


def test_each_batch_item_has_its_own_table():
    angles = torch.stack([ROTARY["angle"], torch.zeros(6, 6)])
    result = Rotary("half-split")(ROTARY["x"], angles.cos(), angles.sin())
    assert error(result, torch.stack([ROTARY["half_split"][0], ROTARY["x"][1]])) < 1e-6


def test_the_segment_grid(tmp_path):
    with safe_open(DATA / "rotary.safetensors", "pt") as file:
        stored = json.loads(file.metadata()["segments"])
    segments = [Segment(tuple(start), tuple(end), tuple(span)) for start, end, span in stored]
    table = segment_table([segments], tokens=25, head_width=32, trainable=ROTARY["grid_trainable"])
    assert error(torch.stack(table, dim=-1)[:, :, None], ROTARY["grid_table"]) < 1e-6
    layer = Rotary("interleaved")
    assert error(layer(ROTARY["grid_x"], *table), ROTARY["grid_rotated"]) < 1e-6
    assert error(tokens_through_onnx(tmp_path, layer, ROTARY["grid_x"], *table), ROTARY["grid_rotated"]) < 1e-6


def test_wans_table_splits_128_channels_44_42_42():
    cos, sin = wan_table((2, 3, 4), head_width=128)
    last_token = []
    for position, channels in ((1, 44), (2, 42), (3, 42)):
        last_token += [position * 10000 ** (-2 * pair / channels) for pair in range(channels // 2)]
    angles = torch.tensor(last_token)
    assert cos.shape == (24, 64)
    assert error(cos[-1], angles.cos()) < 1e-6
    assert error(sin[-1], angles.sin()) < 1e-6


def test_items_of_different_lengths_and_tokens_outside_every_segment():
    short = Segment(start=(0, 0, 0), end=(1, 1, 1), span=(1, 1, 1))
    long = Segment(start=(0, 0, 0), end=(2, 1, 1), span=(2, 1, 1))
    after = Segment(start=(5, 0, 0), end=(6, 1, 1), span=(1, 1, 1))
    cos, sin = segment_table([[short, after], [long, after]], tokens=4, head_width=6)
    times_by_item = ([0, 5, 0, 0], [0, 1, 5, 0])
    assert sin[:, :, 0].tolist() == [pytest.approx([math.sin(time) for time in times]) for times in times_by_item]
    assert (cos[:, 3] == 1).all()


@pytest.mark.parametrize(
    ("segment", "message"),
    [
        (Segment((0, 0, 0), (1, 1, 1), (0, 1, 1)), "spans of at least 1"),
        (Segment((-1, 0, 0), (1, 1, 1), (2, 1, 1)), "cross time 0"),
        (Segment((0, 0, 0), (1, 1, 1), (-1, 1, 1)), "trainable"),
        (Segment((0, 0, 0), (5, 1, 1), (5, 1, 1)), "only 4"),
    ],
)
def test_bad_segments(segment, message):
    with pytest.raises(ValueError, match=message):
        segment_table([[segment]], tokens=4, head_width=6)


def test_torch_compile_takes_more_sizes_than_torch_allows_one_function(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))  # the same limits, sooner
    model, bundle = layer_vae(tmp_path, lambda: Chain(Conv(2, 2, (1, 3))), (2, 2), time_stride=None, dtype="float32")
    limits = torch._dynamo.config.patch(recompile_limit=4, accumulated_recompile_limit=4)
    with limits, halovae.load(bundle, device="cpu", compile=True) as vae:
        assert vae.backend == "torch"
        for columns in range(2, 12):
            x = noise(1, 2, 1, 3, columns)
            assert error(vae.decode(x), model.decode(x.double())) < 1e-5
        with torch.compiler.set_stance("fail_on_recompile"):
            vae.decode(noise(1, 2, 1, 3, 2))


@pytest.mark.parametrize("device", [slow("cpu"), pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_torch_backend_under_torch_compile(tmp_path, device):
    model, bundle = layer_vae(
        tmp_path, lambda: Chain(GroupNorm(2, 8), Conv(8, 8, (1, 3))), (8, 8), time_stride=None, dtype="float32"
    )
    x = noise(1, 8, 1, 4, 5)
    with halovae.load(bundle, device=device, tiles=2, compile=True, cuda_graphs=device == "cuda") as vae:
        for factor in (1, -2):
            assert error(vae.decode(x * factor), model.decode(x.double() * factor)) < 1e-5
