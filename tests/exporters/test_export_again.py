"""Exporting into a folder that is already there: its engines, its users, and `halovae prune` afterwards."""

import logging
import os
import shutil
import signal
import threading
from pathlib import Path

import pytest
from families import expected, reference, sample
from real_ranks import FORKS
from support import error
from trt_support import RTX, load, mend

import halovae
from halovae._util.files import exclusive
from halovae.bundle.engine_records import read_builds
from halovae.bundle.folder import Bundle
from halovae.cli import main
from halovae.engines.prune import prune
from halovae.errors import BackendError, BundleError, CheckpointError, OutputError

OLD, NEW = "sdxl", "flux1"  # both have 4 latent channels
LATENTS = sample(OLD, "decoder", 1, 2, 3)


def export(name, out, **options):
    return halovae.export(reference(name), out, **{"dtype": "float32", "parts": ["decoder"], "whole": True, **options})


def is_of(name, vae):
    return error(vae.decode(LATENTS), expected(name, "decoder", LATENTS)) < 1e-4


def files(folder):
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file()}


def inodes(folder):
    return {name: (folder / name).stat().st_ino for name in files(folder)}


@pytest.fixture
def old(fake_tensorrt, tmp_path):
    path = export(OLD, tmp_path / "my bundle")
    halovae.build(path, backend=RTX, max_size=(16, 16))
    return path


def test_the_same_export_touches_only_the_manifest(old, caplog):
    before = inodes(old)
    export(OLD, old)
    after = inodes(old)
    assert before.keys() == after.keys()
    assert [name.name for name in before if before[name] != after[name]] == ["manifest.json"]
    assert is_of(OLD, load(old))
    assert prune(old).files == 0
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_it_mends_a_damaged_file(old):
    weight = next(old.glob("stages/weights/*.bin"))
    weight.write_bytes(bytes(weight.stat().st_size))
    export(OLD, old)
    assert is_of(OLD, load(old, "torch"))


@pytest.mark.parametrize("backend", [RTX, "onnxruntime", "torch"])
def test_a_process_that_has_the_bundle_open_goes_on(old, backend):
    with load(old, backend) as vae:  # it has read no graph and no engine yet
        export(NEW, old)
        assert is_of(OLD, vae)
    assert is_of(NEW, load(old, "torch"))


def test_engines_of_other_weights_are_never_used(old, caplog):
    export(NEW, old)
    assert "do not fit this one; run `halovae build" in caplog.text
    with pytest.raises(BackendError, match="built for an earlier export") as raised:
        load(old)
    mend(raised)
    assert is_of(NEW, load(old))


def test_engines_for_the_other_axis_are_never_used(old):
    export(OLD, old, axis="width")
    with pytest.raises(BackendError, match="built for an earlier export"):
        load(old)


def test_a_part_that_is_added_or_dropped_costs_no_other_engine(fake_tensorrt, old):
    export(OLD, old, parts=["encoder", "decoder"])
    assert prune(old).files == 0
    halovae.build(old, backend=RTX, max_size=(16, 16))
    assert len(fake_tensorrt.built) == 2

    export(OLD, old)
    prune(old)
    assert len(list(old.glob("engines/*/*.engine"))) == 1
    assert is_of(OLD, load(old))


def test_the_folder_itself_is_never_replaced(tmp_path, monkeypatch):
    """A mount point cannot be, and the shell's working directory must not be."""
    folder = tmp_path / "mounted"
    (folder / "lost+found").mkdir(parents=True)
    identity, parent_changed = folder.stat().st_ino, tmp_path.stat().st_mtime_ns
    monkeypatch.chdir(folder)
    for name in (OLD, NEW):
        export(name, ".")
        assert is_of(name, load(".", "torch"))
    assert (Path.cwd().stat().st_ino, tmp_path.stat().st_mtime_ns) == (identity, parent_changed)


def test_a_failed_export_leaves_things_as_they_were(old, tmp_path, monkeypatch):
    def fail(*args, **kwargs):
        raise CheckpointError("after the graphs are written")

    before = inodes(old)
    monkeypatch.setattr("halovae.exporters.bundles.built_in_families", fail)
    for name, out in ((OLD, old), (NEW, old), (NEW, tmp_path / "new")):
        with pytest.raises(CheckpointError):
            export(name, out)
    assert inodes(old) == before and not (tmp_path / "new").exists()


def export_until_killed(out, renames):
    """Dies once it has renamed that many files, or with None once it has renamed all."""
    replace, done = Path.replace, []

    def replace_or_die(source, target):
        is_last = Path(target).name == "manifest.json"
        if len(done) == renames or (is_last and renames == "all but the manifest"):
            os.kill(os.getpid(), signal.SIGKILL)
        done.append(replace(source, target))
        if is_last:
            os.kill(os.getpid(), signal.SIGKILL)

    Path.replace = replace_or_die
    export(NEW, out)


