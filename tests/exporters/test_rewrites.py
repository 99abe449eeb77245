"""Each rewrite alone, in float64: it changes nothing but the work."""

import math

import onnx
import onnx_ir as ir
import pytest
import torch
from layer_bundles import layer_vae, load
from support import error, noise, run_part
from torch import nn

from halovae.bundle.folder import Bundle
from halovae.bundle.graphs import read_inlined
from halovae.bundle.manifest import Run
from halovae.bundle.sizes import evaluate
from halovae.exporters.rewrites import winograd
from halovae.exporters.rewrites.table import REWRITES
from halovae.models.nn.layers import Chain, Conv, FrameAttention, GroupNorm, NearestUp, PixelNorm, ShuffleUp
from halovae.tools.inspect import describe


def counted(folder, part, program):
    """Multiplications at 16x16 latents, from the ONNX files themselves."""
    bundle, total = Bundle(folder), 0
    stages = bundle.part(part).stages
    for stage in (stages[step.stage] for step in bundle.part(part).programs[program].steps if isinstance(step, Run)):
        graph = ir.to_proto(read_inlined(bundle.graph(stage)))
        del graph.graph.value_info[:]
        for port, spec in zip(graph.graph.input, stage.inputs, strict=True):
            for dim, size in zip(
                port.type.tensor_type.shape.dim, spec.resolve(bundle.manifest.sizes(16, 16, 16)), strict=True
            ):
                dim.dim_value = size
        graph = onnx.shape_inference.infer_shapes(graph, strict_mode=True, data_prop=True).graph
        shapes = {
            v.name: [d.dim_value for d in v.type.tensor_type.shape.dim] for v in (*graph.value_info, *graph.output)
        }
        shapes |= {weight.name: weight.dims for weight in graph.initializer}
        total += sum(
            math.prod(shapes[n.output[0]]) * math.prod(shapes[n.input[1]][1:])
            for n in graph.node
            if n.op_type == "Conv"
        )
    return total


class OnePerChunk(nn.Module):
    """Lets a layer under test be an encoder, whose steady chunks have four frames."""

    def forward(self, x):
        frames = [x[:, :, t : t + 1] for t in range(x.shape[2])]
        groups = [frames[:1], *(frames[t : t + 4] for t in range(1, len(frames), 4))] if len(frames) % 2 else [frames]
        return torch.cat([sum((f * (i + 2) for i, f in enumerate(group[1:])), group[0]) for group in groups], dim=2)


def encoder(make, outputs=8, stride=1):
    return {"make": lambda: Chain(make(), OnePerChunk()), "part": "encoder", "channels": (8, outputs), "stride": stride}


def decoder(make, stride, time_stride):
    return {"make": make, "part": "decoder", "channels": (8, 8), "stride": stride, "time_stride": time_stride}


# (rewrite, layers, the program that gains, how many times fewer multiplications it has at least)
CASES = [
    ("first-frame", encoder(lambda: Conv(8, 8)), 0, 3),
    ("first-frame", encoder(lambda: Conv(8, 8, time="zeros")), 0, 3),
    ("winograd-4", encoder(lambda: Conv(8, 8)), -1, 2),
    ("winograd-4", encoder(lambda: Conv(8, 8, (3, 1), time="zeros")), -1, 2),
    ("winograd-2", encoder(lambda: Conv(8, 8, stride=(1, 2), space="reflect"), stride=2), -1, 1.5),
    ("nearest-fold", decoder(lambda: Chain(nn.SiLU(), NearestUp(8, 8)), 2, None), -1, 1.99),
    # So few channels gain nothing beside the sixteen that carry the bias; the full-size count is tested below.
    ("shuffle-fold", decoder(lambda: Chain(ShuffleUp(8, 2), ShuffleUp(8, 2), ShuffleUp(8, 1)), 8, 4), -1, 0.7),
    ("narrow-output", encoder(lambda: Conv(8, 2), outputs=2), -1, 1),
    ("narrow-output", encoder(lambda: Conv(8, 2, time="zeros"), outputs=2), -1, 1),
    ("attention-fold", encoder(lambda: FrameAttention(8, GroupNorm(2, 8))), -1, 2),
    ("attention-fold", encoder(lambda: FrameAttention(8, PixelNorm(8))), -1, 2),
]


def test_every_rewrite_has_a_case():
    assert {case[0] for case in CASES} == set(REWRITES)


@pytest.mark.parametrize(("name", "layers", "program", "gain"), CASES, ids=[case[0] for case in CASES])
@pytest.mark.parametrize("layout", ["planar", "channels-last"])
def test_exact_in_float64(tmp_path, name, layers, program, gain, layout):
    part = layers["part"]
    x = noise(1, 8, 13 if part == "encoder" else 4, 6, 4).double()
    graphs = []
    for folder, rewrites in ((tmp_path / "off", []), (tmp_path / "on", [name])):
        model, _ = layer_vae(folder, rewrites=rewrites, layout=layout, **layers)
        for tiles in (1, 3):
            assert error(run_part(load(folder, tiles=tiles), part, x), model.run(part, x)) < 1e-13
        graphs.append(Bundle(folder).part(part).stages.keys())
    assert graphs[0] != graphs[1]
    assert counted(tmp_path / "off", part, program) >= gain * counted(tmp_path / "on", part, program) > 0


@pytest.mark.parametrize("size", [2, 4])
def test_winograds_input_transform_cannot_overflow(size):
    assert winograd.transforms(size).inputs.abs().sum(1).max() <= 1 + 1e-12


@pytest.mark.parametrize(("norm", "convolutions"), [(lambda: PixelNorm(8), 6), (nn.SiLU, 1)])
def test_float16_uses_winograd_only_after_a_norm(tmp_path, norm, convolutions):
    layer_vae(tmp_path, rewrites=["winograd-4"], dtype="float16", **encoder(lambda: Chain(norm(), Conv(8, 8))))
    part = Bundle(tmp_path).part("encoder")
    graph = onnx.load(tmp_path / part.stages[part.programs[-1].steps[-1].stage].graph).graph
    assert sum(node.op_type == "Conv" for node in graph.node) == convolutions


def test_inspect_counts_what_the_graphs_hold(bundle, exported):
    facts = describe(bundle, (128, 128))["parts"]["decoder"]
    assert facts["conv_multiplications"] == counted(bundle, "decoder", -1)
    assert facts["conv_multiplications_before"] == counted(exported(rewrites=()), "decoder", -1)


@pytest.mark.parametrize(("family", "gain"), [("seedvr2", 2.15), ("wan2.1", 1.8)])
def test_full_size_decoders_multiply_less(hollow, family, gain):
    part = hollow(family, "float32", ("decoder",)).part("decoder")
    sizes = {"h": 16, "w": 16, "full": 16}
    stages = [part.stages[step.stage] for step in part.programs[-1].steps if isinstance(step, Run)]
    after = sum(evaluate(stage.conv_multiplications, sizes) for stage in stages)
    assert evaluate(part.plain_multiplications, sizes) >= gain * after
