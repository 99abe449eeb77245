"""`export --standalone`: the files, the shipped loop in plain ONNX Runtime, and the lines that build engines."""

import functools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from families import call, expected, reference, sample
from support import error, slow

import halovae
from halovae.bundle.manifest import evaluate
from halovae.cli import main
from halovae.errors import HalovaeError, OutputError
from halovae.exporters.standalone import commands, run

# Runs a shipped script as a user without halovae and torch would.
ALONE = "import runpy, sys; sys.modules.update(halovae=None, torch=None); del sys.argv[0]; "
ALONE += "runpy.run_path(sys.argv[0], run_name='__main__')"


def script(path, *args):
    return subprocess.run([sys.executable, "-c", ALONE, path, *map(str, args)], capture_output=True, text=True)


def run_line(line, folder):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    subprocess.run(line, shell=True, cwd=folder, env={**os.environ, "PATH": path}, check=True, capture_output=True)


@pytest.fixture(scope="module")
def standalone(tmp_path_factory):
    @functools.cache
    def export(name, dtype="float32", parts="encoder,decoder"):
        folder = tmp_path_factory.mktemp(name)
        reference(name).save_pretrained(folder / "vae")
        flags = ["--standalone", "--dtype", dtype, "--parts", parts]
        assert main(["export", str(folder / "vae"), "-o", str(folder / "onnx"), *flags]) == 0
        return folder / "onnx"

    return export


def names(folder):
    return sorted(path.name for path in folder.iterdir() if path.name != ".halovae.sha256")


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_files_and_tensors_have_names(standalone):
    folder = standalone("wan2.1")
    programs = ["decoder_first", "decoder_steady", "encoder_first", "encoder_steady"]
    assert names(folder) == ["README.md", "commands.py", *(f"{name}.onnx" for name in programs), "run.py"]

    model = onnx.load(folder / "decoder_steady.onnx")
    onnx.checker.check_model(model, full_check=True)
    assert not model.functions and [opset.domain for opset in model.opset_import] == [""]
    (first_input, *past), (first_output, *present) = model.graph.input, model.graph.output
    assert (first_input.name, first_output.name) == ("input", "output")
    assert "past.conv_in" in [tensor.name for tensor in past]
    assert [tensor.name.replace("past.", "present.", 1) for tensor in past] == [tensor.name for tensor in present]

    metadata = {entry.key: entry.value for entry in model.metadata_props}
    assert metadata.items() >= {"part": "decoder", "programs": "first,steady", "output_frames": "4"}.items()
    assert json.loads(metadata["traits"])["space"]["std"] == pytest.approx(reference("wan2.1").config.latents_std)


@pytest.mark.parametrize("part", ["encoder", "decoder"])
@pytest.mark.parametrize("name", ["wan2.1", "sdxl"])
def test_each_file_alone_matches_diffusers(standalone, tmp_path, name, part):
    folder, copies = standalone(name), []
    for path in folder.glob(f"{part}_*.onnx"):
        (tmp_path / path.stem).mkdir()
        copies.append(Path(shutil.copy(path, tmp_path / path.stem)))
    x = sample(name, part, 5, 3, 2, batch=2)
    assert error(torch.from_numpy(run.run(run.load(copies), x.numpy())), expected(name, part, x)) < 1e-4


@pytest.mark.parametrize("part", ["encoder", "decoder"])
@pytest.mark.parametrize("name", ["sdxl", slow("qwen-image"), slow("qwen-image2.1"), slow("taesd")])
def test_an_image_models_graph_takes_a_batch(standalone, monkeypatch, name, part):
    graphs, x = run.load(standalone(name).glob(f"{part}_*.onnx")), sample(name, part, 1, 3, 2, batch=8)
    run_graph, items = graphs[0].run, []
    monkeypatch.setattr(graphs[0], "run", lambda chunk, *rest: items.append(len(chunk)) or run_graph(chunk, *rest))
    for at_once in (8, 5):
        assert error(torch.from_numpy(run.run(graphs, x.numpy(), at_once=at_once)), expected(name, part, x)) < 1e-4
    assert items == [8, 5, 3]


def test_a_decoder_that_looks_ahead_and_takes_a_timestep(standalone):
    graphs = run.load(standalone("ltx0.9.5", parts="decoder").glob("*.onnx"))
    for latents in (1, 3):
        z = sample("ltx0.9.5", "decoder", latents, 1, 2)
        wanted = call(reference("ltx0.9.5"), "decoder", z, timestep=0.3)
        assert error(torch.from_numpy(run.run(graphs, z.numpy(), timestep=0.3)), wanted) < 1e-4


def test_keys_that_grow_are_refused(tmp_path):
    with pytest.raises(HalovaeError, match="grow"):
        halovae.export(reference("hunyuan1.5"), tmp_path / "onnx", standalone=True)
    assert not (tmp_path / "onnx").exists()


