"""Finds the items among a command's inputs, which are files, folders and lists of paths."""

import json
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

from halovae._util.files import system_reason
from halovae.errors import InputError

_LIST_SUFFIXES = (".txt", ".lst", ".list")


class Finder:
    """Yields the items' absolute paths in no order, and perhaps twice. It holds none, since there may be millions."""

    def __init__(self, inputs: Sequence[Path], suffixes: Collection[str], report: Callable[[str], None]) -> None:
        """`report` takes the message for a folder or a listed path that cannot be used."""
        self._suffixes, self._report = suffixes, report
        self.passed_over: Counter[str] = Counter()  # by suffix
        for path in inputs:
            try:
                path.stat()
            except OSError as error:
                raise InputError(f"cannot read {path}: {system_reason(error)}") from error
        paths = [_absolute(path) for path in inputs]
        self._folders = [path for path in paths if path.is_dir()]
        self._lists = [path for path in paths if path.is_file() and self._is_list(path)]
        others = {*self._folders, *self._lists}
        self._files = [path for path in paths if path not in others]

    def common_folder(self) -> Path:
        """Returns the deepest folder that holds all the inputs. A list's relative paths count from where they start."""
        folders = {*self._folders, *(path.parent for path in self._files if self._takes(path))}
        for path in self._lists:
            for line in filter(self._takes, _lines(path)):
                for base in _bases_with(path, line):
                    folders = {Path(os.path.commonpath([*folders, base, _absolute(base / line).parent]))}
        return Path(os.path.commonpath(folders or [Path.cwd()]))

    def __iter__(self) -> Iterator[str]:
        yield from (str(path) for path in self._files if self._counts(path))
        for folder in self._folders:
            yield from self._walk(folder, above=())
        for path in self._lists:
            yield from self._listed(path)

    def _walk(self, folder: Path, above: tuple[Path, ...]) -> Iterator[str]:
        """Follows links, but not round a loop. Hidden names are other programs', such as macOS's ._a.png."""
        real = folder.resolve()
        if real in above:
            return
        try:
            with os.scandir(folder) as entries:
                for entry in (entry for entry in entries if not entry.name.startswith(".")):
                    if _is_folder(entry):
                        yield from self._walk(Path(entry), (*above, real))
                    elif self._counts(entry.name):
                        yield entry.path
        except OSError as error:
            self._report(f"cannot read {folder}: {system_reason(error)}")

    def _listed(self, path: Path) -> Iterator[str]:
        for line in filter(self._counts, _lines(path)):
            sources = [_absolute(base / line) for base in _bases_with(path, line)]
            if not sources:
                self._report(f"cannot read {line}, which {path} lists: there is no such file")
            elif not sources[0].samefile(sources[-1]):
                self._report(f"{line} in {path} could be {sources[0]} or {sources[-1]}; list its whole path")
            else:
                yield str(sources[0])

    def _is_list(self, path: Path) -> bool:
        """A shell's pattern names captions too, but none of their lines is a path."""
        return path.suffix.lower() in _LIST_SUFFIXES and any(map(self._takes, _lines(path)))

    def _takes(self, path: str | Path) -> bool:
        return _suffix(path) in self._suffixes

    def _counts(self, path: str | Path) -> bool:
        """Returns whether the file is an item, and notes it if it is not."""
        if self._takes(path):
            return True
        self.passed_over[_suffix(path)] += 1
        return False


def _suffix(path: str | Path) -> str:
    return os.path.splitext(path)[1].lower()  # noqa: PTH122, as a Path for each file would slow a rerun


def _is_folder(entry: os.DirEntry[str]) -> bool:
    """A link that cannot be followed counts as a file, so that the rest of its folder is still read."""
    try:
        return entry.is_dir()
    except OSError:
        return False


def _absolute(path: Path) -> Path:
    """Keeps the names of links, unless a .. follows one."""
    if path.name == "..":
        return path.resolve()
    return path.parent.resolve() / path.name if ".." in path.parts else path.absolute()


def _lines(path: Path) -> Iterator[str]:
    """Yields a list's paths, without its comments. Windows puts quotes round those that it copies."""
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))
    try:
        with path.open(encoding=encoding, errors="surrogateescape") as text:
            for line in map(str.strip, text):
                if line and (not line.startswith("#") or _bases_with(path, line)):
                    yield os.path.expanduser(line.strip('"'))  # noqa: PTH111, as Path's raises for an unknown ~name
    except UnicodeError as error:
        raise InputError(f"cannot read {path}: it is only partly in {encoding}; save it as UTF-8") from error


def _bases_with(list_file: Path, line: str) -> list[Path]:
    """Returns the folders from which a list's line leads to a file: the list's own, and the current one."""
    bases = [_absolute(Path(line)).parent] if Path(line).is_absolute() else [list_file.parent, Path.cwd()]
    return [base for base in bases if os.path.exists(base / line)]  # noqa: PTH110, as Path's raises for a long name
