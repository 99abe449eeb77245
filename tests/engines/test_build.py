"""`halovae.build`: with the real TensorRT-RTX where its verdict matters, and with made-up engines elsewhere."""

import errno
import itertools
import os
import runpy
import shutil
import signal
import sys
import time
from pathlib import Path

import onnx
import pytest
import torch
from families import checkpoint
from real_ranks import FORKS

import halovae
import halovae._util.files
from halovae._util.files import sha256
from halovae.bundle.engine_records import read_builds
from halovae.bundle.folder import Bundle
from halovae.bundle.manifest import evaluate
from halovae.engines.compiler import Compiler, _prepare_polygraphy, profile
from halovae.errors import BackendError, InputError, OutputError
from halovae.runtime.backends.tensorrt.library import logger_for

trt = pytest.importorskip("tensorrt_rtx")
trt_double = pytest.importorskip("trt_double")

RTX = "tensorrt-rtx"
MAGIC = b"vtrt"  # how a real engine starts
SCRIPT = Path(__file__).parents[2] / "scripts" / "export_engines.py"


@pytest.fixture
def copy(exported, tmp_path):
    return lambda **options: shutil.copytree(exported(**options), tmp_path / "bundle")


def build(path, size=(64, 48), **options):
    halovae.build(path, backend=RTX, max_size=size, **options)


def engine_files(path):
    """Those of the one build, once it is known to have an intact engine for each stage that it runs, and no litter."""
    bundle = Bundle(path)
    (record,) = read_builds(bundle, RTX)
    files = []
    for name, part in bundle.manifest.parts.items():
        assert record.engines[name].keys() == record.limits[name].stages(part).keys()
        for engine in record.engines[name].values():
            files.append(path / engine.path)
            assert sha256(files[-1]) == engine.sha256
    assert set(path.glob("engines/*/*.engine")) == set(files)
    return files


def limits(path):
    (record,) = read_builds(Bundle(path), RTX)
    return record.limits


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_tensorrt_builds_every_stage(copy, dtype):
    path = copy(dtype=dtype)
    build(path, gpus=2)
    assert limits(path).keys() == {"encoder", "decoder"}
    assert {file.read_bytes()[:4] for file in engine_files(path)} == {MAGIC}


def test_what_the_builder_is_told(copy, monkeypatch):
    class Seen(Exception):
        pass

    def look(builder, network, config):
        assert not config.get_flag(trt.BuilderFlag.TF32)
        assert config.max_aux_streams == 0
        tensors = [*map(network.get_input, range(network.num_inputs))]
        tensors += map(network.get_output, range(network.num_outputs))
        raise Seen({tensor.name: tensor.allowed_formats for tensor in tensors})

    path = copy(dtype="float16")
    compile, compiled = Compiler.compile, []
    monkeypatch.setattr(Compiler, "compile", lambda *args: compiled.append(args[1]) or compile(*args))
    monkeypatch.setattr(trt.Builder, "build_serialized_network", look)
    with pytest.raises(Seen) as raised:
        build(path)
    (stage,) = compiled
    linear, hwc8 = 1 << int(trt.TensorFormat.LINEAR), 1 << int(trt.TensorFormat.HWC8)
    (formats,) = raised.value.args
    in_eights = {name for name, spec in stage.ports.items() if len(spec.shape) == 4 and spec.shape[1] % 8 == 0}
    assert formats == {name: hwc8 if name in in_eights else linear for name in stage.ports}
    assert set(formats.values()) == {linear, hwc8}


@pytest.mark.parametrize(("fault", "reason"), [("graph", "Unheard"), ("profile", "Error Code 4.*in0")])
def test_a_failure_gives_tensorrts_reason_in_one_line(copy, tmp_path, monkeypatch, capfd, caplog, fault, reason):
    def unknown_operator(bundle, stage):
        model = onnx.load(bundle.path / stage.graph)
        model.graph.node[0].op_type = "Unheard"
        onnx.save(model, tmp_path / "graph.onnx")
        return tmp_path / "graph.onnx"

    def wrong_channels(*args):
        return {name: [(shape[0], 99, *shape[2:]) for shape in ends] for name, ends in profile(*args).items()}

    path = copy()
    if fault == "graph":
        monkeypatch.setattr(Bundle, "graph", unknown_operator)
    else:
        monkeypatch.setattr("halovae.engines.build.profile", wrong_channels)
    capfd.readouterr()
    with pytest.raises(BackendError, match=f"could not build encoder.*{reason}") as raised:
        build(path)
    assert "\n" not in str(raised.value)
    assert capfd.readouterr() == ("", "")
    assert not [record for record in caplog.records if record.name == "Polygraphy"]
    assert read_builds(Bundle(path), RTX) == []


def test_ctrl_c_is_not_lost_in_tensorrts_logger(copy, monkeypatch, ctrl_c_raises):
    path, messages = copy(), itertools.count()

    def log(*_):
        if next(messages) == 0:
            os.kill(os.getpid(), signal.SIGINT)

    monkeypatch.setattr(type(logger_for(trt)), "log", log)
    with pytest.raises(KeyboardInterrupt):
        build(path)


def test_one_process_builds_for_one_tensorrt(monkeypatch):
    monkeypatch.setenv("POLYGRAPHY_USE_TENSORRT_RTX", "1")
    _prepare_polygraphy(True, logger_for(trt))
    with pytest.raises(BackendError, match="in a process of its own"):
        _prepare_polygraphy(False, logger_for(trt))