def test_the_shipped_loop_needs_no_halovae(standalone, tmp_path):
    x = sample("wan2.1", "decoder", 4, 2, 3)
    np.save(tmp_path / "latents.npy", x.numpy())
    finished = script(standalone("wan2.1") / "run.py", "decoder", tmp_path / "latents.npy", tmp_path / "pixels.npy")
    assert finished.returncode == 0, finished.stderr
    assert error(torch.from_numpy(np.load(tmp_path / "pixels.npy")), expected("wan2.1", "decoder", x)) < 1e-4


def test_the_loop_in_float16(standalone):
    x = sample("sdxl", "decoder", 1, 3, 2)
    result = run.run(run.load(standalone("sdxl", "float16", "decoder").glob("*.onnx")), x.numpy())
    assert error(torch.from_numpy(result), expected("sdxl", "decoder", x)) < 1e-2


def test_the_loop_carries_bfloat16(tmp_path):
    """ONNX Runtime has no bfloat16 arithmetic on a CPU, so this graph only passes its input on."""
    ports = [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.BFLOAT16, [3]) for name in ("input", "output")]
    node = onnx.helper.make_node("Identity", ["input"], ["output"])
    graph = onnx.helper.make_graph([node], "identity", ports[:1], ports[1:])
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 22)], ir_version=10)
    onnx.helper.set_model_props(model, {"dtype": "bfloat16"})
    onnx.save(model, tmp_path / "graph.onnx")
    x = torch.tensor([1 / 3, -1e30, 7.0])
    result, _ = run.OnnxProgram(tmp_path / "graph.onnx", "cpu").run(x.numpy(), past={})
    assert result.tolist() == x.bfloat16().tolist()


def test_the_loop_asks_cuda_for_true_float32_and_takes_no_other_provider(standalone, monkeypatch):
    open_session, asked = run.ort.InferenceSession, []

    def on_the_cpu(path, providers, **options):
        asked.extend(providers)
        return open_session(path, providers=["CPUExecutionProvider"], **options)

    monkeypatch.setattr(run.ort, "InferenceSession", on_the_cpu)
    with pytest.raises(ValueError, match="cannot start its CUDAExecutionProvider"):
        run.OnnxProgram(standalone("sdxl") / "decoder_single.onnx", "cuda:1")
    assert asked == [("CUDAExecutionProvider", {"device_id": 1, "use_tf32": 0})]


def test_what_the_loop_refuses(standalone):
    folder = standalone("wan2.1")
    encoder = run.load(folder.glob("encoder_*.onnx"))
    with pytest.raises(ValueError, match="needs 4 frames, found 2"):
        run.run(encoder, np.zeros((1, 3, 3, 8, 8)))
    with pytest.raises(ValueError, match="multiples of 8"):
        run.run(encoder, np.zeros((1, 3, 1, 8, 12)))
    with pytest.raises(ValueError, match="each of first, steady, found first"):
        run.load([folder / "encoder_first.onnx"])
    with pytest.raises(ValueError, match="different parts or exports"):
        run.load([folder / "encoder_first.onnx", standalone("sdxl") / "encoder_single.onnx"])
    with pytest.raises(ValueError, match="blends overlapping tiles"):
        run.load(standalone("h3", parts="decoder").glob("*.onnx"))


def test_weights_past_the_limit_are_in_one_file_beside_the_graph(tmp_path, monkeypatch):
    folder = tmp_path / "onnx"
    with monkeypatch.context() as patch:
        patch.setattr("halovae.exporters.standalone.folder.MAX_FILE_BYTES", 1000)
        halovae.export(reference("sdxl"), folder, standalone=True, dtype="float32", parts=["decoder"])
    graph = ["decoder_single.onnx", "decoder_single.onnx.data"]
    assert names(folder) == ["README.md", "commands.py", "decoder", *graph, "run.py"]
    moved, x = folder.rename(tmp_path / "moved"), sample("sdxl", "decoder", 1, 3, 2)
    for path in (moved / "decoder_single.onnx", moved / "decoder/1/model.onnx"):
        onnx.load(path)  # which refuses weights behind a link
        assert error(torch.from_numpy(run.run(run.load([path]), x.numpy())), expected("sdxl", "decoder", x)) < 1e-4

    halovae.export(reference("sdxl"), moved, standalone=True, dtype="float32", parts=["encoder"])
    assert names(moved) == ["README.md", "commands.py", "encoder", "encoder_single.onnx", "run.py"]


def test_only_an_export_is_ever_replaced(standalone, bundle, tmp_path):
    (tmp_path / "README.md").write_text("mine")
    for taken in (tmp_path, bundle):
        with pytest.raises(OutputError, match="choose another folder"):
            halovae.export(reference("sdxl"), taken, standalone=True)
    with pytest.raises(OutputError, match="choose another folder"):
        halovae.export(reference("sdxl"), standalone("sdxl"))


def test_a_failure_leaves_the_old_export(standalone, tmp_path, monkeypatch):
    def fail(*args):
        raise KeyboardInterrupt

    folder = shutil.copytree(standalone("sdxl"), tmp_path / "onnx")
    before = contents(folder)
    monkeypatch.setattr("halovae.exporters.standalone.folder.commands", fail)
    for out in (folder, tmp_path / "new"):
        with pytest.raises(KeyboardInterrupt):
            halovae.export(reference("flux1"), out, standalone=True, parts=["decoder"])
    assert names(tmp_path) == ["onnx"]
    assert contents(folder) == before


