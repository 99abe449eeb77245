"""`halovae.compile`, against the modules that it is given."""

import copy
import logging

import pytest
import random_modules
import torch
from kernel_runners import interpreting
from random_modules import Layer
from support import buffers_of_nan, error, noise, slow
from torch import nn
from torch.nn import functional

import halovae
from halovae.bundle.operators import Epilogue, Prologue
from halovae.errors import CheckpointError, InputError
from halovae.exporters.frontend.model import from_module
from halovae.exporters.precision import choose_precisions
from halovae.runtime.backends.triton.graph import read_stage_graph

pytestmark = pytest.mark.usefixtures("shared_cache")


@pytest.mark.parametrize("seed", [*range(16), *map(slow, range(16, 80))])
def test_a_random_module_matches_or_is_refused_by_name(seed):
    random_modules.check(seed)


@pytest.mark.parametrize("seed", [80, *map(slow, range(81, 96))])
def test_a_random_module_on_the_kernels(seed):
    with interpreting(), buffers_of_nan():
        random_modules.check(seed, backend="triton")


@pytest.mark.exhaustive
@pytest.mark.parametrize("index", range(len(random_modules.unsupported(list, 4))))
def test_each_unsupported_layer_is_refused_by_its_name(index):
    module = nn.Sequential(nn.Conv2d(3, 4, 1), random_modules.unsupported(list, 4)[index]).eval()
    with pytest.raises(CheckpointError, match=r"^cannot export 1[ .]"):
        halovae.compile(module, noise(1, 3, 8, 8), device="cpu")


def seeded(*layers):
    module = nn.Sequential(*layers).eval().requires_grad_(False)
    for index, weight in enumerate(module.parameters()):
        weight.copy_(noise(*weight.shape, seed=index) * 0.3)
    return module


def upscaler():
    return seeded(nn.Conv2d(3, 8, 5, padding=2), nn.PReLU(8), nn.Conv2d(8, 12, 3, padding=1), nn.PixelShuffle(2))


def compiled(module, example=None, **options):
    return halovae.compile(module, noise(1, 3, 8, 8) if example is None else example, device="cpu", **options)


@pytest.mark.exhaustive
def test_on_ranks_of_its_own():
    module, x = upscaler(), noise(2, 3, 9, 5)
    fast = compiled(module, gpus=2)
    assert fast.vae.ranks == 2 and error(fast(x), module(x)) < 1e-4
    fast.close()


def test_the_cache_tells_modules_apart_by_their_weights_and_their_code(caplog):
    caplog.set_level(logging.INFO, "halovae")
    x, module = noise(1, 3, 5, 7), upscaler()
    with_other_weights, with_other_code = copy.deepcopy(module), nn.Sequential(*module, nn.Tanh())
    with_other_weights[1].weight.neg_()
    with_other_padding = copy.deepcopy(module)
    with_other_padding[0].padding_mode = "replicate"
    for each in (module, with_other_weights, with_other_code, with_other_padding):
        assert error(compiled(each)(x), each(x)) < 1e-4
    caplog.clear()
    compiled(upscaler())
    assert "already exported" in caplog.text


def test_a_module_in_half_stays_as_it_is():
    module = upscaler().half()
    before = copy.deepcopy(module.state_dict())
    x = noise(1, 3, 6, 4).half()
    with torch.inference_mode():
        result = compiled(module, x)(x)
    assert all(
        torch.equal(tensor, before[key]) and tensor.dtype == x.dtype for key, tensor in module.state_dict().items()
    )
    assert result.dtype == x.dtype and error(result, module.float()(x.float())) < 1e-3


def test_the_types_are_measured_on_a_small_input_whatever_the_stride():
    module, sides = seeded(nn.Conv2d(3, 4, 16, stride=16)), []
    model = from_module(module, noise(1, 3, 32, 32))
    model.decoder.register_forward_pre_hook(lambda _, inputs: sides.append(16 * inputs[0].shape[-1]))
    choose_precisions(model, {"decoder": None})
    assert set(sides) == {64}


