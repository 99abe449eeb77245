"""Manifests that are damaged, edited, newer, or of format 1."""

import functools
import json
import operator
import re
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from layer_bundles import layer_vae
from random_cases import seeded
from safetensors.torch import load_file
from support import DATA, error, noise, slow
from torch import nn

import halovae
from halovae.bundle.folder import Bundle, digest
from halovae.bundle.traits import Tiling, Traits, Windows
from halovae.errors import BundleError
from halovae.models.nn.layers import Chain, Conv, GroupNorm
from halovae.runtime.backends.tuning import TunedChoices, keep_choices, kept_choices

Z = noise(1, 4, 3, 4, 2)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """A bundle that loads in no time, yet has caches, halos and moments; and what it must decode Z to."""

    def make():
        return Chain(first=Conv(4, 4), norm=GroupNorm(2, 4), activation=nn.SiLU(), last=Conv(4, 3))

    model, folder = layer_vae(tmp_path_factory.mktemp("small"), make, (4, 3), time_stride=1, dtype="float32")
    return folder, model.decode(Z.double())


@pytest.fixture
def own(small, tmp_path):
    return shutil.copytree(small[0], tmp_path / "bundle")


@pytest.fixture
def expected(small):
    return small[1]


def decode(path):
    with halovae.load(path, backend="torch", device="cpu", tiles=2) as vae:
        return vae.decode(Z)


def rewrite_manifest(folder, change):
    content = json.loads((folder / "manifest.json").read_text())
    del content["digest"]
    change(content)
    (folder / "manifest.json").write_text(json.dumps({**content, "digest": digest(content)}))


def test_a_newer_format(own):
    rewrite_manifest(own, lambda content: content.update(format=4))
    with pytest.raises(BundleError, match=r"format 4.*upgrade"):
        decode(own)


@pytest.mark.parametrize("name", ["../elsewhere.onnx", "/elsewhere.onnx", "stages/../../elsewhere.onnx"])
def test_a_path_that_leaves_the_bundle(own, name):
    rewrite_manifest(own, lambda content: next(iter(content["parts"]["decoder"]["stages"].values())).update(graph=name))
    with pytest.raises(BundleError, match="outside the bundle"):
        Bundle(own)


@pytest.mark.parametrize(("key", "value"), [("shape", ["h +"]), ("shape", ["h\n"]), ("dtype", "float8")])
def test_a_size_or_a_type_that_is_not_one_is_refused_by_its_place(own, key, value):
    rewrite_manifest(
        own, lambda content: content["parts"]["decoder"]["programs"][0]["tensors"]["t0"].update({key: value})
    )
    with pytest.raises(BundleError, match=rf"damaged.*tensors.*{key}"):
        Bundle(own)


def test_a_manifest_saved_by_an_editor(own, expected):
    (own / "manifest.json").write_text((own / "manifest.json").read_text(), "utf-8-sig", newline="\r\n")
    assert error(decode(own), expected) < 1e-4


@seeded(examples=200)
@given(data=st.data())
def test_a_damaged_manifest_gives_the_right_result_or_an_error(small, own, expected, data):
    text = bytearray((small[0] / "manifest.json").read_bytes())
    marks = np.flatnonzero(np.frombuffer(text, np.uint8) > 32)  # spaces are most of the file, and mean nothing
    start = int(marks[data.draw(st.integers(0, len(marks) - 1))])
    text[start : start + data.draw(st.integers(0, 3))] = data.draw(
        st.sampled_from([b"", b"0", b"7", b'"', b",", b" ", b"h", b"\xff"])
    )
    (own / "manifest.json").write_bytes(text)
    try:
        result = decode(own)
    except halovae.HalovaeError:
        return
    assert error(result, expected) < 1e-4


def entries(node, path=()):
    """The path of every entry in a JSON tree."""
    if isinstance(node, dict | list):
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield (*path, key)
            yield from entries(child, (*path, key))


def one_entry_of_each_kind(content):
    """Entries are of one kind if their paths differ only in indices and in names that the exporter made up."""
    by_kind = {}
    for path in entries(content):
        kind = tuple(key if re.fullmatch("[a-z_]+|sha256", str(key)) else "*" for key in path)
        by_kind.setdefault(kind, path)
    return list(by_kind.values())


def spoil(path, value, content):
    parent = functools.reduce(operator.getitem, path[:-1], content)
    if value == "(deleted)":
        del parent[path[-1]]
    else:
        parent[path[-1]] = value


