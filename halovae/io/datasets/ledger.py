"""The record of what an output folder holds, and a run's list of work. Both are on disk, so that memory stays flat.

A name is claimed shortly before its file is written. So a file that a killed run wrote, and did not live to record, is
still known to be halovae's.
"""

import hashlib
import os
import sqlite3
import time
import weakref
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from halovae._util.files import exclusive, writing
from halovae.errors import InputError, OutputError
from halovae.io.datasets.jobs import Item, Outcome, Outline, Task, output_stamp, source_stamp

OWN_FOLDER = ".halovae"
_FORMAT = 1
_SECONDS_BETWEEN_COMMITS = 1  # a killed run does the work of that time again
_CLAIMS_AT_ONCE = 128

# Paths are stored as bytes, since a file's name need not be text.
_TABLES = """
CREATE TABLE IF NOT EXISTS roots (path BLOB PRIMARY KEY);
CREATE TABLE IF NOT EXISTS files (
    output BLOB PRIMARY KEY, name BLOB, source BLOB, source_stamp TEXT, settings TEXT, output_stamp TEXT
);
CREATE INDEX IF NOT EXISTS files_by_name ON files (name);
CREATE TABLE IF NOT EXISTS claims (output BLOB PRIMARY KEY, name BLOB, source BLOB, source_stamp TEXT, before TEXT);

CREATE TEMP TABLE found (name BLOB PRIMARY KEY, source BLOB);
CREATE TEMP TABLE unfinished (name BLOB PRIMARY KEY, source BLOB, source_stamp TEXT);
CREATE TEMP TABLE taken (output BLOB PRIMARY KEY, source BLOB);
CREATE TEMP TABLE queue (name BLOB, output BLOB, frames INTEGER, height INTEGER, width INTEGER);
"""


class _File(NamedTuple):
    output: str
    name: str
    source: str
    source_stamp: str
    settings: str | None  # None if a run was killed before it could say
    output_stamp: str

    def is_of(self, item: Item) -> bool:
        """Returns whether its source is this item. One that has gone has moved here, if its stamp agrees."""
        try:
            return self.source == item.source or Path(self.source).samefile(item.source)
        except OSError:
            return self.source_stamp == item.stamp


@contextmanager
def open_ledger(folder: Path, settings: str) -> Iterator["Ledger"]:
    """Opens a folder's ledger for a run with these settings. Another run in that folder must end first."""
    path = folder / OWN_FOLDER / "ledger.sqlite"
    with writing(folder):
        path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with (
            exclusive(path.parent),
            closing(sqlite3.connect(path)) as database,
            closing(Ledger(database, folder, settings)) as ledger,
        ):
            yield ledger
    except sqlite3.OperationalError as error:
        raise OutputError(f"cannot write {path}: {error}") from error
    except sqlite3.DatabaseError as error:
        raise OutputError(f"{path} is damaged ({error}); delete it, and run again with --overwrite") from error


