"""Hashing, and writing so that a path holds either its old content or the whole new one."""

import ctypes
import hashlib
import os
import secrets
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from halovae.errors import OutputError

# Linux's constants for renameat2.
_AT_FDCWD = -100  # a relative path starts at the working directory
_RENAME_EXCHANGE = 2


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def temporary_name(path: Path) -> Path:
    """Returns a new hidden name beside `path`. It keeps the suffix, from which writers infer the format."""
    stem = path.stem[:80]  # leaves room for the rest within the limit on a name's length
    return path.with_name(f".{stem}.{secrets.token_hex(4)}.partial{path.suffix}")


def flush_to_disk(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def system_reason(error: OSError) -> str:
    """Returns the cause, such as "Permission denied", without the number and the path that `str` would add."""
    if error.strerror:
        return error.strerror
    return str(error)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Reports the operating system's refusals (a full disk, no permission) as errors about `path`."""
    try:
        yield
    except OSError as error:
        raise OutputError(f"cannot write {path}: {system_reason(error)}") from error


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yields a temporary path, which becomes `path` if the block ends without an error."""
    if path.is_dir():
        raise OutputError(f"cannot write {path}: it is a folder; name a file")
    partial = temporary_name(path)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
            flush_to_disk(partial)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes) -> None:
    with atomic_file(path) as partial:
        partial.write_bytes(content)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yields a temporary folder, which replaces the folder `path` if the block ends without an error."""
    target = path.resolve()
    partial = temporary_name(target)
    with writing(path):
        partial.mkdir(parents=True)
        try:
            yield partial
            for file in partial.rglob("*"):
                if file.is_file():
                    flush_to_disk(file)
            _move_into_place(partial, target)
        finally:
            shutil.rmtree(partial, ignore_errors=True)  # the unfinished folder or, after a swap, the old one


def _move_into_place(new: Path, target: Path) -> None:
    """Gives the folder `new` the name `target`. The folder that had that name is deleted, or left at `new`."""
    if not target.exists():
        new.rename(target)
        return
    swapped = _swap(new, target)
    if not swapped:
        old = target.rename(temporary_name(target))
        new.rename(target)
        shutil.rmtree(old, ignore_errors=True)


def _swap(a: Path, b: Path) -> bool:
    """Exchanges two paths in one step. Returns False where the system cannot: it takes Linux and a local disk."""
    if sys.platform != "linux":
        return False
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    if renameat2 is None:
        return False
    status = renameat2(_AT_FDCWD, os.fsencode(a), _AT_FDCWD, os.fsencode(b), _RENAME_EXCHANGE)
    return status == 0