@pytest.mark.parametrize(
    "value", ["(deleted)", 0, "3*h", *map(slow, [None, -1, 7, "t1", "h +", "float16", []])], ids=str
)
def test_a_wrong_manifest_with_a_right_digest_gives_the_right_result_or_an_error(own, expected, value):
    """The digest stops nearly all damage. This reaches the parser, and the runtime's use of what the parser lets by."""
    intact, faults = (own / "manifest.json").read_text(), {}
    content = json.loads(intact)
    del content["digest"]
    for path in one_entry_of_each_kind(content):
        (own / "manifest.json").write_text(intact)
        rewrite_manifest(own, functools.partial(spoil, path, value))
        try:
            assert error(decode(own), expected) < 1e-4
        except halovae.HalovaeError as raised:
            assert "digest" not in str(raised).replace(str(own), "")
        except Exception as raised:
            faults[path] = repr(raised)[:100]
    assert faults == {}


def test_format_1_keeps_a_models_tiles_among_its_windows(tmp_path):
    """These files are never written again. The expected values are diffusers' own."""
    shutil.unpack_archive(DATA / "format1/h3_bundle.tar.xz", tmp_path, filter="data")
    known = load_file(DATA / "format1/h3_expected.safetensors")
    with halovae.load(tmp_path, device="cpu") as vae:
        assert (vae.info.traits.tiling, vae.info.traits.windows) == (Tiling(256, 64), Windows(17, 5, 3))
        assert error(vae.decode(known["latents"])[..., :1], known["first_column"]) < 1e-4  # two tiles, two windows


def test_an_old_manifest_gets_the_fields_that_it_lacks(own, tmp_path):
    shutil.unpack_archive(DATA / "format1/bundle.tar.xz", tmp_path / "old", filter="data")
    old = Bundle(tmp_path / "old")
    assert (old.manifest.format, old.manifest.layout, old.manifest.is_fused) == (1, "planar", False)
    rewrite_manifest(own, lambda content: content.pop("is_fused"))
    assert Bundle(own).manifest.is_fused


@pytest.mark.parametrize(("archive", "name"), [("format1/bundle.tar.xz", "."), ("format2/bundles.tar.xz", "ltx")])
def test_an_old_bundles_id_is_its_stored_digest(tmp_path, archive, name):
    shutil.unpack_archive(DATA / archive, tmp_path, filter="data")
    stored = json.loads((tmp_path / name / "manifest.json").read_text())
    assert "hosts" not in stored["traits"]  # so it is migrated
    assert Bundle(tmp_path / name).id == stored["digest"]


def test_tuned_choices_outlast_a_new_migration_but_not_a_new_manifest(own, tmp_path, monkeypatch):
    def rename(content):
        content["traits"]["title"] = "renamed"

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    cpu, choices = torch.device("cpu"), TunedChoices(fastest="torch")
    keep_choices(Bundle(own), cpu, choices)
    with monkeypatch.context() as patch:
        patch.setattr("halovae.bundle.parsing.migrate_manifest", rename)
        migrated = Bundle(own)
    assert migrated.manifest.traits.title == "renamed"
    assert kept_choices(migrated, cpu) == choices

    rewrite_manifest(own, rename)
    assert kept_choices(Bundle(own), cpu) == TunedChoices()


@pytest.mark.parametrize(("name", "tolerance"), [("seedvr2", 1e-2), ("ltx", 1e-4), ("hunyuan", 1e-4)])
def test_bundles_of_format_2_still_decode(tmp_path, name, tolerance):
    """These files are never written again. They have long programs in float16, a delay line, and a store."""
    shutil.unpack_archive(DATA / "format2/bundles.tar.xz", tmp_path, filter="data")
    known = load_file(DATA / "format2/expected.safetensors")
    with halovae.load(tmp_path / name, backend="torch", device="cpu", tiles=2) as vae:
        assert error(vae.decode(known[f"{name}.latents"]), known[f"{name}.decoded"]) < tolerance


@pytest.mark.parametrize("half", [{"tiling": Tiling(256, 64)}, {"windows": Windows(17, 5, 3)}], ids=str)
def test_a_video_model_cannot_have_tiles_or_windows_alone(half):
    with pytest.raises(ValueError, match="both `tiling` and `windows`"):
        Traits("video", 4, 16, 4, "float16", None, **half)
