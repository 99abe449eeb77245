"""The double of TensorRT's runtime, against TensorRT's rules."""

from types import SimpleNamespace

import pytest
import torch
import trt_double
from trt_support import load, trt

from halovae.runtime.backends.tensorrt.library import call_with_errors, logger_for


@pytest.fixture
def call(fake_tensorrt, built):
    """A legal call of an engine with several outputs, as parts that a test can spoil before `run`."""
    backend = load(built)._executor.backend
    (build,) = backend._builds
    key, stage = next(iter(backend.bundle.part("decoder").stages.items()))
    runtime = trt.Runtime(logger_for(trt))
    engine = runtime.deserialize_cuda_engine((built / build.engines["decoder"][key].path).read_bytes())
    names = list(stage.ports)
    step = 2**18  # bytes from one tensor to the next
    block = torch.zeros((len(names) + 2) * step, dtype=torch.uint8)
    start = block.data_ptr() + -block.data_ptr() % step
    return SimpleNamespace(
        block=block,
        runtime=runtime,
        engine=engine,
        context=engine.create_execution_context(trt.ExecutionContextAllocationStrategy.USER_MANAGED),
        shapes={"in0": stage.inputs[0].resolve(backend.bundle.manifest.sizes(1, 1, 1))},
        addresses={name: start + index * step for index, name in enumerate(names, 1)},
        scratch=[start, engine.device_memory_size_v2],
        stream=trt_double.STREAM,
    )


def run(call):
    for name, shape in call.shapes.items():
        call.context.set_input_shape(name, shape)
    for name, address in call.addresses.items():
        call.context.set_tensor_address(name, address)
    if call.scratch:
        call.context.set_device_memory(*call.scratch)
    return call.context.execute_async_v3(call.stream)


def test_the_double_runs_a_legal_call_and_poisons_the_scratch(fake_tensorrt, call):
    assert run(call) is True
    assert fake_tensorrt.errors == []
    assert call.block[call.scratch[0] - call.block.data_ptr() :][: call.scratch[1]].eq(0xFF).all()


VIOLATIONS = {
    "shape is not set": lambda c: c.shapes.clear(),
    "outside the profile": lambda c: c.shapes.update(in0=(1, 4, 5, 1)),
    "address is not set": lambda c: c.addresses.pop("out0"),
    "in0 is null": lambda c: c.addresses.update(in0=0),
    "in0 is misaligned": lambda c: c.addresses.update(in0=c.addresses["in0"] + 128),
    "in0 overlaps out0": lambda c: c.addresses.update(in0=c.addresses["out0"]),
    "out0 overlaps out1": lambda c: c.addresses.update(out1=c.addresses["out0"]),
    "scratch overlaps out0": lambda c: c.addresses.update(out0=c.scratch[0]),
    "scratch overlaps in0": lambda c: c.addresses.update(in0=c.scratch[0]),
    "scratch is not set": lambda c: c.scratch.clear(),
    "scratch is null": lambda c: setattr(c, "scratch", [0, c.scratch[1]]),
    "scratch is misaligned": lambda c: setattr(c, "scratch", [c.scratch[0] + 128, c.scratch[1]]),
    "scratch is too small": lambda c: setattr(c, "scratch", [c.scratch[0], c.scratch[1] - 1]),
    "default stream": lambda c: setattr(c, "stream", 0),
    "owner was destroyed first": lambda c: delattr(c, "runtime"),
}


@pytest.mark.parametrize("violation", VIOLATIONS)
def test_the_double_refuses(fake_tensorrt, call, violation):
    VIOLATIONS[violation](call)
    result, logged = call_with_errors(run, call)
    assert result is False
    assert violation in fake_tensorrt.errors[0]
    assert logged[-1] == fake_tensorrt.errors[-1]


def test_the_double_refuses_bad_engines_and_lifetimes(fake_tensorrt, call):
    assert call.runtime.deserialize_cuda_engine(b"vtrt") is None
    assert call.engine.create_execution_context() is None
    del call.runtime, call.engine
    assert [message.split(": ")[-1] for message in fake_tensorrt.errors] == [
        "not an engine",
        "it would own its scratch",
        "an ICudaEngine outlived its owner",
    ]


def test_the_double_lays_tensors_out_as_tensorrt_does():
    assert trt_double.memory_layout("LINEAR", (2, 12, 3, 5)) == ([180, 15, 5, 1], 360)
    assert trt_double.memory_layout("HWC8", (2, 8, 3, 5)) == ([120, 1, 40, 8], 240)
    assert trt_double.memory_layout("HWC8", (2, 12, 3, 5)) == ([240, 1, 80, 16], 480)


def test_the_double_has_only_the_real_names():
    with pytest.raises(AttributeError, match="execute_async_v2"):
        type("IExecutionContext", (trt_double.StandIn,), {"execute_async_v2": lambda self: True})
