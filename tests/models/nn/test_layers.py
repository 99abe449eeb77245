"""Padding modes and rotary embeddings against the reference's outputs, in eager and through ONNX."""

import functools
import json
import math

import onnxruntime
import pytest
import torch
from layer_bundles import layer_vae
from safetensors import safe_open
from safetensors.torch import load_file
from support import DATA, error, noise, run_on_rank

import halovae
from halovae.exporters.ir.dims import COLUMNS, ROWS
from halovae.exporters.ir.graph import Graph, Value
from halovae.exporters.ir.weights import WeightStore
from halovae.exporters.lowerings.table import REWRITES, lowerings
from halovae.exporters.trace.tracer import Options, Tracer
from halovae.exporters.write.stages import write_stage
from halovae.models.nn.layers import Chain, Conv, GroupNorm
from halovae.models.nn.rotary import Rotary
from halovae.models.nn.rotary_tables import Segment, segment_table, wan_table

PADDING = load_file(DATA / "conv_padding.safetensors")
ROTARY = load_file(DATA / "rotary.safetensors")


def through_onnx(folder, layer, *inputs):
    """One call of `layer`, lowered uncut and run by ONNX Runtime. A clip's height and width stay symbolic."""
    graph, rewrites = Graph(WeightStore(folder), torch.float32, planar=True), frozenset(REWRITES)
    tracer = Tracer(graph, Options(rewrites, lowerings(rewrites), banded=False, whole=True, chunked=False))
    clip = inputs[0].ndim == 5
    feeds = [x[0].transpose(0, 1).contiguous() if clip else x.contiguous() for x in inputs]
    values = [Value(torch.float32, (*x.shape[:2], ROWS, COLUMNS) if clip else tuple(x.shape)) for x in feeds]
    graph.source = values[0]
    y = layer(*map(tracer.clip if clip else tracer.tensor, values))
    outputs = [tracer.settle(y[0] if clip else y)]
    _, stage = write_stage(graph.store, graph.nodes, values, outputs, False)
    session = onnxruntime.InferenceSession(folder / stage.graph)
    result = torch.from_numpy(session.run(None, {f"in{i}": x.numpy() for i, x in enumerate(feeds)})[0])
    return result.transpose(0, 1)[None] if clip else result


@pytest.mark.parametrize("key", [key for key in PADDING if key.count(".") == 3])
def test_padding(tmp_path, key):
    space, time, mode, length = key.split(".")
    conv = Conv(2, 3, space=space, time=time, causal=mode == "causal").requires_grad_(False)
    conv.load_state_dict({name: PADDING[name] for name in ("weight", "bias")})
    x = PADDING["x"] if length == "clip" else PADDING["x"][:, :, :1]
    assert error(conv(x)[0], PADDING[key]) < 1e-6
    assert error(through_onnx(tmp_path, conv, x), PADDING[key]) < 1e-6


@pytest.mark.parametrize("axis", ["height", "width"])
@pytest.mark.parametrize("space", ["zeros", "reflect", "replicate"])
def test_every_spatial_mode_is_exact_across_bands(tmp_path, ranks, space, axis):
    def make():
        downs = [Conv(4, 4, stride=(2, step), space=space) for step in (2, 1)]
        return Chain(Conv(2, 4, space=space), GroupNorm(2, 4), *downs, GroupNorm(2, 4), Conv(4, 2, space=space))

    model, bundle = layer_vae(
        tmp_path, make, (2, 2), "encoder", stride=2, rewrites=REWRITES, dtype="float32", axis=axis
    )
    x = noise(1, 2, 9, 6, 6)
    for count, tiles in ((1, 2), (1, 3), (2, 2), (3, 1)):  # the last three have edge bands of one line
        for result in ranks.run(count, run_on_rank, bundle, "encoder", x, tiles=tiles):
            assert error(result, model.encode(x.double())) < 1e-5


def test_a_centred_convolution_cannot_be_streamed(tmp_path):
    with pytest.raises(NotImplementedError, match="centred in time"):
        layer_vae(tmp_path, lambda: Chain(Conv(2, 2, causal=False)), (2, 2))


@pytest.mark.parametrize("full_width", [False, True])
@pytest.mark.parametrize("layout", ["interleaved", "half-split"])
def test_rotary(tmp_path, layout, full_width):
    angle = ROTARY["angle"]
    if full_width:
        angle = angle.repeat_interleave(2, dim=1) if layout == "interleaved" else angle.repeat(1, 2)
    layer, inputs = Rotary(layout, full_width), (ROTARY["x"], angle.cos(), angle.sin())
    assert error(layer(*inputs), ROTARY[layout.replace("-", "_")]) < 1e-6
    assert error(through_onnx(tmp_path, layer, *inputs), ROTARY[layout.replace("-", "_")]) < 1e-6


def test_each_batch_item_has_its_own_table():
    angles = torch.stack([ROTARY["angle"], torch.zeros(6, 6)])
    result = Rotary("half-split")(ROTARY["x"], angles.cos(), angles.sin())
    assert error(result, torch.stack([ROTARY["half_split"][0], ROTARY["x"][1]])) < 1e-6


def test_the_segment_grid(tmp_path):
    with safe_open(DATA / "rotary.safetensors", "pt") as file:
        segments = [Segment(*map(tuple, segment)) for segment in json.loads(file.metadata()["segments"])]
    table = segment_table([segments], 25, 32, ROTARY["grid_trainable"])
    assert error(torch.stack(table, dim=-1)[:, :, None], ROTARY["grid_table"]) < 1e-6
    assert error(Rotary("interleaved")(ROTARY["grid_x"], *table), ROTARY["grid_rotated"]) < 1e-6
    assert error(through_onnx(tmp_path, Rotary("interleaved"), ROTARY["grid_x"], *table), ROTARY["grid_rotated"]) < 1e-6


def test_wans_table_splits_128_channels_44_42_42():
    cos, sin = wan_table((2, 3, 4), 128)
    angles = torch.tensor([p * 10000 ** (-2 * k / d) for p, d in ((1, 44), (2, 42), (3, 42)) for k in range(d // 2)])
    assert cos.shape == (24, 64) and error(cos[-1], angles.cos()) < 1e-6 and error(sin[-1], angles.sin()) < 1e-6


def test_items_of_different_lengths_and_tokens_outside_every_segment():
    short, long = (Segment((0, 0, 0), (n, 1, 1), (n, 1, 1)) for n in (1, 2))
    after = Segment((5, 0, 0), (6, 1, 1), (1, 1, 1))
    cos, sin = segment_table([[short, after], [long, after]], 4, 6)
    assert sin[:, :, 0].tolist() == [pytest.approx([math.sin(t) for t in row]) for row in ([0, 5, 0, 0], [0, 1, 5, 0])]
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
        segment_table([[segment]], 4, 6)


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


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_torch_backend_under_torch_compile(tmp_path, device):
    model, bundle = layer_vae(
        tmp_path, lambda: Chain(GroupNorm(2, 8), Conv(8, 8, (1, 3))), (8, 8), time_stride=None, dtype="float32"
    )
    x = noise(1, 8, 1, 4, 5)
    with halovae.load(bundle, device=device, tiles=2, compile=True, cuda_graphs=device == "cuda") as vae:
        for factor in (1, -2):
            assert error(vae.decode(x * factor), model.decode(x.double() * factor)) < 1e-5
