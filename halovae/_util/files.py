"""Writes files and folders so that a path holds either its old content or the whole new one.

The content is made under a temporary name, and is renamed when it is whole.
"""

import errno
import hashlib
import logging
import os
import secrets
import shutil
import stat
import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from pathlib import Path

from halovae.errors import OutputError, optional_dependencies

log = logging.getLogger("halovae")

RANDOM_PART = "[0-9a-f]" * 8  # a glob pattern for that part of a `temporary_name`
LOCK = ".lock"
_RECORD = ".halovae.sha256"  # lists the files that halovae has written into a folder, as `sha256sum` does


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def cache_folder() -> Path:
    """Returns the folder for what halovae can make again. It need not exist yet."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "halovae"


def system_reason(error: OSError) -> str:
    """Returns the cause, such as "Permission denied", without the number and the path that `str` would add."""
    return error.strerror or str(error)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Reports the operating system's refusals (a full disk, no permission) as errors about `path`."""
    try:
        yield
    except OSError as error:
        raise OutputError(f"cannot write {path}: {system_reason(error)}") from error


def temporary_name(path: Path, suffix: str = "") -> Path:
    """Returns a new hidden name beside `path`."""
    stem = path.stem[:50]  # at 4 bytes a character, this leaves room for the rest within the limit on a name's length
    return path.with_name(f".{stem}.{secrets.token_hex(4)}.partial{suffix}")


def remove_partial_outputs(folder: Path) -> None:
    """Removes what `output_file` and `output_folder` have left in a folder when their process was killed."""
    if not folder.is_dir():
        return
    with writing(folder), os.scandir(folder) as entries:
        for path in (Path(entry) for entry in entries if fnmatch(entry.name, f".*.{RANDOM_PART}.partial")):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()


