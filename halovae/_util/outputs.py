"""Writing to a path that the user has named. What is there stays what it is: a link, a device, a private file."""

import errno
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from halovae._util.files import flush_to_disk, temporary_name, writing
from halovae.errors import OutputError


@contextmanager
def output_file(path: Path) -> Iterator[Path]:
    """Yields a temporary file with the same suffix. `path` gets its content if the block ends without an error."""
    with writing(path):
        if path.is_dir():
            raise OutputError(f"cannot write {path}: it is a folder; name a file")
        if path.exists() and not os.access(path, os.W_OK):
            raise OutputError(f"cannot write {path}: it is read-only; change its permissions, or name another file")
        target = _resolve_links(path)
        can_be_replaced = path.is_file() and os.access(target.parent, os.W_OK)
        if can_be_replaced or not path.exists():
            with _beside(target, path.suffix) as partial:
                yield partial
        else:  # a pipe, a device, or a file in a folder that takes no new ones
            with tempfile.TemporaryDirectory(prefix="halovae-") as folder:
                partial = Path(folder, f"output{path.suffix}")
                yield partial
                _copy_content(partial, path)


def check_is_no_input(out: Path | None, *inputs: Path | None) -> None:
    """Raises OutputError if writing `out` would replace one of the inputs, under whatever name."""
    for source in inputs:
        with suppress(OSError):  # one of the two does not exist
            if out is not None and source is not None and out.samefile(source):
                raise OutputError(f"cannot write {out}: it is the input {source}; name another output")


def write_output(path: Path, content: bytes) -> None:
    with output_file(path) as partial:
        partial.write_bytes(content)


def _resolve_links(path: Path) -> Path:
    """A link may name a file that does not exist yet."""
    try:
        return Path(os.path.realpath(path, strict=True))
    except FileNotFoundError:
        return Path(os.path.realpath(path))


@contextmanager
def _beside(target: Path, suffix: str) -> Iterator[Path]:
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = temporary_name(target.with_suffix(suffix))
    try:
        partial.touch(mode=0o600 if target.exists() else 0o666)  # the file that it replaces may be private
        yield partial
        flush_to_disk(partial)
        if not target.exists():
            partial.replace(target)
        elif not _replace_unnoticed(partial, target):
            _copy_content(partial, target)
    finally:
        partial.unlink(missing_ok=True)


def _replace_unnoticed(partial: Path, target: Path) -> bool:
    """Renames `partial` to `target`, with the latter's owner and permissions. Returns False where that cannot be."""
    old, new = target.stat(), partial.stat()
    has_other_names = old.st_nlink > 1
    if has_other_names:
        return False
    try:
        if (old.st_uid, old.st_gid) != (new.st_uid, new.st_gid):
            os.chown(partial, old.st_uid, old.st_gid)
        shutil.copystat(target, partial)  # access lists too
        os.utime(partial)
        partial.replace(target)
    except OSError as error:
        is_mount_point = error.errno == errno.EBUSY
        if is_mount_point or isinstance(error, PermissionError):
            return False
        raise
    return True


def _copy_content(source: Path, target: Path) -> None:
    """Overwrites `target` in place. A file's room is reserved first, so that a full disk leaves its old content."""
    with source.open("rb") as reader, os.fdopen(os.open(target, os.O_WRONLY), "wb") as writer:
        old = os.fstat(writer.fileno())
        is_file = stat.S_ISREG(old.st_mode)
        if is_file:
            _reserve(writer.fileno(), old.st_size, source.stat().st_size)
        shutil.copyfileobj(reader, writer)
        if is_file:
            writer.truncate()
            os.fsync(writer.fileno())


def _reserve(descriptor: int, old_size: int, new_size: int) -> None:
    if new_size <= old_size or not hasattr(os, "posix_fallocate"):  # macOS and Windows lack it
        return
    try:
        os.posix_fallocate(descriptor, old_size, new_size - old_size)
    except OSError:
        os.ftruncate(descriptor, old_size)
        raise
