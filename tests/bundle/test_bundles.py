"""Bundles on disk: damaged, moved, read-only and half written."""

import io
import resource
import shutil
import sys

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from support import TINY, error, noise, slow

import halovae
from halovae.bundle.folder import Bundle
from halovae.bundle.graphs import FusedGraph, read_inlined
from halovae.cli import main
from halovae.errors import BundleError, OutputError
from halovae.io.latents import Provenance, write_latents

Z = noise(1, 4, 1, 2, 2)
QUICK = {"dtype": "float32", "parts": ("decoder",), "whole": True}


@pytest.fixture
def own(exported, tmp_path):
    return shutil.copytree(exported(**QUICK), tmp_path / "my bundle")


def decode(path):
    with halovae.load(path, backend="torch", device="cpu") as vae:
        return vae.decode(Z)


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("name", ["few layers", slow("seedvr2")])
def test_graphs_are_standard_onnx_that_suits_tensorrt(exported, few_layers_bundle, name, dtype):
    bundle = Bundle(exported(dtype) if name == "seedvr2" else few_layers_bundle(dtype))
    for stage in (stage for part in bundle.manifest.parts.values() for stage in part.stages.values()):
        onnx.checker.check_model(bundle.graph(stage), full_check=True)
        model = ir.to_proto(read_inlined(bundle.graph(stage)))
        assert [(opset.domain, opset.version) for opset in model.opset_import] == [("", 22)]
        types = {
            v.name: v.type.tensor_type.elem_type for v in onnx.shape_inference.infer_shapes(model).graph.value_info
        }
        assert all(
            types[node.output[0]] == onnx.TensorProto.FLOAT for node in model.graph.node if node.op_type == "ReduceMean"
        )
        assert all(len(a.ints) == 2 for node in model.graph.node for a in node.attribute if a.name == "kernel_shape")


def test_fused_operators_are_local_functions_that_read_back(exported):
    bundle, kinds = Bundle(exported("float16")), set()
    assert (bundle.manifest.format, bundle.manifest.layout) == (3, "channels-last")
    assert Bundle(exported()).manifest.layout == "planar"
    for stage in bundle.part("decoder").stages.values():
        stored = FusedGraph(bundle.graph(stage))
        for node in stored.graph:
            if call := stored.call_of(node):
                assert call.operator.attributes().keys() == node.attributes.keys() == set(call.function.attribute)
                assert all(inner.domain == "" for inner in call.body())
            kinds.add(type(call.operator).__name__ if call else node.op_type)
    assert kinds == {"Prologue", "Conv", "Epilogue", "FrameAttention"}


def test_an_operator_from_a_later_release(bundle):
    opened = Bundle(bundle)
    stored = FusedGraph(opened.graph(next(iter(opened.part("decoder").stages.values()))))
    node = next(node for node in stored.graph if node.domain)
    node.attributes["dropout"] = ir.AttrFloat32("dropout", 0.5)
    with pytest.raises(BundleError, match=r"dropout.*upgrade"):
        stored.call_of(node)


def test_export_is_repeatable_and_holds_no_path(exported, tmp_path):
    again = contents(halovae.export(TINY, tmp_path / "again", **QUICK))
    assert again == contents(exported(**QUICK))
    assert not any(str(folder).encode() in data for folder in (tmp_path, TINY.parent) for data in again.values())
    assert len(set(again.values())) == len(again)  # nothing is stored twice
    assert sum(path.suffix == ".onnx" for path in again) == 3  # --whole: one graph per program


def test_moved_and_read_only(model, own):
    moved = own.rename(own.with_name("d\u00e9plac\u00e9"))
    before = {path: path.stat().st_mtime_ns for path in (moved, *moved.rglob("*"))}
    for path in before:
        path.chmod(0o555)
    try:
        assert error(halovae.load(moved, backend="onnxruntime", device="cpu").decode(Z), model.decode(Z)) < 1e-4
        assert {path: path.stat().st_mtime_ns for path in (moved, *moved.rglob("*"))} == before
    finally:
        for path in before:
            path.chmod(0o755)


@pytest.mark.parametrize("kind", ["graph", "weight", "manifest"])
@pytest.mark.parametrize("damage", ["truncated", "altered", "missing"])
def test_a_damaged_file_names_the_command_that_mends_it(own, kind, damage):
    part = Bundle(own).part("decoder")
    stage = part.stages[part.programs[0].steps[0].stage]
    path = own / {"graph": stage.graph, "weight": stage.weights[0], "manifest": "manifest.json"}[kind]
    data = path.read_bytes()
    path.unlink()
    if damage != "missing":
        path.write_bytes(data[:-5] if damage == "truncated" else data[:-5] + bytes([data[-5] ^ 1]) + data[-4:])
    with pytest.raises(BundleError, match=r"`halovae export SOURCE -o '.*my bundle'`"):
        decode(own)


def test_only_a_bundle_is_ever_replaced(own, tmp_path):
    halovae.export(TINY, own, **{**QUICK, "parts": ("encoder",)})
    assert list(Bundle(own).manifest.parts) == ["encoder"] and [path.name for path in tmp_path.iterdir()] == [own.name]
    (own / "notes.txt").write_text("mine")
    before = contents(tmp_path)
    for taken in (tmp_path, own, own / "notes.txt"):
        with pytest.raises(OutputError, match="choose another"):
            halovae.export(TINY, taken, **QUICK)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("what", ["bundle", "out.safetensors", "out.mkv"])
def test_a_disk_that_refuses_more_leaves_the_old_output(own, tmp_path, what):

    np.save(tmp_path / "z.npy", noise(1, 4, 6, 8, 8).numpy())
    if what != "bundle":
        (tmp_path / what).write_bytes(b"old")
    before, limit = contents(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(
        resource.RLIMIT_FSIZE, (5000, limit[1])
    )  # Python ignores SIGXFSZ, so writes fail as on a full disk
    try:
        if what == "out.mkv":
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(sys, "stderr", io.StringIO())
                flags = ["-o", str(tmp_path / what), "--latent-space=vae", "-q"]
                assert main(["decode", str(own), str(tmp_path / "z.npy"), *flags]) == 8
        elif what == "bundle":
            with pytest.raises(OutputError, match="cannot write"):
                halovae.export(TINY, own, **{**QUICK, "dtype": "float16"})
        else:
            origin = Provenance(1, "vae", "seedvr2", 33, 64, 64, None)
            with pytest.raises(OutputError, match="cannot write"):
                write_latents(tmp_path / what, [noise(1, 4, 9, 8, 8)], lambda: origin, False)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    assert contents(tmp_path) == before
