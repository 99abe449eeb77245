"""Each kernel against the body of its operator."""

import math

import numpy as np
import pytest
import torch
from operator_cases import CASES, epilogue
from support import noise, slow
from triton.runtime import interpreter

from halovae.bundle.graphs import spec_of
from halovae.exporters.ir.arithmetic import identity
from halovae.runtime.backends.triton import blocks, graph
from halovae.runtime.backends.triton import stage as stage_module
from halovae.runtime.backends.triton.check import kernel_error
from halovae.runtime.backends.triton.kernels import common
from halovae.runtime.backends.triton.kernels import copy as copy_module
from halovae.runtime.backends.triton.kernels import epilogue as epilogue_module
from halovae.runtime.backends.triton.kernels.copy import copy, dense, store_result
from halovae.runtime.backends.triton.repeats import most_repeats, with_leading_frames_as_past
from halovae.runtime.backends.triton.stage import LAUNCHERS, fused_function
from halovae.runtime.backends.tuning import BlockShape, Tuning

TOLERANCES = {"float32": 2e-6, "float16": 2e-3, "bfloat16": 2e-2}  # a few roundings
COMPOUNDS = {kind for kind in LAUNCHERS if kind.__module__ == graph.__name__}  # test_compounds.py has these


def test_every_launcher_has_a_case():
    assert {type(case.operator) for case in CASES.values()} == set(LAUNCHERS) - COMPOUNDS


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("name", CASES)
def test_a_size_that_fills_no_block(tmp_path, triton_device, name, dtype):
    step = CASES[name].step(dtype, tmp_path)
    assert kernel_error(step, {"h": 2, "w": 3, "full": 5, "n": 1}, triton_device) < TOLERANCES[dtype]


@pytest.mark.parametrize("name", CASES)
@pytest.mark.blocks_of_a_gpu
def test_several_blocks_and_a_batch(tmp_path, triton_device, monkeypatch, name):
    monkeypatch.setattr(blocks, "SCORES_AT_ONCE", 2**11)
    monkeypatch.setattr(blocks, "queries_at_once", blocks.queries_at_once.__wrapped__)  # without its cache
    step = CASES[name].step("float32", tmp_path)
    wide = ("gate", "rotary", "frame attention", "rearrange: repeat", "prologue: group norm", "epilogue: F(4,3)")
    sizes = {"h": 7, "w": 11, "full": 9, "n": 2} if name.startswith(wide) else {"h": 23, "w": 47, "n": 2}
    assert kernel_error(step, sizes, triton_device) < TOLERANCES["float32"]


@pytest.mark.parametrize("step", [1, 3])
def test_a_window_of_a_delay_line_is_a_loop(step):
    """Unrolled, LTX's 34 frames would not fit in a thread's registers."""
    operator = with_leading_frames_as_past(CASES[f"prologue: a window that slides by {step}"].operator)
    assert (operator.frames, most_repeats(operator)) == (4 * step, 4)


TUNED = ["prologue: group norm, F(4,3)", "epilogue: F(4,3), residual, moments", "delay: both ends of the clip"]
TUNED += ["add_norm: sum, layer norm", "rotary: half-split, norm", "gate", "modulate"]


@pytest.mark.ptx
@pytest.mark.parametrize("shape", [BlockShape(128), slow(BlockShape(512)), BlockShape(256, growth=2)], ids=str)
@pytest.mark.parametrize("name", TUNED)
def test_a_tuned_block(tmp_path, triton_device, name, shape):
    tuning = Tuning(blocks={name.partition(":")[0]: shape})
    sizes = {"h": 3, "w": 3, "n": 1} if name == "gate" else {"h": 13, "w": 21, "n": 1}
    assert kernel_error(CASES[name].step("float16", tmp_path), sizes, triton_device, tuning) < TOLERANCES["float16"]


@pytest.mark.parametrize("size", [1, 2, 3, 7, 720, 1280, 2**16 + 1, 2**31 - 1])
def test_the_copy_kernels_multiplier_divides_exactly(size):
    axis, largest = copy_module._table_row(size, 0, 0), 2**31 - 1
    last_multiple = largest // size * size
    for index in (0, size - 1, size, last_multiple - 1, last_multiple, largest):
        assert 2 * index * axis.multiplier >> 32 + axis.shift == index // size
    assert axis.multiplier < 2**32


@pytest.mark.ptx
def test_moments_do_not_cancel_and_repeat_exactly(tmp_path, triton_device, monkeypatch):
    monkeypatch.setattr(epilogue_module, "_BLOCKS_AT_ONCE", 2)  # so that each lane merges several
    step = epilogue(64, [(1, 1)], identity(1), bias=False, groups=2).step("float32", tmp_path)
    x = 3000 + noise(1, 64, 29, 31) + torch.linspace(0, 2, 29)[:, None]  # E[x^2] - E[x]^2 would be off by about 1
    results = []
    for _ in range(2):
        outputs = [common.empty(shape, x.dtype, triton_device, True) for shape in (x.shape, (2, 1, 2))]
        fused_function(step.call)([x.to(triton_device)], outputs, {})
        results.append(outputs[1].cpu())
    variance, mean = torch.var_mean(x.double().view(1, 2, -1), dim=2, correction=0)
    assert torch.allclose(results[0].double(), torch.stack([mean, variance]), rtol=2e-4, atol=0)
    assert torch.equal(*results)