def test_the_printed_polygraphy_line_builds_as_written(standalone, tmp_path):
    folder = shutil.copytree(standalone("wan2.1"), tmp_path / "onnx")
    printed = script(folder / "commands.py", "64x96").stdout.splitlines()
    (line,) = [line for line in printed if line.startswith("POLYGRAPHY") and "encoder_steady" in line]
    assert "'input:[4,3,64,96]'" in line
    run_line(line, folder)
    assert (folder / "encoder_steady.engine").read_bytes()[:4] == b"vtrt"


def test_the_lines_for_a_batch(standalone, tmp_path):
    folder = shutil.copytree(standalone("sdxl", "float16", "decoder"), tmp_path / "onnx")
    printed = script(folder / "commands.py", "64x96", "--batch", 8).stdout.splitlines()
    assert printed[1].endswith("--minShapes=input:1x4x16x24 --optShapes=input:8x4x16x24 --maxShapes=input:8x4x16x24")
    assert printed[-1].endswith("--trt-max-shapes 'input:[8,4,16,24]'")
    run_line(printed[-1], folder)
    assert (folder / "decoder_single.engine").read_bytes()[:4] == b"vtrt"

    commands.commands(folder.glob("*.onnx"), 512, 512, batch=7)
    with pytest.raises(ValueError, match=r"2\^31 elements or more; use a smaller size or batch"):
        commands.commands(folder.glob("*.onnx"), 512, 512, batch=8)  # each has 128**4 scores
    with pytest.raises(ValueError, match="one item at a time"):
        commands.commands(standalone("wan2.1").glob("*.onnx"), 64, 96, batch=2)


def test_the_lines_state_every_input_for_the_size(standalone):
    folder = standalone("wan2.1")
    assert commands.commands(folder.glob("*.onnx"), 512, 512) in (folder / "README.md").read_text()

    # The caches' shapes are checked against what the graph before really gives.
    first = run.OnnxProgram(folder / "encoder_first.onnx", "cpu")
    _, caches = first.run(np.zeros((1, 3, 16, 24)), past={})
    shapes = ["input:4x3x16x24", *(f"past.{name}:{'x'.join(map(str, c.shape()))}" for name, c in caches.items())]
    trtexec = commands.commands([folder / "encoder_steady.onnx"], 16, 24).splitlines()[1]
    assert trtexec.startswith("trtexec --onnx=encoder_steady.onnx") and trtexec.endswith("--shapes=" + ",".join(shapes))


@pytest.mark.parametrize("size", [7, "h", "8*h + 2", "3*h*w*n + -4*w + -1"])
def test_the_shipped_script_reads_a_size_as_a_manifest_does(size):
    symbols = {"h": 5, "w": 11, "n": 2}
    assert commands.evaluate(size, symbols) == evaluate(size, symbols)


def test_sizes_that_no_line_can_build(standalone):
    path = standalone("wan2.1") / "decoder_steady.onnx"
    with pytest.raises(ValueError, match="multiples of 8"):
        commands.input_shapes(path, 100, 96)
    with pytest.raises(ValueError, match=r"2\^31 elements"):
        commands.input_shapes(path, 4096, 4096)
    tile = commands.input_shapes(standalone("h3", parts="decoder") / "decoder_single.onnx", 768, 1344)
    assert tile == {"input": [7, 6, 16, 16]}


@pytest.mark.parametrize(
    "name",
    ["run.py", "README.md", "decoder_single.onnx", "decoder_mine.onnx", "decoder/config.pbtxt", "decoder/1/.mine"],
)
def test_a_file_that_the_user_has_changed_or_added_is_never_replaced(standalone, tmp_path, name):
    folder = shutil.copytree(standalone("sdxl", parts="decoder"), tmp_path / "copy")
    (folder / name).write_text("mine")
    with pytest.raises(OutputError, match=name):
        halovae.export(reference("sdxl"), folder, standalone=True, dtype="float32", parts=["encoder"])
    assert (folder / name).read_text() == "mine"


@pytest.mark.parametrize(("given", "found"), [(None, "1"), ("0", "0")])
@pytest.mark.parametrize("start", ["import halovae, onnxruntime", "runpy.run_path(sys.argv[1])"])
def test_onnxruntime_is_imported_without_telemetry_unless_the_user_wants_it(start, given, found):
    """The import is stopped, so nothing is sent in either case."""
    code = f"""
import os, runpy, sys
class Stop:
    def find_spec(self, name, *others):
        if name == "onnxruntime":
            sys.exit(os.environ.get("ORT_DISABLE_TELEMETRY", "unset"))
sys.meta_path.insert(0, Stop())
{start}"""
    environment = {name: value for name, value in (os.environ | {"ORT_DISABLE_TELEMETRY": given}).items() if value}
    done = subprocess.run([sys.executable, "-c", code, run.__file__], env=environment, capture_output=True, text=True)
    assert done.stderr.strip() == found
