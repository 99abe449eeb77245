"""`halovae validate` on a standalone folder: it passes a right one, and fails one that is damaged or wrong."""

import functools
import json
import shutil

import numpy as np
import onnx
import pytest
from families import checkpoint, narrow, reference
from PIL import Image
from safetensors.torch import save_file
from support import TINY, slow

import halovae
from halovae.cli import main
from halovae.errors import BackendError, BundleError, CheckpointError, InputError

RECORD = ".halovae.sha256"
SMALL = (16, 24)


@pytest.fixture(scope="module")
def exported_folder(tmp_path_factory):
    """Returns a standalone folder, and the checkpoint that it was made of."""

    @functools.cache
    def export(name, dtype):
        home = tmp_path_factory.mktemp(name)
        source = TINY if name == "seedvr2" else checkpoint(name, home / "vae")
        return halovae.export(source, home / "onnx", dtype=dtype, standalone=True), source

    return lambda name, dtype="float32": export(name, dtype)


@pytest.fixture
def folder(exported_folder, tmp_path):
    return shutil.copytree(exported_folder("flux1")[0], tmp_path / "a folder")


def validate(folder, name="flux1", **options):
    return halovae.validate(folder, **{"checkpoint": reference(name), "size": SMALL, **options})


def change_graph(path, change):
    """Changes a graph as its user may, who then deletes the record."""
    model = onnx.load(path)
    change(model)
    onnx.save(model, path)
    part, _, program = path.stem.partition("_")
    if program != "steady" and (path.parent / part).exists():
        onnx.save(model, path.parent / part / "1/model.onnx")
    (path.parent / RECORD).unlink(missing_ok=True)


def scale_a_filter(factor):
    def change(model):
        weight = max(model.graph.initializer, key=lambda tensor: np.prod(tensor.dims))
        weight.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weight) * factor, weight.name))

    return change


def set_metadata(**changes):
    def change(model):
        metadata = {entry.key: entry.value for entry in model.metadata_props} | changes
        onnx.helper.set_model_props(model, {key: value for key, value in metadata.items() if value is not None})

    return change


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("flux1", "float32"),
        ("taew2_1", "float32"),
        slow("flux1", "float16"),
        slow("seedvr2", "float32"),
        slow("wan2.1", "float32"),
        slow("wan2.2", "float16"),
        slow("qwen-image", "float32"),
        slow("qwen-image2.1", "float32"),
        slow("taesd", "float32"),
        slow("ltx0.9.5", "float32"),
        slow("h3", "float32"),
    ],
)
def test_a_right_folder_passes(exported_folder, name, dtype):
    folder, source = exported_folder(name, dtype)
    report = halovae.validate(folder, checkpoint=source, size=(64, 64))
    assert report.passed and [each.part for each in report.comparisons] == ["encoder", "decoder"]
    for comparison in report.comparisons:
        assert comparison.dtype == dtype and comparison.metrics.relative_error > 0


def test_the_command_with_a_picture_and_a_page(exported_folder, tmp_path, capsys):
    folder, source = exported_folder("flux1")
    Image.effect_noise((21, 14), 50).convert("RGB").save(tmp_path / "in.png")
    flags = ["--checkpoint", source, "--input", tmp_path / "in.png", "--report", tmp_path / "page", "--json"]
    assert main(["validate", *map(str, [folder, *flags])]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert (printed["passed"], printed["backend"], printed["reference"]) == (True, "onnxruntime", "source")
    assert printed["parts"]["encoder"]["input"] == [1, 3, 1, 14, 22]
    assert "decoder" in (tmp_path / "page/index.html").read_text()


def test_code_in_the_folder_is_never_run(folder, tmp_path, caplog):
    for script in ("run.py", "commands.py", "onnxruntime.py"):
        (folder / script).write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert validate(folder).passed and not (tmp_path / "ran").exists()
    assert "run.py is truncated or altered; validation does not run it" in caplog.text


@pytest.mark.parametrize("part", ["encoder", "decoder"])
def test_wrong_weights_miss(exported_folder, folder, part, capsys):
    change_graph(folder / f"{part}_single.onnx", scale_a_filter(np.float32(1.05)))
    flags = ["--checkpoint", str(exported_folder("flux1")[1]), "--size", "16x24"]
    assert main(["validate", str(folder), *flags]) == 1
    printed = capsys.readouterr().out
    assert printed.count("MISS") == 1 and f"{part}: MISS" in printed and "the cause is in the graphs" in printed


def test_a_result_that_is_not_finite_misses(folder):
    change_graph(folder / "decoder_single.onnx", scale_a_filter(np.float32("nan")))
    assert "decoder: MISS on 4x8x12 in float32: the result holds NaN" in str(validate(folder))


def mix_the_items(model):
    """Adds to each item its distance from the batch's mean, which is zero for a lone one."""
    (last,) = [node for node in model.graph.node if "output" in node.output]
    last.output[list(last.output).index("output")] = "right"
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array([0]), "first axis"))
    model.graph.node.extend(
        [
            onnx.helper.make_node("ReduceMean", ["right", "first axis"], ["mean"]),
            onnx.helper.make_node("Sub", ["right", "mean"], ["distance"]),
            onnx.helper.make_node("Add", ["right", "distance"], ["output"]),
        ]
    )


@pytest.mark.parametrize(("name", "program"), [("flux1", "single"), slow("qwen-image", "first")])
def test_a_graph_that_is_wrong_only_for_a_batch_misses(exported_folder, tmp_path, name, program):
    folder = shutil.copytree(exported_folder(name)[0], tmp_path / "folder")
    change_graph(folder / f"decoder_{program}.onnx", mix_the_items)
    assert [each.passed for each in validate(folder, name).comparisons] == [True, False]


