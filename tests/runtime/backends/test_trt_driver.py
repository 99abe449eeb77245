"""The engine driver against a double of TensorRT's runtime, and the double against the rules."""

import logging
import re
import shlex
import shutil
import sys
from types import SimpleNamespace

import pytest
import torch
from support import error, noise, run_part, stream_part

import halovae
from halovae.bundle.folder import Bundle
from halovae.cli import main
from halovae.errors import BackendError, InputError
from halovae.runtime.backends import choice
from halovae.runtime.backends.tensorrt.backend import logger_for
from halovae.runtime.planning.geometry import Geometry
from halovae.tools.validation.metrics import TOLERANCES

trt = pytest.importorskip("tensorrt_rtx")
trt_double = pytest.importorskip("trt_double")

RTX = "tensorrt-rtx"
LATENTS = noise(1, 4, 1, 3, 2)


@pytest.fixture
def small(gpu, exported, tmp_path):
    """A bundle of few stages, with no engines yet."""
    return shutil.copytree(exported(whole=True, parts=("decoder",)), tmp_path / "a bundle")


@pytest.fixture
def built(small):
    halovae.build(small, backend=RTX, max_size=(32, 24), memory="1GiB")
    return small


def load(path, backend=RTX, **options):
    return halovae.load(path, backend=backend, device="cpu", **options)


def mend(raised):
    """Run the command that an error names."""
    assert main(shlex.split(re.search("`halovae (.*)`", str(raised.value))[1])) == 0


def decodes(model, path, latents=LATENTS):
    with load(path) as vae:
        return error(vae.decode(latents), model.decode(latents)) < 1e-4


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_results_match_the_eager_model(gpu, model, exported, tmp_path, dtype):
    path = shutil.copytree(exported(dtype=dtype), tmp_path / "bundle")
    halovae.build(path, backend=RTX, max_size=(40, 32))
    layouts = {spec.channels_last for stage, _ in gpu.built for spec in stage.inputs}
    assert layouts == {False, dtype == "float16"}
    with load(path) as vae:
        for tiles, latents, rows, columns in [(1, 3, 5, 4), (2, 3, 5, 3), (3, 1, 3, 4), (1, 2, 1, 1)]:
            vae._executor.tiles = tiles
            pixels = noise(1, 3, 4 * latents - 3, 8 * rows, 8 * columns)
            for part, x in (("encoder", pixels), ("decoder", noise(1, 4, latents, rows, columns))):
                assert error(run_part(vae, part, x), model.run(part, x)) < TOLERANCES[dtype]
        x = noise(2, 4, 3, 2, 2)
        assert error(stream_part(vae, "decoder", x, [2, 1]), model.decode(x)) < TOLERANCES[dtype]
    assert gpu.errors == []


def test_bands_keep_to_the_profile_and_share_one_scratch(gpu, model, bundle, tmp_path):
    path = shutil.copytree(bundle, tmp_path / "bundle")
    halovae.build(path, backend=RTX, max_size=(48, 16), tiles=3)
    x = noise(1, 4, 2, 6, 2)
    with load(path, tiles=1) as vae:
        assert error(vae.decode(x), model.decode(x)) < 1e-4
        assert vae._executor.last_plan.arrangement.tiles == 3
        needs = [engine.scratch_bytes for engine, _ in vae._executor.backend._loaded.values()]
    ((_, size),) = gpu.scratches
    assert min(needs) == 0 < max(needs) <= size < max(needs) + trt_double.ALIGNMENT


def test_the_nearest_gpu_count_wins_and_then_the_tightest_size(gpu, bundle, tmp_path):
    path = shutil.copytree(bundle, tmp_path / "bundle")
    for side, gpus in [(32, 1), (64, 1), (96, 4)]:
        halovae.build(path, backend=RTX, max_size=(side, side), gpus=gpus)
    backend = load(path)._executor.backend
    for (full, across, ranks), side in {(4, 4, 1): 4, (4, 5, 1): 8, (4, 4, 2): 4, (4, 4, 3): 12, (9, 1, 1): 12}.items():
        assert backend.limits("decoder", Geometry(full, across, ranks=ranks)).full == side


def test_each_size_runs_on_its_own_build(model, built):
    halovae.build(built, backend=RTX, max_size=(16, 48))
    with load(built) as vae:
        for x in (noise(1, 4, 2, 4, 3), noise(1, 4, 2, 2, 6), noise(1, 4, 2, 3, 1)):
            assert error(vae.decode(x), model.decode(x)) < 1e-4


def test_engines_are_destroyed_before_their_runtime(gpu, built):
    backend = choice.open_backend(RTX, Bundle(built), torch.device("cpu"), False, False)
    assert backend.scratch(backend.bundle.part("decoder").stages, backend.limits("decoder", Geometry(1, 1))) > 0
    del backend
    assert not gpu.runtimes
    assert gpu.errors == []


@pytest.mark.parametrize(
    "method",
    [
        "deserialize_cuda_engine",
        "create_execution_context",
        "set_input_shape",
        "get_tensor_shape",
        "set_device_memory",
        "set_tensor_address",
        "execute_async_v3",
    ],
)
def test_a_failing_call_raises_with_tensorrts_message(gpu, model, built, method):
    with load(built), load(built) as vae:  # the first one's logger is the one that TensorRT keeps
        gpu.failing = method
        with pytest.raises(BackendError, match=f"could not .*: {method}: injected failure"):
            vae.decode(LATENTS)
        gpu.failing = None
        assert error(vae.decode(LATENTS), model.decode(LATENTS)) < 1e-4


