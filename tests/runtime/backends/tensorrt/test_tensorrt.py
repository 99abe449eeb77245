"""The TensorRT backend, against a double of TensorRT's runtime."""

import logging
import re
import shutil

import pytest
import torch
import trt_double
from layer_bundles import layer_vae
from support import error, noise, run_part, set_tiles, slow, stream_part
from torch import nn
from trt_support import LATENTS, RTX, decodes, load, mend, pretend_regular_tensorrt, trt

import halovae
from halovae.bundle.engine_records import read_builds
from halovae.bundle.folder import Bundle
from halovae.bundle.metrics import TOLERANCES
from halovae.errors import BackendError, InputError
from halovae.exporters.rewrites.table import REWRITES
from halovae.nn import CausalAttention, Chain, Conv, PixelNorm, TimeAttention
from halovae.runtime.backends import choice
from halovae.runtime.planning.division import Geometry
from halovae.runtime.planning.plan import PlanRequest


@pytest.mark.parametrize(("dtype", "max_chunk"), [slow("float32", None), ("float16", 1), slow("float16", None)])
def test_results_match_the_eager_model(fake_tensorrt, model, exported, tmp_path, dtype, max_chunk):
    path = shutil.copytree(exported(dtype=dtype), tmp_path / "bundle")
    halovae.build(path, backend=RTX, max_size=(40, 32), max_chunk=max_chunk)
    with load(path) as vae:
        for tiles, latents, rows, columns in [(1, 3, 5, 4), (2, 3, 5, 3), (3, 1, 3, 4), (1, 2, 1, 1)]:
            set_tiles(vae, tiles)
            pixels = noise(1, 3, 4 * latents - 3, 8 * rows, 8 * columns)
            for part, x in (("encoder", pixels), ("decoder", noise(1, 4, latents, rows, columns))):
                assert error(run_part(vae, part, x), model.run(part, x)) < TOLERANCES[dtype]
        x = noise(2, 4, 3, 2, 2)
        assert error(stream_part(vae, "decoder", x, [2, 1]), model.decode(x)) < TOLERANCES[dtype]
    assert fake_tensorrt.errors == []
    channels_by_format = {"LINEAR": set(), "HWC8": set()}
    for tensor_dtype, channels, tensor_format in fake_tensorrt.layouts:
        if tensor_dtype == dtype:  # which leaves out the float32 masks of a float16 bundle
            channels_by_format[tensor_format].add(channels)
    if dtype == "float16":
        assert channels_by_format == {"LINEAR": {3, 4, 12, 28}, "HWC8": {8, 16, 32}}
    else:
        assert channels_by_format["HWC8"] == set()


def looks_ahead():
    return Chain(Conv(4, 8, causal=False), nn.ReLU(), Conv(8, 4, causal=False))


def attends_to_the_past():
    return Chain(Conv(4, 8), CausalAttention(8, PixelNorm(8)), Conv(8, 4))


def attends_along_time():
    return Chain(Conv(4, 8), TimeAttention(8, PixelNorm(8), head_width=4, rate=1), Conv(8, 4))


@pytest.mark.parametrize("layers", [looks_ahead, attends_to_the_past, attends_along_time])
def test_a_delay_line_and_a_store(fake_tensorrt, tmp_path, layers):
    options = {"time_stride": 1, "rewrites": REWRITES, "dtype": "float16", "max_latent_frames": 5}
    model, path = layer_vae(tmp_path / "bundle", layers, (4, 4), **options)
    halovae.build(path, backend=RTX, max_size=(6, 4))
    with load(path, tiles=2) as vae:
        for latents in (1, 5):
            x = noise(1, 4, latents, 6, 4)
            assert error(vae.decode(x), model.decode(x.double())) < TOLERANCES["float16"]
    assert fake_tensorrt.errors == []


def test_bands_keep_to_the_profile_and_share_one_scratch(fake_tensorrt, model, bundle, tmp_path):
    path = shutil.copytree(bundle, tmp_path / "bundle")
    halovae.build(path, backend=RTX, max_size=(48, 16), tiles=3)
    x = noise(1, 4, 2, 6, 2)
    with load(path, tiles=1) as vae:
        assert error(vae.decode(x), model.decode(x)) < 1e-4
        assert vae._executor.last_plan.arrangement.bands_per_rank == 3
        plan = vae._executor.last_plan
    (scratch,) = fake_tensorrt.scratches
    (build,) = read_builds(Bundle(path), RTX)
    needs = [engine.scratch for engine in build.engines["decoder"].values()]
    assert min(needs) == 0 < max(needs) == plan.scratch_bytes == scratch.nbytes


def test_the_nearest_gpu_count_wins_and_then_the_tightest_size(fake_tensorrt, bundle, tmp_path):
    path = shutil.copytree(bundle, tmp_path / "bundle")
    for side, gpus in [(32, 1), (64, 1), (96, 4)]:
        halovae.build(path, backend=RTX, max_size=(side, side), gpus=gpus)
    backend = load(path)._executor.backend

    def chosen_side(full, across, ranks):
        return backend.limits("decoder", Geometry(full, across, ranks=ranks)).full

    assert chosen_side(4, 4, ranks=1) == 4
    assert chosen_side(4, 5, ranks=1) == 8
    assert chosen_side(4, 4, ranks=2) == 4
    assert chosen_side(4, 4, ranks=3) == 12
    assert chosen_side(9, 1, ranks=1) == 12


def test_each_size_runs_on_its_own_build(model, built):
    halovae.build(built, backend=RTX, max_size=(16, 48))
    with load(built) as vae:
        for x in (noise(1, 4, 2, 4, 3), noise(1, 4, 2, 2, 6), noise(1, 4, 2, 3, 1)):
            assert error(vae.decode(x), model.decode(x)) < 1e-4


