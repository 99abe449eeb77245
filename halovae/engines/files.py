"""The engines' files. Each is named KEY-CONTENT-SCRATCH.engine, which is all that a resumed build needs to know.

KEY is a hash of all that went into the engine, CONTENT a hash of the file, and SCRATCH the builder's figure in bytes.
"""

import hashlib
import re
from pathlib import Path

from halovae._util.files import sha256, write_atomically
from halovae.bundle.engine_records import Engine
from halovae.bundle.manifest import Stage
from halovae.engines.compiler import Compiler, Profile

_UNKNOWN = "unknown"  # in place of SCRATCH


def find_or_build(compiler: Compiler, stage: Stage, shapes: Profile) -> Engine:
    key = compiler.key(stage, shapes)
    for path in compiler.folder.glob(f"{key}-*.engine"):
        content_hash = sha256(path)
        figure = path.stem.rpartition("-")[2]
        scratch = int(figure) if figure.isdecimal() else None
        if path.name == _name(key, content_hash, scratch):
            return _record(compiler, path, content_hash, scratch)
        if re.fullmatch(rf"{key}-[0-9a-f]{{12}}(-(\d+|{_UNKNOWN}))?", path.stem):  # it is damaged, and no user's copy
            path.unlink()

    compiled = compiler.compile(stage, shapes)
    content_hash = hashlib.sha256(compiled.engine).hexdigest()
    path = compiler.folder / _name(key, content_hash, compiled.scratch_bytes)
    write_atomically(path, compiled.engine)
    return _record(compiler, path, content_hash, compiled.scratch_bytes)


def _name(key: str, content_hash: str, scratch: int | None) -> str:
    return f"{key}-{content_hash[:12]}-{_UNKNOWN if scratch is None else scratch}.engine"


def _record(compiler: Compiler, path: Path, content_hash: str, scratch: int | None) -> Engine:
    return Engine(path.relative_to(compiler.bundle.path).as_posix(), content_hash, scratch)