class Ledger:
    def __init__(self, database: sqlite3.Connection, folder: Path, settings: str) -> None:
        self._database, self._folder = database, folder
        self._settings = hashlib.sha256(settings.encode()).hexdigest()[:16]
        self._last_commit = time.monotonic()
        self._cursors: weakref.WeakSet[sqlite3.Cursor] = weakref.WeakSet()
        database.execute("PRAGMA locking_mode = EXCLUSIVE")  # or each read would ask a shared disk for a lock
        (format,) = database.execute("PRAGMA user_version").fetchone()
        if format > _FORMAT:
            raise OutputError(f"{folder} was written by a later halovae; upgrade, or name another folder")
        database.executescript(f"{_TABLES} PRAGMA user_version = {_FORMAT};")
        self._settle_claims()

    def close(self) -> None:
        for cursor in list(self._cursors):  # a query that an error has cut short would keep the file locked
            cursor.close()
        self._settle_claims()

    def _settle_claims(self) -> None:
        """Ends the claims of a run that has stopped. A file that has changed under its claim is that run's."""
        for output, name, source, stamp, before in self._query("SELECT * FROM claims"):
            if (now := self._stamp_of(output)) not in (None, before):
                self._keep(_File(output, name, source, stamp, None, now))
        self._query("DELETE FROM claims")
        self._database.commit()

    def _query(self, statement: str, *values: object) -> Iterator[list[Any]]:
        """Runs a statement at once. Bytes in its rows are paths."""
        rows = self._database.execute(statement, values)
        self._cursors.add(rows)
        return ([os.fsdecode(value) if isinstance(value, bytes) else value for value in row] for row in rows)

    def _files(self, column: str, path: str) -> list[_File]:
        return [_File(*row) for row in self._query(f"SELECT * FROM files WHERE {column} = ?", os.fsencode(path))]

    def _keep(self, file: _File) -> None:
        self._query("REPLACE INTO files VALUES (?, ?, ?, ?, ?, ?)", *map(os.fsencode, file[:3]), *file[3:])

    def _take(self, output: str, item: Item) -> None:
        """Notes that an output is this item's in this run."""
        self._query("REPLACE INTO taken VALUES (?, ?)", os.fsencode(output), os.fsencode(item.source))

    def _stamp_of(self, output: str) -> str | None:
        with suppress(OSError):
            return output_stamp(self._folder / output)
        return None

    # Finding what is left to do

    def roots(self) -> list[Path]:
        """Returns the folders whose trees earlier runs have mirrored here, the latest last."""
        return [Path(path) for (path,) in self._query("SELECT * FROM roots ORDER BY rowid")]

    def add(self, root: Path, sources: Iterable[str]) -> int:
        """Takes the run's sources, which lie below `root`. Returns how many different ones there are."""
        rows = ((os.fsencode(os.path.relpath(source, root)), os.fsencode(source)) for source in sources)
        found = self._database.executemany("INSERT OR IGNORE INTO found VALUES (?, ?)", rows).rowcount
        if found > 0:
            self._query("REPLACE INTO roots VALUES (?)", os.fsencode(root))
        return found

    def found(self) -> Iterator[tuple[str, str]]:
        """Yields each source's name and path."""
        return ((name, source) for name, source in self._query("SELECT * FROM found ORDER BY name"))

    def check_off(self, item: Item) -> bool:
        """Returns whether an item is finished. If it is not, it will be among the `unfinished`."""
        for file in self._files("name", item.name):
            is_current = (file.source_stamp, file.settings) == (item.stamp, self._settings) and file.is_of(item)
            if is_current and self._stamp_of(file.output) == file.output_stamp:
                if file.source != item.source:
                    self._keep(file._replace(source=item.source))
                self._take(file.output, item)
                return True
        self._query("INSERT INTO unfinished VALUES (?, ?, ?)", *map(os.fsencode, item[:2]), item.stamp)
        return False

    def unfinished(self) -> Iterator[Item]:
        return (Item(*row) for row in self._query("SELECT * FROM unfinished ORDER BY name"))

    def enqueue(self, task: Task, overwrite: bool, keep_edits: bool) -> None:
        """Puts a task on the list of work, or raises InputError if its output's name is taken."""
        item, (output, *size) = task
        path, on_disk = self._folder / output, self._stamp_of(output)
        for (other,) in self._query("SELECT source FROM taken WHERE output = ?", os.fsencode(output)):
            raise InputError(f"{item.source} would share the output {path} with {other}; rename one of them")
        if on_disk is not None and not overwrite:
            remedy, files = "move it, name another folder, or give --overwrite", self._files("output", output)
            if not files:
                raise InputError(f"{path} exists, and halovae has no record of it; {remedy}")
            if not files[0].is_of(item):
                raise InputError(f"{path} was made from {files[0].source}, not from {item.source}; {remedy}")
            if keep_edits and on_disk != files[0].output_stamp:
                raise InputError(f"{path} has been changed since halovae wrote it; {remedy}")
        self._take(output, item)
        self._query("INSERT INTO queue VALUES (?, ?, ?, ?, ?)", os.fsencode(item.name), os.fsencode(output), *size)

    # Doing it

    def work(self) -> tuple[int, int]:
        """Returns the tasks on the list, and their pixels."""
        ((tasks, pixels),) = self._query("SELECT count(*), total(frames * height * width) FROM queue")
        return tasks, int(pixels)

    def outputs(self) -> Iterator[str]:
        """Yields those of the tasks on the list."""
        return (output for (output,) in self._query("SELECT output FROM queue"))

    def claim_tasks(self) -> Iterator[Task]:
        """Yields the tasks, the largest first, each once its claim is on disk."""
        order = "frames * height * width DESC, height, width, name"
        rows = self._query(f"SELECT * FROM unfinished JOIN queue USING (name) ORDER BY {order}")
        while tasks := [Task(Item(*row[:3]), Outline(*row[3:])) for row in islice(rows, _CLAIMS_AT_ONCE)]:
            for item, outline in tasks:
                paths = map(os.fsencode, (outline.output, item.name, item.source))
                before = self._stamp_of(outline.output)
                self._query("INSERT INTO claims VALUES (?, ?, ?, ?, ?)", *paths, item.stamp, before)
            self._database.commit()
            yield from tasks

    def record(self, outcomes: list[Outcome]) -> None:
        for outcome in outcomes:
            item, outline = outcome.task
            self._query("DELETE FROM claims WHERE output = ?", os.fsencode(outline.output))
            if outcome.error is None:
                self._keep(_File(outline.output, *item, self._settings, outcome.output_stamp))
        if time.monotonic() - self._last_commit > _SECONDS_BETWEEN_COMMITS:
            self._database.commit()
            self._last_commit = time.monotonic()

    def is_current(self, output: str) -> bool:
        """Returns whether halovae has made this file with these settings, of its source as that is now."""
        with suppress(OSError):
            for file in self._files("output", output):
                return file.settings == self._settings and file.source_stamp == source_stamp(file.source)
        return False
