"""An output holds its old content or the whole new one, and stays the kind of thing that it was."""

import errno
import itertools
import os
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import file_size_limit

from halovae._util.files import output_file, output_folder, write_atomically
from halovae.errors import OutputError


def write_output(path, content):
    with output_file(path) as partial:
        partial.write_bytes(content)


@pytest.fixture
def old(tmp_path):
    path = tmp_path / "old.bin"
    path.write_bytes(b"the old content")
    return path


@pytest.mark.parametrize("target", ["old.bin", "new folder/new.bin"])
def test_a_link_is_written_through(tmp_path, old, target):
    link = tmp_path / "latest.bin"
    link.symlink_to(target)
    write_output(link, b"new")
    assert link.is_symlink() and (tmp_path / target).read_bytes() == b"new"


def test_no_search_by_suffix_finds_a_file_that_is_being_written(tmp_path):
    with output_file(tmp_path / "out.mp4") as partial:
        assert partial.exists() and list(tmp_path.glob("*.mp4")) == []


def test_a_name_of_the_greatest_length(tmp_path):
    path = tmp_path / ("猫" * 83 + ".png")
    write_output(path, b"new")
    assert path.read_bytes() == b"new"


def test_a_loop_of_links(tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(OutputError, match="symbolic links"):
        write_output(tmp_path / "loop", b"new")


def test_a_files_other_names_keep_the_old_content(tmp_path, old):
    (tmp_path / "other.bin").hardlink_to(old)
    write_output(old, b"new")
    assert old.read_bytes() == b"new" and (tmp_path / "other.bin").read_bytes() == b"the old content"


def test_a_file_that_halovae_names_is_not_written_through_a_link(tmp_path, old):
    (tmp_path / "manifest.json").symlink_to(old)
    write_atomically(tmp_path / "manifest.json", b"new")
    assert (tmp_path / "manifest.json").read_bytes() == b"new" and old.read_bytes() == b"the old content"


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_permissions_are_kept_and_nobody_else_sees_the_partial_file(old, mode):
    old.chmod(mode)
    with output_file(old) as partial:
        partial.write_bytes(b"new")
        assert stat.S_IMODE(partial.stat().st_mode) == 0o600
    assert stat.S_IMODE(old.stat().st_mode) == mode and old.read_bytes() == b"new"


def test_a_new_file_gets_the_usual_permissions(tmp_path, old):
    write_output(tmp_path / "new.bin", b"new")
    assert (tmp_path / "new.bin").stat().st_mode == old.stat().st_mode


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
@pytest.mark.parametrize(("before", "after"), [(0o660, 0o600), (0o664, 0o644)])
def test_the_rights_of_one_group_do_not_pass_to_another(old, before, after):
    os.chown(old, 1234, 5678)
    old.chmod(before)
    write_output(old, b"new")
    assert stat.S_IMODE(old.stat().st_mode) == after


@pytest.fixture
def mounted(old, monkeypatch):
    def refuse(self, target):
        raise OSError(errno.EBUSY, os.strerror(errno.EBUSY))

    monkeypatch.setattr(Path, "replace", refuse)
    return old


@pytest.mark.parametrize("content", [b"new", b"new, and longer than the old content"])
def test_a_file_that_is_a_mount_point_is_written_in_place(tmp_path, mounted, content):
    write_output(mounted, content)
    assert mounted.read_bytes() == content and list(tmp_path.iterdir()) == [mounted]


def test_a_mount_point_whose_own_disk_is_full_keeps_its_old_content(tmp_path, mounted):
    output = output_file(mounted)
    output.__enter__().write_bytes(bytes(1000))
    with pytest.raises(OutputError, match="too large"), file_size_limit(100):
        output.__exit__(None, None, None)
    assert mounted.read_bytes() == b"the old content" and list(tmp_path.iterdir()) == [mounted]


def test_a_pipe_stays_a_pipe(tmp_path):
    pipe = tmp_path / "pipe.npy"
    os.mkfifo(pipe)
    with ThreadPoolExecutor() as pool:
        received = pool.submit(pipe.read_bytes)
        write_output(pipe, b"new")
    assert received.result() == b"new" and pipe.is_fifo()


def test_a_full_disk_keeps_the_old_content(tmp_path, old):
    with pytest.raises(OutputError, match="too large"), file_size_limit(100):
        write_output(old, bytes(1000))
    assert old.read_bytes() == b"the old content" and list(tmp_path.iterdir()) == [old]


def write_folder(path, **texts):
    with output_folder(path, replaces_own_files=True) as partial:
        for name, text in texts.items():
            (partial / name).parent.mkdir(parents=True, exist_ok=True)
            (partial / name).write_text(text)


def texts_in(folder):
    return {path.name: path.read_text() for path in folder.iterdir() if path.name != ".halovae.sha256"}


def test_a_folder_loses_only_the_files_that_halovae_wrote(tmp_path):
    folder = tmp_path / "out"
    write_folder(folder, a="1", b="1")
    (folder / ".hidden").write_text("mine")
    write_folder(folder, b="2", c="2")
    assert texts_in(folder) == {".hidden": "mine", "b": "2", "c": "2"}

    (folder / "b").write_text("1")  # as halovae once wrote it, but now it is the user's
    with pytest.raises(OutputError, match=r"changed since \(b\)"):
        write_folder(folder, b="3")
    assert texts_in(folder) == {".hidden": "mine", "b": "1", "c": "2"}


def test_subfolders_are_replaced_only_if_all_in_them_is_halovaes(tmp_path):
    folder = tmp_path / "out"
    write_folder(folder, **{"a/1/x": "1", "b/x": "1"})
    (folder / "b/x").unlink()
    write_folder(folder, **{"a/y": "2", "b/x": "2"})
    assert sorted(path.relative_to(folder).as_posix() for path in folder.glob("*/*")) == ["a/y", "b/x"]

    (folder / "a/mine").mkdir()
    with pytest.raises(OutputError, match=r"changed since \(a/mine\)"):
        write_folder(folder, c="3")
    (folder / "a/mine").rmdir()
    (folder / "a").rename(tmp_path / "elsewhere")
    (folder / "a").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(OutputError, match=r"changed since \(a\)"):
        write_folder(folder, c="3")


@pytest.mark.parametrize("moves", range(4))
def test_an_interrupt_between_two_moves_leaves_the_old_files(tmp_path, monkeypatch, moves):
    write_folder(tmp_path, a="1", b="1")
    rename, counter = Path.rename, itertools.count()

    def interrupted(self, target):
        rename(self, target)
        if next(counter) == moves:
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt):
        write_folder(tmp_path, b="2", c="2")
    assert texts_in(tmp_path) == {"a": "1", "b": "1"}
    write_folder(tmp_path, c="3")
    assert texts_in(tmp_path) == {"c": "3"}