def kill_export(out, renames):
    process = FORKS.Process(target=export_until_killed, args=(out, renames))
    process.start()
    process.join(120)
    assert process.exitcode == -signal.SIGKILL


@pytest.mark.parametrize(("renames", "left"), [(2, OLD), ("all but the manifest", OLD), (None, NEW)])
def test_kill_9_leaves_the_old_bundle_or_the_new(old, renames, left):
    before = files(old)
    kill_export(old, renames)
    assert is_of(left, load(old, "torch"))
    if left == OLD:
        prune(old)
        assert files(old) == before and is_of(OLD, load(old))


def test_a_first_export_that_was_killed_can_be_repeated(tmp_path):
    kill_export(tmp_path / "bundle", "all but the manifest")
    assert is_of(NEW, load(export(NEW, tmp_path / "bundle"), "torch"))
    assert files(tmp_path / "bundle") == files(export(NEW, tmp_path / "clean"))


def test_prune_leaves_just_what_a_clean_export_and_build_would(old, tmp_path, capsys, caplog):
    with caplog.at_level(logging.INFO, "halovae"):
        export(NEW, old)
    assert "`halovae prune '" in caplog.text
    for options in ({"workspace": "1GiB"}, {}):  # the second build supersedes the first
        halovae.build(old, backend=RTX, max_size=[(8, 8), (8, 16)], **options)
    (old / "engines" / RTX / "timing-1.cache").touch()
    before = {name: (old / name).stat().st_size for name in files(old)}

    assert main(["prune", str(old)]) == 0
    deleted = before.keys() - files(old)
    assert f"deleted {len(deleted)} unused files" in capsys.readouterr().out
    assert [build.max_size for build in read_builds(Bundle(old))] == [(8, 16), (8, 8)]
    clean = export(NEW, tmp_path / "clean")
    halovae.build(clean, backend=RTX, max_size=[(8, 8), (8, 16)])

    def inputs_of_files(folder):  # the double's engines hold their bundle's path, so the hashes of their content differ
        return sorted(name.name.split("-")[0] for name in files(folder))

    assert inputs_of_files(old) == sorted([*inputs_of_files(clean), "timing"])
    assert is_of(NEW, load(old))


def test_an_export_reads_no_file_of_the_one_before(old, monkeypatch, caplog):
    monkeypatch.setattr("halovae.bundle.leftovers.sha256", lambda path: pytest.fail(f"{path} was read"))
    with caplog.at_level(logging.INFO, "halovae"):
        export(NEW, old)
    assert "of an earlier export stay" in caplog.text


def test_prune_deletes_nothing_beside_a_record_that_it_cannot_read(old):
    export(NEW, old)
    next(old.glob("engines/*/*.json")).write_text("{")
    before = files(old)
    with pytest.raises(BundleError, match="damaged"):
        prune(old)
    assert files(old) == before


@pytest.mark.parametrize("folder", ["stages", f"engines/{RTX}"])
def test_prune_waits_for_an_export_or_a_build(old, folder):
    engine = next(old.glob("engines/*/*.engine"))
    unlisted = shutil.copy(engine, engine.with_name("0" * 20 + engine.name[20:]))
    pruning = threading.Thread(target=prune, args=(old,))
    with exclusive(old / folder):
        pruning.start()
        pruning.join(0.5)
        assert pruning.is_alive() and unlisted.exists()
    pruning.join()
    assert not unlisted.exists()


def test_prune_leaves_files_that_only_have_names_like_ours(old):
    export(NEW, old)
    hashed = "0123456789abcdef0123"
    names = [
        *("stages/mine.onnx", f"stages/{hashed}.onnx", f"stages/weights/{hashed}.bin", "stages/.mine.partial.onnx"),
        *(f"engines/{RTX}/{hashed}-{hashed[:12]}-0.engine", "engines/mine/a.engine", ".manifest.mine.partial.json"),
    ]
    for name in names:
        (old / name).parent.mkdir(exist_ok=True)
        (old / name).write_text("mine")
    assert prune(old).files > 0
    assert all((old / name).read_text() == "mine" for name in names)
    assert files(old / "engines/mine") == {Path("a.engine")}


@pytest.mark.parametrize(
    "contents",
    [
        {"manifest.json": '{"name": "my app"}', "stages/one.onnx": "mine"},
        {"manifest.json": "my notes", "stages/.lock": ""},
        {"manifest.json": '{"digest": "sha256:00"}', "stages/one.onnx": "mine"},
        {"stages/.lock": "", "stages/one.onnx": "mine"},
    ],
)
def test_a_folder_that_only_looks_like_a_bundle_is_left_alone(tmp_path, contents):
    (tmp_path / "stages").mkdir()
    for name, text in contents.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(OutputError, match="not a bundle's"):
        export(OLD, tmp_path)
    assert {str(name): (tmp_path / name).read_text() for name in files(tmp_path)} == contents