def test_copy_casts_and_takes_any_strides(triton_device):
    source = noise(3, 20, 4, 5).to(triton_device)
    for view in (source, source[:, 3:11], source[1:, :, :1].expand(-1, -1, 6, -1), source.transpose(0, 3)):
        assert torch.equal(dense(view), view) and dense(view).stride(1) == 1
        target = torch.full(view.shape, math.nan, dtype=torch.float16, device=triton_device)
        copy(target, view)
        assert torch.equal(target, view.half())


@pytest.mark.parametrize("value", [0.5, math.nan, math.inf, -math.inf])
@pytest.mark.ptx
def test_the_last_kernel_checks_before_it_clamps(triton_device, value):
    band = (2 * noise(2, 1, 3, 19, 21)).half().to(triton_device)
    band[0, 0, 1, 3, 4] = value  # in the first block, whose verdict the second must not undo
    result = torch.zeros(2, 1, 3, 30, 21, dtype=torch.float16, device=triton_device)
    verdicts = torch.zeros(3, dtype=torch.int32, device=triton_device)
    store_result(result[..., 5:24, :], band, (-1.0, 1.0), verdicts[1:2])
    assert verdicts.tolist() == [0, int(value != 0.5), 0]
    expected = torch.nn.functional.pad(band.clamp(-1, 1), (0, 0, 5, 6))
    assert torch.allclose(result, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.usefixtures("interpreter")
@pytest.mark.parametrize(
    "name",
    [
        "prologue: group norm, F(4,3)",
        "prologue: reflect, (1, 1, 1, 1), halo axis 0",
        "epilogue: F(4,3), residual, moments",
        "epilogue: shuffle",
        "delay: inside the clip",
        "rearrange: channels to frames",
        "rearrange: mean",
        "add_norm: sum, layer norm",
        "rotary: a table per item and head",
        "gate",
        "modulate",
    ],
)
def test_offsets_are_64_bit(tmp_path, monkeypatch, name):
    """Runs only the last program of a launch, on tensors of over 2^31 elements that are mapped from sparse files."""
    step, sizes = CASES[name].step("float16", tmp_path), {"h": 16384, "w": 16384 - 8, "full": 1, "n": 2}
    if name == "gate":
        sizes |= {"h": 1024, "w": 1024}
    if name == "modulate":
        sizes |= {"h": 4096, "w": 4096}

    tensors = []  # all that a kernel may touch
    stored = []  # the addresses that it wrote

    def sparse(value):
        spec = spec_of(value)
        shape, dtype = spec.resolve(sizes), getattr(torch, spec.dtype)
        with (tmp_path / f"{len(tensors)}.bin").open("wb") as file:
            file.truncate(spec.nbytes(sizes))
        flat = torch.from_file(file.name, shared=True, size=math.prod(shape), dtype=dtype)
        tensors.append(flat)
        return flat.as_strided(shape, common.empty(shape, dtype, "meta", step.channels_last).stride())

    inputs = [sparse(value) for value in step.call.inputs.values()]
    outputs = [sparse(value) for value in step.call.outputs.values()]
    assert outputs[0].numel() > 2**31
    builder = interpreter.InterpreterBuilder
    run = interpreter.InterpretedFunction.run
    load, store = builder.create_masked_load, builder.create_masked_store

    def last_program(kernel, grid, **arguments):
        tensors.extend(arg for arg in arguments.values() if isinstance(arg, torch.Tensor))
        full_grid = (*grid, 1, 1)[:3]
        last_index = [count - 1 for count in full_grid]
        monkeypatch.setattr(builder, "set_grid_dim", lambda self, *_: setattr(self, "grid_dim", full_grid))
        monkeypatch.setattr(builder, "set_grid_idx", lambda self, *_: setattr(self, "grid_idx", last_index))
        run(kernel, grid=(1,), **arguments)

    def checked_addresses(pointers, mask):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)]
        storages = [tensor.untyped_storage() for tensor in tensors]
        hits = [(s.data_ptr() <= addresses) & (addresses < s.data_ptr() + s.nbytes()) for s in storages]
        assert np.any(hits, axis=0).all(), "an offset has wrapped around"
        return addresses.tolist()

    def checked_load(self, pointers, mask, *rest):
        checked_addresses(pointers, mask)
        return load(self, pointers, mask, *rest)

    def checked_store(self, pointers, value, mask, *rest):
        stored.extend(checked_addresses(pointers, mask))
        return store(self, pointers, value, mask, *rest)

    monkeypatch.setattr(interpreter.InterpretedFunction, "run", last_program)
    monkeypatch.setattr(interpreter.GridExecutor, "_restore_args_dev", lambda *_: None)  # it would copy each tensor
    monkeypatch.setattr(builder, "create_masked_load", checked_load)
    monkeypatch.setattr(builder, "create_masked_store", checked_store)
    monkeypatch.setattr(epilogue_module, "_BLOCKS_AT_ONCE", 2**17)
    fused_function(step.call)(inputs, outputs, sizes)
    for output in outputs:
        if output.numel() > 2**31:
            last_element = output.data_ptr() + output.nbytes - output.element_size()
            assert last_element in stored


def test_a_pointwise_convolution_in_pieces(monkeypatch):
    monkeypatch.setattr(stage_module, "_MOST_ELEMENTS", 100)
    x, filters, bias = noise(2, 6, 5, 7).contiguous(memory_format=torch.channels_last), noise(4, 6, 1, 1), noise(4)
    y = torch.full((2, 4, 5, 7), math.nan).contiguous(memory_format=torch.channels_last)
    stage_module.pointwise_conv(y, x, filters, bias)
    assert torch.allclose(y, torch.conv2d(x, filters, bias), atol=1e-5)