@pytest.mark.parametrize("name", [RTX, "tensorrt"])
def test_engines_are_destroyed_before_their_runtime(fake_tensorrt, small, monkeypatch, name):
    pretend_regular_tensorrt(fake_tensorrt, monkeypatch)
    halovae.build(small, backend=name, max_size=(32, 24))
    backend = choice.open_backend(name, Bundle(small), torch.device("cpu"), False, False)
    limits = backend.limits("decoder", Geometry(1, 1))
    request = PlanRequest("decoder", Geometry(1, 1), limits=limits)
    footprint = backend.exact_footprint(request)  # it outlives the backend, as in a planner
    for stage in request.stages(backend.bundle.manifest).values():
        assert footprint.scratch_bytes(stage, backend.bundle.manifest.sizes(1, 1, 1)) > 0
    del backend
    assert not fake_tensorrt.runtimes
    assert fake_tensorrt.errors == []


@pytest.mark.parametrize(
    "method",
    [
        "deserialize_cuda_engine",
        "create_runtime_config",
        "create_runtime_cache",
        "set_runtime_cache",
        "create_execution_context",
        "set_input_shape",
        "get_tensor_shape",
        "update_device_memory_size_for_shapes",
        "set_device_memory",
        "set_tensor_address",
        "execute_async_v3",
    ],
)
def test_a_failing_call_raises_with_tensorrts_message(fake_tensorrt, model, built, method):
    with load(built), load(built) as vae:  # the first one's logger is the one that TensorRT keeps
        fake_tensorrt.failing = method
        with pytest.raises(BackendError, match=f"could not .*: {method}: injected failure"):
            vae.decode(LATENTS)
        fake_tensorrt.failing = None
        assert error(vae.decode(LATENTS), model.decode(LATENTS)) < 1e-4


def test_an_engine_with_another_layout_is_refused(built, monkeypatch):
    monkeypatch.setattr(trt_double.ICudaEngine, "get_tensor_format", lambda *_: trt.TensorFormat.CHW32)
    with pytest.raises(BackendError, match=r"in0 .*LINEAR.*CHW32.*delete .* and run `halovae build"):
        load(built).decode(LATENTS)


def aligned_bytes(count):
    block = torch.zeros(count + trt_double.ALIGNMENT, dtype=torch.uint8)
    start = -block.data_ptr() % trt_double.ALIGNMENT
    return block[start : start + count]


def test_bad_buffers_never_reach_tensorrt(fake_tensorrt, built):
    """The real TensorRT may not notice them, and would then write to memory that is not its own."""
    backend = choice.open_backend(RTX, Bundle(built), torch.device("cpu"), False, False)
    key, stage = next(iter(backend.bundle.part("decoder").stages.items()))
    function = backend.stage_function(key, stage, backend.limits("decoder", Geometry(1, 1)))
    sizes = backend.bundle.manifest.sizes(1, 1, 1)

    def buffers(specs, offset=0):
        blocks = [aligned_bytes(offset + spec.nbytes(sizes))[offset:] for spec in specs]
        return [block.view(torch.float32).view(spec.resolve(sizes)) for block, spec in zip(blocks, specs, strict=True)]

    inputs, outputs = buffers(stage.inputs), buffers(stage.outputs)
    scratch = aligned_bytes(function.scratch_bytes(sizes))
    with pytest.raises(RuntimeError, match=f"needs {len(scratch)} bytes of scratch, and was given {len(scratch) - 1}"):
        function(inputs, outputs, scratch[:-1], sizes)
    with pytest.raises(RuntimeError, match=r"in0 of .* must start at a multiple of 256 bytes"):
        function(buffers(stage.inputs, offset=128), outputs, scratch, sizes)
    with pytest.raises(RuntimeError, match=r"out0 of .* must start at a multiple of 256 bytes"):
        function(inputs, buffers(stage.outputs, offset=128), scratch, sizes)
    function(inputs, outputs, scratch, sizes)
    assert fake_tensorrt.errors == []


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
    engine = next(path.glob("engines/*/*.engine"))
    record = next(path.glob("engines/*/*.json"))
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
        assert str(raised.value).endswith("32x24 --memory 1GiB`")
        mend(raised)
        assert decodes(model, built)


def test_a_damaged_build_does_not_spoil_another(model, built, monkeypatch, caplog):
    damage(built, "truncated", monkeypatch)
    halovae.build(built, backend=RTX, max_size=(64, 64))
    assert decodes(model, built)
    assert "truncated or altered" in caplog.text


def test_engines_from_another_gpu(fake_tensorrt, model, small, monkeypatch):
    pretend_regular_tensorrt(fake_tensorrt, monkeypatch)
    halovae.build(small, backend="tensorrt", max_size=(32, 24))
    assert error(load(small, "tensorrt").decode(LATENTS), model.decode(LATENTS)) < 1e-4
    fake_tensorrt.gpu = fake_tensorrt.gpu._replace(model="Other")
    with pytest.raises(BackendError, match=r"for Double \(sm89\).* on Other \(sm89\); run `halovae build .* 32x24`"):
        load(small, "tensorrt")
    halovae.build(small, backend="tensorrt", max_size=(32, 24), portable=True)
    fake_tensorrt.gpu = fake_tensorrt.gpu._replace(capability=(12, 0))
    assert load(small, "tensorrt").backend == "tensorrt"


def test_the_real_backend_wants_a_cuda_device(bundle):
    with pytest.raises(BackendError, match="needs a CUDA device"):
        load(bundle)
