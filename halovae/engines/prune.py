"""`halovae prune`: deletes the files of a bundle that neither its manifest nor any of its builds uses."""

import os
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from halovae._util.files import exclusive, writing
from halovae.bundle.folder import ENGINES, STAGES, Bundle
from halovae.bundle.leftovers import partial_manifests, unused_engine_files, unused_stage_files
from halovae.runtime.backends.names import TENSORRT_MODULES


class Pruned(NamedTuple):
    files: int
    nbytes: int


def prune(path: str | os.PathLike[str]) -> Pruned:
    """Deletes the unused files. It waits for any running export or build, since no record lists its files yet."""
    root = Bundle(path).path
    engine_folders = [root / ENGINES / backend for backend in sorted(TENSORRT_MODULES)]
    with writing(root), ExitStack() as locks:
        for folder in (root / STAGES, *filter(Path.is_dir, engine_folders)):
            locks.enter_context(exclusive(folder))
        bundle = Bundle(path)  # again, since an export may have ended during the wait
        unused = [*unused_engine_files(bundle), *unused_stage_files(bundle), *partial_manifests(root)]
        nbytes = sum(file.stat().st_size for file in unused)
        for file in unused:
            file.unlink()
    return Pruned(len(unused), nbytes)