def test_a_wrong_steady_program_misses(exported_folder, tmp_path):
    folder, source = exported_folder("taew2_1")
    folder = shutil.copytree(folder, tmp_path / "folder")
    change_graph(folder / "decoder_steady.onnx", scale_a_filter(np.float32(1.5)))
    assert halovae.validate(folder, checkpoint=source, size=SMALL, frames=1).passed
    assert not halovae.validate(folder, checkpoint=source, size=SMALL).passed

    (folder / "decoder_steady.onnx").unlink()
    with pytest.raises(BundleError, match=r"decoder_steady\.onnx is missing"):
        halovae.validate(folder, checkpoint=source)


def damage(folder, kind):
    graph = folder / "decoder_single.onnx"
    content = bytearray(graph.read_bytes())
    match kind:
        case "one bit":
            content[len(content) // 2] ^= 1
            graph.write_bytes(content)
        case "missing":
            graph.unlink()
        case "truncated, with no record":
            graph.write_bytes(content[: len(content) // 2])
            (folder / RECORD).unlink()
        case "the other part, with no record":
            shutil.copy(folder / "encoder_single.onnx", graph)
            (folder / RECORD).unlink()
        case "the server's copy":
            (folder / "decoder/1/model.onnx").write_bytes(content[:-1])
        case "another export":
            change_graph(graph, set_metadata(export="0" * 64))
        case "no metadata":
            change_graph(graph, lambda model: model.ClearField("metadata_props"))
        case "damaged traits":
            change_graph(folder / "encoder_single.onnx", set_metadata(traits="{"))
        case "wrong traits":
            traits = next(entry.value for entry in onnx.load(graph).metadata_props if entry.key == "traits")
            change_graph(
                folder / "encoder_single.onnx", set_metadata(traits=traits.replace('"stride":2', '"stride":4'))
            )
        case "unknown operator":
            change_graph(graph, lambda model: setattr(model.graph.node[0], "op_type", "Unheard"))


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        ("one bit", r"decoder_single\.onnx is truncated or altered"),
        ("missing", r"decoder_single\.onnx is missing"),
        ("truncated, with no record", r"decoder_single\.onnx is damaged"),
        ("the other part, with no record", r"decoder_single\.onnx holds the encoder's"),
        ("the server's copy", r"model\.onnx is missing, or differs from .*decoder_single\.onnx"),
        ("another export", "of different exports"),
        ("no metadata", "is no graph of halovae's"),
        ("damaged traits", "the metadata in .* is damaged"),
        ("wrong traits", "states stride = 4, and .* has 2"),
        ("unknown operator", "cannot load the decoder"),
    ],
)
def test_a_damaged_folder_is_refused(folder, kind, reason):
    damage(folder, kind)
    with pytest.raises(BundleError, match=reason):
        validate(folder)


def test_the_servers_models_may_be_moved_away(folder, tmp_path):
    (folder / "decoder").rename(tmp_path / "sdxl-decoder")
    assert validate(folder).passed


def test_weights_in_a_file_of_their_own_are_checked(tmp_path, monkeypatch):
    monkeypatch.setattr("halovae.exporters.standalone.folder.MAX_FILE_BYTES", 1000)
    folder = halovae.export(reference("flux1"), tmp_path / "onnx", standalone=True, dtype="float32", parts=["decoder"])
    assert validate(folder).passed
    (folder / "decoder_single.onnx.data").write_bytes(b"")
    with pytest.raises(BundleError, match=r"onnx\.data is truncated"):
        validate(folder)


def test_the_checkpoint_must_be_the_folders(folder):
    other = narrow("flux1")
    other.decoder.conv_out.bias[0] += 1
    with pytest.raises(CheckpointError, match="not the checkpoint that"):
        validate(folder, checkpoint=other)
    with pytest.raises(InputError, match="name it with --checkpoint"):
        halovae.validate(folder)


def test_the_reference_gets_the_config_that_the_export_was_given(tmp_path):
    save_file(reference("flux1").state_dict(), tmp_path / "vae.safetensors")
    options = {"standalone": True, "dtype": "float32", "parts": ["decoder"], "config": {"norm_num_groups": 2}}
    folder = halovae.export(tmp_path / "vae.safetensors", tmp_path / "onnx", **options)
    assert validate(folder, checkpoint=tmp_path / "vae.safetensors").passed


def test_graphs_with_the_metadata_of_release_0_1_0(folder, caplog):
    for graph in folder.glob("*.onnx"):
        change_graph(graph, set_metadata(origin=None, min_side=None))
    assert validate(folder).passed and "checked only by their results" in caplog.text


@pytest.mark.parametrize(
    "option", [{"backend": "torch"}, {"tiles": 2}, {"gpus": 2}, {"memory": "1GiB"}, {"strategy": "tile"}], ids=str
)
def test_what_a_folder_cannot_do_is_refused(folder, option):
    with pytest.raises(InputError, match=f"leave `{min(option)}` out"):
        validate(folder, **option)


def test_bfloat16_needs_a_gpu(folder):
    change_graph(folder / "decoder_single.onnx", set_metadata(dtype="bfloat16"))
    with pytest.raises(BackendError, match="use --device cuda"):
        validate(folder)


@pytest.mark.exhaustive
def test_a_model_of_tiles_is_checked_on_one(exported_folder):
    folder, source = exported_folder("h3")
    with pytest.raises(InputError, match="at most 256x256"):
        halovae.validate(folder, checkpoint=source, size=(288, 96))
    report = halovae.validate(folder, checkpoint=source)
    assert report.passed and report.comparisons[0].source.shape[2:] == (39, 256, 96)