def test_an_engine_with_another_layout_is_refused(built, monkeypatch):
    monkeypatch.setattr(trt_double.ICudaEngine, "get_tensor_format", lambda *_: trt.TensorFormat.CHW32)
    with pytest.raises(BackendError, match=r"in0 .*LINEAR.*CHW32.*delete .* and run `halovae build"):
        load(built).decode(LATENTS)


def test_an_engine_deleted_after_loading(model, built):
    vae = load(built)
    shutil.rmtree(built / "engines")
    with pytest.raises(BackendError, match="cannot read") as raised:
        vae.decode(LATENTS)
    mend(raised)
    assert error(vae.decode(LATENTS), model.decode(LATENTS)) < 1e-4


@pytest.mark.parametrize("size", [(5, 3), (4, 4)])
def test_a_size_beyond_the_engines(model, built, size):
    x = noise(1, 4, 1, *size)
    with pytest.raises(InputError, match=f"{8 * size[0]}x{8 * size[1]} is beyond .* built for 32x24") as raised:
        load(built).decode(x)
    mend(raised)
    assert decodes(model, built, x)


def damage(path, kind, monkeypatch):
    engine, record = (next(path.glob(f"engines/*/*.{suffix}")) for suffix in ("engine", "json"))
    match kind:
        case "version":
            monkeypatch.setattr(trt, "__version__", "99.0")
        case "truncated":
            engine.write_bytes(engine.read_bytes()[:-1])
        case "altered":
            engine.write_bytes(engine.read_bytes().replace(b"in0", b"in9"))
        case "missing":
            engine.unlink()
        case "cut record":
            record.write_bytes(record.read_bytes()[:50])
        case "altered record":
            record.write_text(record.read_text().replace('"band": 4', '"band": 9'))
        case "no record":
            record.unlink()


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        ("version", r"built with tensorrt-rtx .* and this is 99\.0"),
        ("truncated", r"\.engine is truncated or altered"),
        ("altered", r"\.engine is truncated or altered"),
        ("missing", r"cannot read .*\.engine"),
        ("cut record", r"\.json is damaged"),
        ("altered record", r"\.json is damaged"),
        ("no record", "has no tensorrt-rtx engines"),
    ],
)
def test_unusable_engines_are_an_error_or_are_passed_over(model, built, monkeypatch, caplog, kind, reason):
    monkeypatch.setitem(choice._FASTEST_FIRST, "cpu", (RTX, "onnxruntime"))
    assert load(built, None).backend == RTX
    damage(built, kind, monkeypatch)
    with caplog.at_level(logging.INFO, "halovae"):
        assert load(built, None).backend == "onnxruntime"
    assert re.search(f"passing over {RTX}: .*{reason}", caplog.text)
    with pytest.raises(BackendError, match=f"{reason}.*run `halovae build '.*' --backend {RTX} --max-size") as raised:
        load(built)
    if "record" not in kind:
        assert str(raised.value).endswith(f"32x24 --memory {2**30}`")
        mend(raised)
        assert decodes(model, built)


def test_a_damaged_build_does_not_spoil_another(model, built, monkeypatch, caplog):
    damage(built, "truncated", monkeypatch)
    halovae.build(built, backend=RTX, max_size=(64, 64))
    assert decodes(model, built)
    assert "truncated or altered" in caplog.text


def test_engines_from_another_gpu(gpu, small, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt", trt)
    monkeypatch.setattr(trt, "__version__", "11.1.0")
    with monkeypatch.context() as building:
        building.setattr(torch.cuda, "is_available", lambda: True)
        building.setattr("halovae.engines.build.gpu_name", lambda _: gpu.name)
        halovae.build(small, backend="tensorrt", max_size=(32, 24))
    assert load(small, "tensorrt").backend == "tensorrt"
    gpu.name = "Other (sm90)"
    with pytest.raises(BackendError, match=r"for Double \(sm89\).* on Other \(sm90\); run `halovae build .* 32x24`"):
        load(small, "tensorrt")


def test_the_real_driver_wants_a_cuda_device(bundle):
    with pytest.raises(BackendError, match="needs a CUDA device"):
        load(bundle)


@pytest.fixture
def call(gpu, built):
    """A legal call of an engine with several outputs, as parts that a test can spoil before `run`."""
    backend = load(built)._executor.backend
    (build,) = backend._builds
    key, stage = next(iter(backend.bundle.part("decoder").stages.items()))
    runtime = trt.Runtime(logger_for(trt))
    engine = runtime.deserialize_cuda_engine((built / build.engines["decoder"][key].path).read_bytes())
    names, step = list(engine._plan["ports"]), 2**18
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


def test_the_double_runs_a_legal_call_and_poisons_the_scratch(gpu, call):
    assert run(call) is True
    assert gpu.errors == []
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
def test_the_double_refuses(gpu, call, violation):
    VIOLATIONS[violation](call)
    assert run(call) is False
    assert violation in gpu.errors[0]
    assert logger_for(trt).errors[-1] == gpu.errors[-1]


def test_the_double_refuses_bad_engines_and_lifetimes(gpu, call):
    assert call.runtime.deserialize_cuda_engine(b"vtrt") is None
    assert call.engine.create_execution_context() is None
    del call.runtime, call.engine
    assert [message.split(": ")[-1] for message in gpu.errors] == [
        "not an engine",
        "it would own its scratch",
        "an ICudaEngine outlived its owner",
    ]


def test_the_double_has_only_the_real_names():
    with pytest.raises(AttributeError, match="execute_async_v2"):
        type("IExecutionContext", (trt_double.Specced,), {"execute_async_v2": lambda self: True})
