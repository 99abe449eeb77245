"""Each rewrite alone, in float64: it changes nothing but the work."""

from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from layer_bundles import layer_vae, load
from onnx.reference import ReferenceEvaluator
from support import error, noise, run_part, slow
from torch import nn

from halovae._util.winograd import transforms
from halovae.bundle.folder import Bundle
from halovae.bundle.graphs import read_inlined
from halovae.bundle.manifest import SPATIAL_WINOGRAD, evaluate
from halovae.exporters.rewrites.table import REWRITES
from halovae.exporters.rewrites.taps import POINTS
from halovae.models.nn.layers import Chain, Conv, FrameAttention, GroupNorm, NearestUp, PixelNorm, ShuffleUp
from halovae.tools.inspect import describe

FIRST, STEADY = 0, -1  # indices among a part's programs


def conv_multiplications(folder, part_name, program_index):
    """Counts a program's multiplications at 16x16 latents, by running the ONNX files themselves on zeros."""
    bundle = Bundle(folder)
    part = bundle.part(part_name)
    sizes = bundle.manifest.sizes(lines=16, across=16, full=16)
    total = 0
    for run in part.programs[program_index].runs:
        stage = part.stages[run.stage]
        model = ir.to_proto(ir.external_data.load_to_model(read_inlined(bundle.graph(stage))))
        inputs = zip(model.graph.input, stage.inputs, strict=True)
        zeros = {port.name: np.zeros(spec.resolve(sizes), spec.dtype) for port, spec in inputs}
        tensors = ReferenceEvaluator(model).run(None, zeros, intermediate=True)
        for node in model.graph.node:
            if node.op_type == "Conv":
                total += tensors[node.output[0]].size * tensors[node.input[1]][0].size
    return total


class OnePerChunk(nn.Module):
    """Makes one frame of each chunk, so that the layer before it can be an encoder, with steady chunks of four frames.

    Each frame of a chunk has another weight, so that frames in the wrong order change the result.
    """

    def forward(self, x):
        frames = [x[:, :, t : t + 1] for t in range(x.shape[2])]
        starts_clip = len(frames) % 4 == 1
        results = [frames.pop(0)] if starts_clip else []
        for start in range(0, len(frames), 4):
            a, b, c, d = frames[start : start + 4]
            results.append(a + b * 2 + c * 3 + d * 4)
        return torch.cat(results, dim=2)


def encoder(make, outputs=8, stride=1):
    """Returns the arguments of `layer_vae` for an encoder that is the layer `make()`."""
    return {"make": lambda: Chain(make(), OnePerChunk()), "part": "encoder", "channels": (8, outputs), "stride": stride}


def decoder(make, stride, time_stride):
    return {"make": make, "part": "decoder", "channels": (8, 8), "stride": stride, "time_stride": time_stride}


def three_shuffles():
    return Chain(ShuffleUp(8, rate=2), ShuffleUp(8, rate=2), ShuffleUp(8, rate=1))


class Case(NamedTuple):
    rewrite: str
    layers: dict
    gain: float  # the rewrite divides the multiplications by at least this
    program: int = STEADY  # the one that gains


CASES = [
    Case("first-frame", encoder(lambda: Conv(8, 8)), gain=3, program=FIRST),
    Case("first-frame", encoder(lambda: Conv(8, 8, time="zeros")), gain=3, program=FIRST),
    Case("winograd-4", encoder(lambda: Conv(8, 8)), gain=2),
    Case("winograd-4", encoder(lambda: Conv(8, 8, filter_size=(3, 1), time="zeros")), gain=2),
    Case("winograd-2", encoder(lambda: Conv(8, 8, stride=(1, 2), space="reflect"), stride=2), gain=1.5),
    Case("nearest-fold", decoder(lambda: Chain(nn.SiLU(), NearestUp(8, 8)), stride=2, time_stride=None), gain=1.99),
    # So few channels gain nothing beside the sixteen that carry the bias; the full-size count is tested below.
    Case("shuffle-fold", decoder(three_shuffles, stride=8, time_stride=4), gain=0.7),
    Case("narrow-output", encoder(lambda: Conv(8, 2), outputs=2), gain=1),
    Case("narrow-output", encoder(lambda: Conv(8, 2, time="zeros"), outputs=2), gain=1),
    Case("attention-fold", encoder(lambda: FrameAttention(8, GroupNorm(2, 8))), gain=2),
    Case("attention-fold", encoder(lambda: FrameAttention(8, PixelNorm(8))), gain=2),
]


