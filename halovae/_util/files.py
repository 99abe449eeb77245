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


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def temporary_name(path: Path) -> Path:
    """A hidden sibling of `path`. It keeps the suffix, from which writers infer the format."""
    return path.with_name(f".{path.stem[:80]}.{secrets.token_hex(4)}.partial{path.suffix}")


def flush_to_disk(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Report the operating system's refusals (a full disk, no permission) as errors about `path`."""
    try:
        yield
    except OSError as error:
        raise OutputError(f"cannot write {path}: {error.strerror or error}") from error


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which becomes `path` if the block ends without an error."""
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
    """Yield a temporary folder, which replaces the folder `path` if the block ends without an error."""
    target = path.resolve()
    partial = temporary_name(target)
    with writing(path):
        partial.mkdir(parents=True)
        try:
            yield partial
            for file in partial.rglob("*"):
                if file.is_file():
                    flush_to_disk(file)
            if not target.exists():
                partial.rename(target)
            elif not _swap(partial, target):
                aside = target.rename(temporary_name(target))
                partial.rename(target)
                partial = aside
        finally:
            shutil.rmtree(partial, ignore_errors=True)


def _swap(a: Path, b: Path) -> bool:
    """Exchange two paths in one step, where the system can (Linux, on most local file systems)."""
    at_cwd, exchange = -100, 2
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    return rename is not None and rename(at_cwd, os.fsencode(a), at_cwd, os.fsencode(b), exchange) == 0
