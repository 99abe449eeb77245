"""Keeps a bundle for each VAE that has been accelerated, and removes those that were used longest ago."""

import logging
import os
import secrets
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import msgspec
from filelock import BaseFileLock, FileLock, Timeout

from halovae._util.files import LOCK, cache_folder, exclusive, writing
from halovae._util.quantities import parse_bytes
from halovae._util.version import __version__
from halovae.bundle.folder import MANIFEST, Bundle, digest
from halovae.bundle.leftovers import remove_bundle
from halovae.bundle.manifest import FORMAT
from halovae.bundle.traits import PartName
from halovae.errors import BundleError, InputError, OutputError
from halovae.exporters.export import export
from halovae.models.nn.autoencoder import Autoencoder

log = logging.getLogger("halovae")

_LIMIT_VARIABLE, _DEFAULT_LIMIT = "HALOVAE_CACHE_LIMIT", "32GiB"
_LOCKS = ".locks"  # it has a folder for each bundle, which is touched by every use


def cached_bundle(model: Autoencoder, dtypes: Mapping[PartName, str | None]) -> tuple[Path, BaseFileLock | None]:
    """Returns the model's bundle, which it exports first unless an intact one is in the cache, and a claim on it.

    While the claim is kept, the bundle is not removed. It is None in a cache that cannot be written.
    """
    limit = _limit()
    key = digest([__version__, FORMAT, model.fingerprint(), msgspec.to_builtins([model.config, model.traits]), dtypes])
    bundles = cache_folder() / "bundles"
    folder = bundles / f"{model.family}-{dtypes['decoder'] or 'measured'}-{key[:16]}"
    try:
        claim = _claim(folder, model, dtypes)
    except OutputError:
        if not _is_intact(folder):
            raise
        return folder, None
    with suppress(OSError):  # other users' bundles are theirs to remove
        _shrink(bundles, limit)
    return folder, claim


def _limit() -> int:
    try:
        return parse_bytes(os.environ.get(_LIMIT_VARIABLE) or _DEFAULT_LIMIT)
    except InputError as error:
        raise InputError(f"{_LIMIT_VARIABLE}: {error}") from error


def _claim(folder: Path, model: Autoencoder, dtypes: Mapping[PartName, str | None]) -> BaseFileLock:
    locks = folder.parent / _LOCKS / folder.name
    # Processes that start together wait here, so that only the first one exports.
    with writing(folder), exclusive(locks):
        if _is_intact(folder):
            log.info("%s is already exported, in %s", model.traits.title, folder)
        else:
            log.info("%s is not whole in the cache yet, and goes into %s", model.traits.title, folder)
            export(model, folder, dtype=dtypes["decoder"], encoder_dtype=dtypes["encoder"], parts=model.parts)
        _drop_ended_claims(locks)
        claim = FileLock(locks / f"{secrets.token_hex(8)}.claim", thread_local=False)
        claim.acquire()
    return claim


def _is_intact(folder: Path) -> bool:
    try:
        bundle = Bundle(folder)
        for part in bundle.manifest.parts.values():
            for stage in part.stages.values():
                bundle.graph(stage)
    except BundleError:
        return False
    return True


def _drop_ended_claims(locks: Path) -> None:
    for path in locks.glob("*.claim"):
        with suppress(Timeout, OSError):
            with FileLock(path, blocking=False):
                pass
            path.unlink(missing_ok=True)


def _shrink(bundles: Path, limit: int) -> None:
    """Removes the bundles that were used longest ago, but none that a process has loaded, until the rest fit."""
    folders = [bundles / locks.name for locks in sorted((bundles / _LOCKS).iterdir(), key=os.path.getmtime)]
    sizes = {folder: _size_of(folder) for folder in folders if (folder / MANIFEST).exists()}
    excess = sum(sizes.values()) - limit
    for folder, size in sizes.items():
        if excess <= 0:
            return
        locks = bundles / _LOCKS / folder.name
        with suppress(Timeout), FileLock(locks / LOCK, blocking=False):
            _drop_ended_claims(locks)
            if not any(locks.glob("*.claim")):
                log.info("removing %s, to keep the cache within %s", folder, _LIMIT_VARIABLE)
                remove_bundle(folder)
                excess -= size


def _size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