def test_every_rewrite_has_a_case():
    assert {case.rewrite for case in CASES} == set(REWRITES) - {SPATIAL_WINOGRAD}  # a backend applies that one


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.rewrite)
@pytest.mark.parametrize("layout", [slow("planar"), "channels-last"])
def test_exact_in_float64(tmp_path, case, layout):
    part = case.layers["part"]
    x = noise(1, 8, 13 if part == "encoder" else 4, 6, 4).double()
    plain, rewritten = tmp_path / "plain", tmp_path / "rewritten"
    for folder, rewrites in ((plain, []), (rewritten, [case.rewrite])):
        model, _ = layer_vae(folder, rewrites=rewrites, layout=layout, **case.layers)
        for tiles in (1, 3):
            assert error(run_part(load(folder, tiles=tiles), part, x), model.run(part, x)) < 1e-13
    assert Bundle(plain).part(part).stages.keys() != Bundle(rewritten).part(part).stages.keys()
    before = conv_multiplications(plain, part, case.program)
    after = conv_multiplications(rewritten, part, case.program)
    assert before >= case.gain * after > 0


@pytest.mark.parametrize("size", [2, 4])
def test_winograds_input_transform_cannot_overflow(size):
    assert transforms(POINTS[size]).inputs.abs().sum(dim=1).max() <= 1 + 1e-12


def test_a_float16_upsampler_takes_winograd_and_does_not_overflow(tmp_path):
    """Frames of alternating sign are the worst for the transforms. The result is within a factor of 2 of the limit."""
    layers = decoder(lambda: Chain(Conv(8, 8, (1, 1)), ShuffleUp(8, rate=1)), stride=2, time_stride=1)
    model, bundle = layer_vae(tmp_path, rewrites=["shuffle-fold", "winograd-4"], dtype="float16", **layers)
    _, direct = layer_vae(tmp_path / "direct", rewrites=["shuffle-fold"], dtype="float16", **layers)
    sizes = {"h": 16, "w": 16, "full": 16, "n": 1}

    def multiplications(part, program):
        return sum(evaluate(part.stages[run.stage].conv_multiplications, sizes) for run in program.runs)

    rewritten, plain = Bundle(bundle).part("decoder"), Bundle(direct).part("decoder")
    assert multiplications(rewritten, rewritten.long_programs[-1]) < 0.6 * 4 * multiplications(
        plain, plain.programs[-1]
    )
    x = noise(1, 8, 1, 6, 4).double() * torch.tensor([1, -1] * 5).view(10, 1, 1)
    x *= 33000 / max(model.decode(x).abs().max(), x.abs().max())
    assert error(load(bundle).decode(x), model.decode(x)) < 3e-3


@pytest.mark.parametrize("gain", [1e-7, 1.0, 1e7])
def test_bfloat16_has_float16_operands_whatever_the_size_of_its_weights(tmp_path, gain):
    layers = decoder(lambda: Chain(PixelNorm(8), Conv(8, 8)), stride=1, time_stride=1)
    model, bundle = layer_vae(tmp_path, rewrites=["winograd-4"], dtype="bfloat16", conv_gain=gain, **layers)
    part = Bundle(bundle).part("decoder")
    graph = read_inlined(Bundle(bundle).graph(part.stages[part.long_programs[-1].runs[-1].stage])).graph
    assert [node.inputs[1].dtype for node in graph if node.op_type == "Conv"] == [ir.DataType.FLOAT16] * 6
    x = noise(1, 8, 9, 6, 4).bfloat16().double()
    assert error(load(bundle).decode(x), model.decode(x)) < 4e-3  # about what rounding the result twice would cost


@pytest.mark.parametrize(("norm", "convolutions"), [(lambda: PixelNorm(8), 6), (nn.SiLU, 1)])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_plain_half_filter_takes_winograd_only_after_a_norm(tmp_path, norm, convolutions, dtype):
    layer_vae(tmp_path, rewrites=["winograd-4"], dtype=dtype, **encoder(lambda: Chain(norm(), Conv(8, 8))))
    part = Bundle(tmp_path).part("encoder")
    last_stage = part.stages[part.programs[STEADY].runs[-1].stage]
    graph = onnx.load(tmp_path / last_stage.graph).graph
    assert sum(node.op_type == "Conv" for node in graph.node) == convolutions


def test_inspect_counts_what_the_graphs_hold(bundle, exported):
    facts = describe(bundle, (128, 128))["parts"]["decoder"]
    assert facts["conv_multiplications"] == conv_multiplications(bundle, "decoder", STEADY)
    assert facts["conv_multiplications_before"] == conv_multiplications(
        exported(rewrites=(), parts=("decoder",)), "decoder", STEADY
    )


@pytest.mark.parametrize(("family", "gain"), [("seedvr2", 2.15), slow("wan2.1", 1.8)])
def test_full_size_decoders_multiply_less(hollow, family, gain):
    part = hollow(family, "float32", ("decoder",)).part("decoder")
    sizes = {"h": 16, "w": 16, "full": 16}
    stages = [part.stages[run.stage] for run in part.programs[STEADY].runs]
    after = sum(evaluate(stage.conv_multiplications, sizes) for stage in stages)
    assert evaluate(part.plain_multiplications, sizes) >= gain * after