def flush_to_disk(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def _resolve_links(path: Path) -> Path:
    """Returns where `path` leads, which need not exist yet. A loop of links raises."""
    try:
        return Path(os.path.realpath(path, strict=True))
    except FileNotFoundError:
        return Path(os.path.realpath(path))


# Files


@contextmanager
def output_file(path: Path) -> Iterator[Path]:
    """Yields a temporary file. `path` gets its content if the block ends without an error.

    It is for a path that the user has named, which stays what it is: a link, a device, a private file. The temporary
    file lacks its suffix, so that no search for *.mp4 finds one that a killed process has left.
    """
    with writing(path):
        if path.is_dir():
            raise OutputError(f"cannot write {path}: it is a folder; name a file")
        if path.exists() and not os.access(path, os.W_OK):
            raise OutputError(f"cannot write {path}: it is read-only; change its permissions, or name another file")
        target = _resolve_links(path)
        if not path.exists() or (path.is_file() and os.access(target.parent, os.W_OK)):
            with _replacing(target) as partial:
                yield partial
        else:  # a pipe, a device, or a file in a folder that takes no new ones; writers need a file to seek in
            with tempfile.TemporaryDirectory(prefix="halovae-") as folder:
                partial = Path(folder, "output")
                yield partial
                _copy_into(partial, path)


def write_atomically(path: Path, content: bytes | memoryview) -> None:
    """Writes a file that halovae has named, such as a bundle's. A link is replaced, since others share its target."""
    with writing(path), _replacing(path, path.suffix) as partial:
        partial.write_bytes(content)


def check_is_no_input(out: Path | None, *inputs: Path | None) -> None:
    """Raises OutputError if writing `out` would replace one of the inputs, under whatever name."""
    for source in inputs:
        with suppress(OSError):  # one of the two does not exist
            if out is not None and source is not None and out.samefile(source):
                raise OutputError(f"cannot write {out}: it is the input {source}; name another output")


@contextmanager
def _replacing(target: Path, suffix: str = "") -> Iterator[Path]:
    """Yields a temporary file beside `target`, which then takes its place and its permissions."""
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = temporary_name(target, suffix)
    try:
        partial.touch(mode=0o600 if target.exists() else 0o666)  # the file that it replaces may be private
        yield partial
        flush_to_disk(partial)
        if target.exists():
            _copy_permissions(target, partial)
        try:
            partial.replace(target)
        except OSError as error:
            if error.errno not in (errno.EBUSY, errno.EPERM) or target.is_symlink():
                raise
            _copy_into(partial, target)  # it is a mounted file, or another user's in a folder like /tmp
    finally:
        partial.unlink(missing_ok=True)


def _copy_permissions(old: Path, new: Path) -> None:
    """Copies the mode and the access lists. If the group is another one, it gets only what everybody had."""
    with suppress(PermissionError):  # the file system has no permissions
        shutil.copystat(old, new)
        os.utime(new)
        if new.stat().st_gid != old.stat().st_gid:
            mode = stat.S_IMODE(new.stat().st_mode)
            new.chmod(mode & ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3)


def _copy_into(source: Path, target: Path) -> None:
    """Overwrites `target` in place. A file's room is reserved first, so that a full disk leaves its old content."""
    is_file = target.is_file()
    with source.open("rb") as reader, os.fdopen(os.open(target, os.O_WRONLY), "wb") as writer:
        if is_file:
            _reserve(writer.fileno(), target.stat().st_size, source.stat().st_size)
        shutil.copyfileobj(reader, writer)
        if is_file:
            writer.truncate()
            os.fsync(writer.fileno())


def _reserve(descriptor: int, old_size: int, new_size: int) -> None:
    if new_size > old_size and hasattr(os, "posix_fallocate"):  # macOS and Windows lack it
        try:
            os.posix_fallocate(descriptor, old_size, new_size - old_size)
        except OSError:
            os.ftruncate(descriptor, old_size)  # the file may have grown by some of it
            raise


# Folders


@contextmanager
def output_folder(path: Path, *, replaces_own_files: bool = False) -> Iterator[Path]:
    """Yields a temporary folder, whose files `path` gets if the block ends without an error.

    `path` must be new or empty. With `replaces_own_files` it may also hold what an earlier such call has written. A
    folder that exists stays what it is: a link, a mount point, private.
    """

    def old_files() -> dict[str, str]:
        if replaces_own_files:
            return check_replaceable(path, visible_names(path))
        if path.exists() and (not path.is_dir() or visible_names(path)):
            raise OutputError(f"cannot write {path}: it exists and is not an empty folder; remove it or name another")
        return {}

    with writing(path):
        target = _resolve_links(path)
        is_new = not target.exists()
        old_files()
        partial = temporary_name(target if is_new else target / "files")  # a mount point has its own file system
        partial.mkdir(parents=True)
        try:
            yield partial
            names = sorted(file.name for file in partial.iterdir())
            files = [file.relative_to(partial).as_posix() for file in partial.rglob("*") if file.is_file()]
            for name in files:
                flush_to_disk(partial / name)
            old_names = visible_names(target) if replaces_own_files else set()
            old = old_files()  # again, since the block may have taken minutes
            new = {name: sha256(partial / name) for name in files if replaces_own_files}
            if replaces_own_files:  # both, in case this is killed midway
                record_own_files(partial if is_new else target, {*old.items(), *new.items()})
            if is_new:
                partial.rename(target)
            else:  # the old files all go first, so that none ever lies beside a new one
                out_of_the_way = [(target / name, partial / f".old.{name}") for name in sorted(old_names)]
                _move_all_or_none([*out_of_the_way, *((partial / name, target / name) for name in names)])
            if old:
                record_own_files(target, new.items())
        finally:
            shutil.rmtree(partial, ignore_errors=True)


def _move_all_or_none(moves: list[tuple[Path, Path]]) -> None:
    """Renames each first path to its second, and undoes that after an error: some frames would pass for a clip."""
    try:
        for source, target in moves:
            source.rename(target)
    except BaseException:
        for source, target in reversed(moves):
            if not source.exists():
                target.rename(source)
        raise


def visible_names(folder: Path) -> set[str]:
    """Returns what a user would see in a folder that is about to be written, and that need not exist yet."""
    with writing(folder):
        if not folder.exists():
            return set()
        if not folder.is_dir():
            raise OutputError(f"{folder} is a file, and an export is a folder; choose another name")
        names = {path.name for path in folder.iterdir() if not path.name.startswith(".")}
    return names - {"lost+found"}  # the root of a file system has it


def record_own_files(folder: Path, hashes: Iterable[tuple[str, str]]) -> None:
    """Records that halovae wrote these files, by their names and hashes. A name may come with several."""
    write_atomically(folder / _RECORD, "".join(f"{content}  {name}\n" for name, content in sorted(hashes)).encode())


def check_replaceable(folder: Path, names: Collection[str]) -> dict[str, str]:
    """Raises OutputError unless each of these files is as the folder's record has it. Returns their hashes.

    A subfolder in which the record lists a file stands for all that it holds.
    """
    record = folder / _RECORD
    with writing(folder):
        lines = record.read_text(encoding="utf-8", errors="replace").splitlines() if record.exists() else []
        listed = {line.partition("  ")[2] for line in lines}
        names = list(_with_subfolders_opened(folder, names, listed))
        hashes = {name: sha256(folder / name) for name in names if name in listed and (folder / name).is_file()}
    foreign = [name for name in names if f"{hashes.get(name)}  {name}" not in lines]
    if foreign:
        raise OutputError(
            f"{folder} holds files that halovae did not write, or that were changed since ({min(foreign)}); "
            "move them, or choose another folder"
        )
    return hashes


def _with_subfolders_opened(folder: Path, names: Iterable[str], listed: Collection[str]) -> Iterator[str]:
    for name in names:
        path = folder / name
        if path.is_dir() and not path.is_symlink() and any(own.startswith(f"{name}/") for own in listed):
            yield from _with_subfolders_opened(folder, [f"{name}/{inner.name}" for inner in path.iterdir()], listed)
        else:
            yield name


@contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Makes the folder, and locks it. Any partial file below it is then from a process that was killed, and goes."""
    with optional_dependencies():
        from filelock import FileLock, Timeout

    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / LOCK)
    try:
        held = lock.acquire(blocking=False)
    except Timeout:
        log.info("waiting for another halovae that is writing in %s", folder)
        held = lock.acquire()
    with held:
        for path in folder.rglob(f".*.{RANDOM_PART}.partial*"):
            path.unlink()
        yield
