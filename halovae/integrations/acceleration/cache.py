"""Keeps a bundle for each VAE that has been accelerated."""

import logging
from pathlib import Path

import msgspec

from halovae._util.files import cache_folder, writing
from halovae._util.locks import exclusive
from halovae._util.version import __version__
from halovae.bundle.folder import MANIFEST, Bundle
from halovae.bundle.manifest import FORMAT
from halovae.bundle.records import digest
from halovae.errors import BundleError
from halovae.exporters.export import export
from halovae.models.nn.autoencoder import Autoencoder

log = logging.getLogger("halovae")


def cached_bundle(model: Autoencoder, dtype: str) -> Path:
    """Returns the model's bundle, which it exports first unless an intact one is in the cache."""
    key = digest([__version__, FORMAT, model.fingerprint(), msgspec.to_builtins(model.config)])
    name = f"{model.family}-{dtype}-{key[:16]}"
    bundles = cache_folder() / "bundles"
    folder = bundles / name
    # Processes that start together wait here, so that only the first one exports.
    with writing(folder), exclusive(bundles / ".locks" / name):
        if _is_intact(folder):
            log.info("%s in %s is already exported, in %s", model.traits.title, dtype, folder)
        else:
            log.info("%s in %s is not in the cache yet, and goes into %s", model.traits.title, dtype, folder)
            export(model, folder, dtype=dtype, parts=model.parts)
    return folder


def _is_intact(folder: Path) -> bool:
    if not (folder / MANIFEST).exists():
        return False
    try:
        bundle = Bundle(folder)
        for part in bundle.manifest.parts.values():
            for stage in part.stages.values():
                bundle.graph(stage)
    except BundleError:
        log.warning("the bundle in %s is damaged, so it is exported again", folder)
        return False
    return True