@pytest.mark.parametrize(
    ("version", "reason"), [("10.8.0", r"10\.9 or later"), ("11.1.0", "builds on the GPU that it is for")]
)
def test_what_regular_tensorrt_needs(bundle, monkeypatch, version, reason):
    monkeypatch.setitem(sys.modules, "tensorrt", trt)
    monkeypatch.setattr(trt, "__version__", version)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(BackendError, match=reason):
        halovae.build(bundle, backend="tensorrt", max_size=(64, 64))


@pytest.mark.parametrize(
    ("options", "band"), [({}, 10), ({"gpus": 3}, 4), ({"tiles": 2}, 5), ({"gpus": 2, "tiles": 2}, 3)], ids=str
)
def test_profiles_follow_gpus_and_tiles(fake_tensorrt, copy, options, band):
    path = copy()
    build(path, (75, 48), **options)
    assert {(own.full, own.across, own.band) for own in limits(path).values()} == {(10, 6, band)}
    tallest = (1, 3, 8 * band, 48)
    assert any(((1, 3, 8, 8), tallest, tallest) in shapes.values() for _, shapes in fake_tensorrt.built)


def test_a_huge_frame_gets_more_tiles(fake_tensorrt, copy):
    path = copy()
    build(path, (8192, 8192), tiles=1)
    manifest = Bundle(path).manifest
    for name, own in limits(path).items():
        assert own.band < own.full
        for stage in manifest.parts[name].stages.values():
            sizes = manifest.sizes(own.slice if stage.sliced else own.band, own.across, own.full)
            assert max(evaluate(size, sizes) for size in stage.largest) < 2**31


def test_a_huge_whole_frame_is_refused_before_any_build(fake_tensorrt, copy):
    path = copy(whole=True, parts=("decoder",))
    with pytest.raises(InputError, match=r"2\^31 elements.*without --whole"):
        build(path, (8192, 8192))
    assert fake_tensorrt.built == []
    assert not (path / "engines").exists()


def test_a_build_resumes_with_what_is_missing_or_damaged(fake_tensorrt, copy, monkeypatch):
    path, fake = copy(), Compiler.compile

    def interrupted(*args):
        if len(fake_tensorrt.built) == 5:
            raise KeyboardInterrupt
        return fake(*args)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Compiler, "compile", interrupted)
        build(path)
    assert read_builds(Bundle(path), RTX) == []
    build(path)
    files, first = engine_files(path), list(fake_tensorrt.built)
    assert len(first) == len(files)

    files[1].unlink()
    files[7].write_bytes(files[7].read_bytes()[:-1])
    build(path)
    assert fake_tensorrt.built[len(first) :] == [first[1], first[7]]
    assert engine_files(path) == files


def build_in_process(path, barrier, count, killed_at=None):
    """`count` is the engines built by all processes."""

    def slowly(*args):
        with count.get_lock():
            count.value += 1
        time.sleep(0.005)
        return trt_double.serialize(*args)

    def flush(partial):
        if count.value == killed_at:
            partial.write_bytes(b"half")
            os.kill(os.getpid(), signal.SIGKILL)

    Compiler.compile, halovae._util.files.flush_to_disk = slowly, flush
    barrier.wait(120)
    build(path)


def test_a_killed_build_and_then_two_at_once(copy):
    path, count = copy(), FORKS.Value("i")

    def exit_codes(processes, **options):
        args = (path, FORKS.Barrier(processes), count)
        started = [FORKS.Process(target=build_in_process, args=args, kwargs=options) for _ in range(processes)]
        for process in started:
            process.daemon = True
            process.start()
        for process in started:
            process.join(120)
        return [process.exitcode for process in started]

    assert exit_codes(1, killed_at=5) == [-signal.SIGKILL]
    assert len(list(path.glob("engines/*/.*.partial.engine"))) == 1
    assert read_builds(Bundle(path), RTX) == []
    assert exit_codes(2) == [0, 0]
    assert count.value == len(engine_files(path)) + 1


@pytest.mark.parametrize(
    ("function", "code"), [("mkdir", errno.EROFS), ("open", errno.EACCES), ("fsync", errno.ENOSPC)]
)
def test_a_destination_that_cannot_be_written(fake_tensorrt, copy, monkeypatch, function, code):
    def refuse(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    path = copy(whole=True, parts=("decoder",))
    with monkeypatch.context() as patch, pytest.raises(OutputError, match=f"write .*engines.*: {os.strerror(code)}"):
        patch.setattr(os, function, refuse)
        build(path)
    assert [file.name for file in path.glob("engines/*/*") if file.name != ".lock"] == []
    build(path)
    assert len(engine_files(path)) == len(Bundle(path).part("decoder").stages)


def test_the_script_exports_builds_and_validates(tmp_path, monkeypatch):
    validate, calls = halovae.validate, []

    def spy(*args, **options):
        calls.append((options, validate(*args, **options)))
        return calls[-1][1]

    flags = f"--backend {RTX} --max-size 36x48 --memory 1GiB --whole --parts decoder --dtype float32 --validate-on-cpu"
    source = checkpoint("flux1", tmp_path / "vae")
    monkeypatch.setattr(sys, "argv", [str(SCRIPT), str(source), "-o", str(tmp_path / "bundle"), *flags.split()])
    monkeypatch.setattr(halovae, "validate", spy)
    with pytest.raises(SystemExit, match=r"^0$"):
        runpy.run_path(str(SCRIPT), run_name="__main__")
    assert {file.read_bytes()[:4] for file in engine_files(tmp_path / "bundle")} == {MAGIC}
    ((options, report),) = calls
    assert (options["memory"], options["size"], report.passed) == (2**30, (36, 48), True)