def test_weights_that_a_layer_computes_in_every_call():
    class Merging(nn.Module):
        def __init__(self):
            super().__init__()
            self.parts, self.merged = nn.Parameter(noise(2, 3, 3, 3, 3)), nn.Conv2d(3, 3, 3, padding=1)

        def forward(self, x):
            self.merged.weight.data = self.parts.data.sum(dim=0)
            return self.merged(x)

    module, x = Merging().requires_grad_(False), noise(1, 3, 5, 6)
    assert error(compiled(module)(x), module(x)) < 1e-4


@pytest.mark.parametrize("only_if_needed", [False, True])
def test_a_module_that_pads_to_a_multiple_takes_only_multiples(only_if_needed):
    def padding_itself(x, layer):
        rows, columns = x.shape[2:]
        if only_if_needed and rows % 8 == 0 and columns % 8 == 0:
            return layer(x)
        return layer(functional.pad(x, (0, -columns % 8, 0, -rows % 8), "replicate"))[:, :, :rows, :columns]

    module, x = seeded(Layer(padding_itself, nn.Conv2d(3, 3, 3, padding=1))), noise(1, 3, 16, 24)
    fast = compiled(module)
    assert error(fast(x), module(x)) < 1e-4
    with pytest.raises(InputError, match="must be multiples of that; found 16x20"):
        fast(x[..., :20])


def test_a_branch_that_takes_two_large_sides_is_found():
    module = seeded(nn.Conv2d(3, 3, 1), Layer(lambda x: x / 2 if x.shape[2] > 3000 and x.shape[3] > 3000 else x))
    with pytest.raises(CheckpointError, match=r"cannot export 1 \(Layer\): it computes something else"):
        compiled(module)


def test_state_between_calls_is_refused():
    class Smoothing(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("level", torch.zeros(3, 1, 1))

        def forward(self, x):
            self.level += 1e-6
            return x + self.level

    with pytest.raises(CheckpointError, match=r"cannot export 1 \(Smoothing\): it keeps state"):
        compiled(seeded(nn.Conv2d(3, 3, 1), Smoothing()))


@pytest.mark.parametrize("layer", [nn.BatchNorm2d(3), nn.Dropout()])
def test_training_mode_is_refused(layer):
    with pytest.raises(CheckpointError, match=r"cannot export 1 .*call `eval\(\)`"):
        compiled(nn.Sequential(nn.Conv2d(3, 3, 1), layer))
    assert not getattr(layer, "num_batches_tracked", 0)


@pytest.mark.parametrize(
    ("module", "example", "message"),
    [
        (torch.relu, noise(1, 3, 8, 8), "a torch module"),
        (nn.Tanh(), noise(3, 8, 8), r"must be \(B, C, H, W\)"),
        (nn.Tanh(), noise(1, 3, 8, 8) / 0, "NaN or infinity"),
        (nn.Conv2d(4, 4, 1), noise(1, 3, 8, 8), "fails on `example`"),
        (Layer(lambda x: (x, x)), noise(1, 3, 8, 8), "must return one tensor"),
        (nn.AdaptiveAvgPool2d(1), noise(1, 3, 8, 8), "the result must be frames"),
    ],
)
def test_bad_arguments(module, example, message):
    with pytest.raises(halovae.HalovaeError, match=message):
        compiled(module, example)


def test_what_is_written_out_runs_in_the_fused_operators():
    def block(x, first, norm, second):
        y = norm(first(x))
        y = y * torch.sigmoid(y)
        y = y * torch.rsqrt(y.pow(2).mean(1, keepdim=True) + 1e-3) * 2
        return x + 0.2 * second(functional.pad(y, (1, 1, 1, 1), "reflect"))

    norm = nn.BatchNorm2d(3)
    layers = (Layer(block, nn.Conv2d(3, 3, 3, padding=1), norm, nn.Conv2d(3, 3, 3)), nn.PReLU(3))
    fast = compiled(
        seeded(*layers, nn.Upsample(scale_factor=2), nn.Conv2d(3, 3, 3, padding=1)), dtype="float16", backend="torch"
    )
    bundle = fast.vae._runtime.bundle
    steps = [
        step for stage in bundle.part("decoder").stages.values() for step in read_stage_graph(bundle.graph(stage)).steps
    ]
    assert {step.node.op_type for step in steps if step.call is None} == {"Conv"}
    assert {type(step.operator) for step in steps if step.call is not None} == {Prologue, Epilogue}
    assert any(step.operator.shuffle for step in steps if isinstance(step.operator, Epilogue))
