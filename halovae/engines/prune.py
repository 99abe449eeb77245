"""`halovae prune`: deletes the files of a bundle that neither its manifest nor any of its builds uses."""

import os
from contextlib import ExitStack
from typing import NamedTuple

from halovae._util.files import writing
from halovae._util.locks import exclusive
from halovae.bundle.folder import ENGINES, STAGES, Bundle
from halovae.bundle.leftovers import partial_manifests, unused_engine_files, unused_stage_files


class Pruned(NamedTuple):
    files: int
    nbytes: int


def prune(path: str | os.PathLike[str]) -> Pruned:
    """Waits for any export or build that is running, since no record lists its files yet."""
    root = Bundle(path).path
    with writing(root), ExitStack() as locks:
        for folder in (root / STAGES, *sorted(root.glob(f"{ENGINES}/*/"))):
            locks.enter_context(exclusive(folder))
        bundle = Bundle(path)  # again, since an export may have ended during the wait
        unused = [*unused_engine_files(bundle), *unused_stage_files(bundle), *partial_manifests(root)]
        nbytes = sum(file.stat().st_size for file in unused)
        for file in unused:
            file.unlink()
    return Pruned(len(unused), nbytes)
