"""Keeps a record of the files that halovae has written into a user's folder, so that it replaces only those."""

from collections.abc import Collection, Iterable
from pathlib import Path

from halovae._util.files import sha256, write_atomically, writing
from halovae.errors import OutputError

_RECORD = ".halovae.sha256"  # in the format of `sha256sum`


def own_files(folder: Path) -> dict[str, str]:
    """Returns the hash of each file that is still as the record has it, by its name."""
    record = folder / _RECORD
    with writing(folder):
        lines = record.read_text(encoding="utf-8", errors="replace").splitlines() if record.exists() else []
        listed = {line.partition("  ")[2] for line in lines}
        hashes = {path.name: sha256(path) for path in folder.glob("*") if path.name in listed and path.is_file()}
    return {name: content for name, content in hashes.items() if f"{content}  {name}" in lines}


def record_own_files(folder: Path, hashes: Iterable[tuple[str, str]]) -> None:
    """Takes each file's name and its hash. A name may come with several."""
    write_atomically(folder / _RECORD, "".join(f"{content}  {name}\n" for name, content in sorted(hashes)).encode())


def check_replaceable(folder: Path, names: Collection[str]) -> dict[str, str]:
    """Raises OutputError unless halovae wrote each of these files in the folder. Returns its `own_files`."""
    own = own_files(folder)
    foreign = set(names) - own.keys()
    if foreign:
        raise OutputError(
            f"{folder} holds files that halovae did not write, or that were changed since ({min(foreign)}); "
            "move them, or choose another folder"
        )
    return own
