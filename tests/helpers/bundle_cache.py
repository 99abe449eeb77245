"""The bundles that tests share. Each is exported once in a run, by whichever worker first needs it."""

import hashlib

from cuda_double import paused
from filelock import FileLock


class BundleCache:
    def __init__(self, root):
        self._root = root

    def get(self, key, export):
        """Returns the bundle that `export(folder)` writes. Tests must not change it."""
        home = self._root / hashlib.sha256(repr(key).encode()).hexdigest()[:16]
        home.mkdir(parents=True, exist_ok=True)
        with FileLock(home / "lock"), paused():
            if not (home / "bundle/manifest.json").exists():
                export(home / "bundle")
        return home / "bundle"
