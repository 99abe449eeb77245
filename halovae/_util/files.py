"""Hashing, and writing so that a path holds either its old content or the whole new one."""

import hashlib
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from halovae.errors import OutputError

# Glob patterns for the names that `temporary_name` gives.
RANDOM_PART = "[0-9a-f]" * 8
PARTIAL_FILES = f".*.{RANDOM_PART}.partial*"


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


def write_atomically(path: Path, content: bytes | memoryview) -> None:
    with atomic_file(path) as partial:
        partial.write_bytes(content)


def visible_names(folder: Path) -> set[str]:
    """Returns what a user would see in a folder that is about to be written, and that need not exist yet."""
    with writing(folder):
        if not folder.exists():
            return set()
        if not folder.is_dir():
            raise OutputError(f"{folder} is a file, and an export is a folder; choose another name")
        names = {path.name for path in folder.iterdir() if not path.name.startswith(".")}
    return names - {"lost+found"}  # the root of a file system has it


def cache_folder() -> Path:
    """Returns the folder for what halovae can make again. It need not exist yet."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "halovae"
