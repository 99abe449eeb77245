"""The record of what an output folder holds, and a run's list of work. Both are on disk, so that memory stays flat.

A name is claimed before its file is written. So a file that a killed run has left is known to be halovae's, and no
other file is ever replaced.
"""

import hashlib
import os
import sqlite3
import time
import weakref
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from halovae._util.files import exclusive, writing
from halovae.errors import InputError, OutputError
from halovae.io.datasets.jobs import Item, Outcome, Outline, Task, stamp_of

OWN_FOLDER = ".halovae"
_FORMAT = 1
_SECONDS_BETWEEN_COMMITS = 1  # a killed run does the work of that time again

# Paths are stored as bytes, since a file's name need not be text. A row with no stamps is only a claim.
_TABLES = """
CREATE TABLE IF NOT EXISTS files (
    output BLOB PRIMARY KEY, name BLOB, source BLOB, stamp TEXT, file_stamp TEXT, is_claimed INTEGER
);
CREATE INDEX IF NOT EXISTS files_by_name ON files (name);
CREATE TEMP TABLE found (name BLOB PRIMARY KEY, source BLOB);
CREATE TEMP TABLE queue (
    name BLOB PRIMARY KEY, source BLOB, output BLOB, frames INTEGER, height INTEGER, width INTEGER, stamp TEXT
);
"""


class _File(NamedTuple):
    output: str
    name: str
    source: str
    stamp: str | None  # of the settings and the source
    file_stamp: str | None  # of the output
    is_claimed: bool  # a run may have written it since these stamps

    def is_of(self, item: Item, stamp: str) -> bool:
        """Returns whether its source is this item. One that has gone has moved here, if its size and time agree."""
        try:
            return self.source == item.source or Path(self.source).samefile(item.source)
        except OSError:
            return self.stamp is None or self.stamp.split()[1:] == stamp.split()[1:]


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

    def close(self) -> None:
        """A query that an error has cut short would keep the file locked."""
        for cursor in self._cursors:
            cursor.close()
        self._database.commit()

    def _query(self, statement: str, *values: object) -> Iterator[list[Any]]:
        """Runs a statement at once. Bytes in its rows are paths."""
        rows = self._database.execute(statement, values)
        self._cursors.add(rows)
        return ([os.fsdecode(value) if isinstance(value, bytes) else value for value in row] for row in rows)

    def _files(self, column: str, path: str) -> list[_File]:
        return [_File(*row) for row in self._query(f"SELECT * FROM files WHERE {column} = ?", os.fsencode(path))]

    def _stamp_of_output(self, output: str) -> str | None:
        with suppress(OSError):
            return stamp_of(self._folder / output)
        return None

    # Before the work

    def add(self, items: Iterable[Item]) -> int:
        """Takes the run's items, and returns how many different ones there are."""
        rows = ((os.fsencode(item.name), os.fsencode(item.source)) for item in items)
        return self._database.executemany("INSERT OR IGNORE INTO found VALUES (?, ?)", rows).rowcount

    def items(self) -> Iterator[Item]:
        return (Item(*row) for row in self._query("SELECT * FROM found ORDER BY name"))

    def stamp(self, item: Item) -> str:
        """Returns what an item's output depends on. It is taken before the source is read."""
        return f"{self._settings} {stamp_of(item.source)}"

    def is_finished(self, item: Item, stamp: str) -> bool:
        for file in self._files("name", item.name):
            is_current = file.stamp == stamp and file.is_of(item, stamp)
            if is_current and self._stamp_of_output(file.output) == file.file_stamp:
                if file.source != item.source or file.is_claimed:  # it has moved, or a run has stopped before it
                    update = "UPDATE files SET source = ?, is_claimed = 0 WHERE output = ?"
                    self._query(update, os.fsencode(item.source), os.fsencode(file.output))
                return True
        return False

    def claim(self, task: Task, stamp: str, overwrite: bool, keep_edits: bool) -> None:
        """Puts a task on the list of work, or raises InputError if its output's name is taken."""
        item, outline = task
        path, on_disk = self._folder / outline.output, self._stamp_of_output(outline.output)
        file = next(iter(self._files("output", outline.output)), None)
        if file is not None and file.name != item.name and self._is_found(file.name):
            raise InputError(f"{item.source} would share the output {path} with {file.source}; rename one of them")
        if on_disk is not None and not overwrite:
            remedy = "move it, name another folder, or give --overwrite"
            if file is None:
                raise InputError(f"{path} exists, and halovae has no record of it; {remedy}")
            if not file.is_of(item, stamp):
                raise InputError(f"{path} was made from {file.source}, not from {item.source}; {remedy}")
            if keep_edits and not file.is_claimed and on_disk != file.file_stamp:
                raise InputError(f"{path} has been changed since halovae wrote it; {remedy}")

        name, source, output = map(os.fsencode, (*item, outline.output))
        # The old stamps stay, so that a run with wrong options that is stopped in time undoes nothing.
        stamps = (file.stamp, file.file_stamp) if file is not None and file.source == item.source else (None, None)
        self._query("REPLACE INTO files VALUES (?, ?, ?, ?, ?, 1)", output, name, source, *stamps)
        size = (outline.frames, outline.height, outline.width)
        self._query("INSERT INTO queue VALUES (?, ?, ?, ?, ?, ?, ?)", name, source, output, *size, stamp)

    def _is_found(self, name: str) -> bool:
        return any(self._query("SELECT 1 FROM found WHERE name = ?", os.fsencode(name)))

    def work(self) -> tuple[int, int]:
        """Returns the tasks on the list, and their pixels."""
        ((tasks, pixels),) = self._query("SELECT count(*), total(frames * height * width) FROM queue")
        return tasks, int(pixels)

    def tasks(self) -> Iterator[Task]:
        """Returns the list of work, the largest first. The claims are then on disk."""
        self._database.commit()
        rows = self._query("SELECT * FROM queue ORDER BY frames * height * width DESC, height, width, name")
        return (Task(Item(name, source), Outline(*outline)) for name, source, *outline, _ in rows)

    # After it

    def record(self, outcomes: list[Outcome]) -> None:
        for outcome in outcomes:
            self._record(outcome)
        if time.monotonic() - self._last_commit > _SECONDS_BETWEEN_COMMITS:
            self._database.commit()
            self._last_commit = time.monotonic()

    def _record(self, outcome: Outcome) -> None:
        """A claim that came to nothing is given up."""
        item, outline = outcome.task
        name, claimed, output = map(os.fsencode, (item.name, outline.output, outcome.output))
        if output != claimed and self._stamp_of_output(outline.output) is None:
            self._query("DELETE FROM files WHERE output = ?", claimed)
        if outcome.error is None:
            insert = "REPLACE INTO files SELECT ?, name, source, stamp, ?, 0 FROM queue WHERE name = ?"
            self._query(insert, output, outcome.file_stamp, name)

    def is_current(self, output: str) -> bool:
        """Returns whether halovae has made this file with these settings, of its source as that is now."""
        with suppress(OSError):
            return any(file.stamp == self.stamp(Item(file.name, file.source)) for file in self._files("output", output))
        return False
