"""Keeps a copy of a bundle that is on the Hugging Face hub."""

from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from urllib.parse import quote

from halovae._util.files import cache_folder
from halovae._util.hub import HubId, hub_client
from halovae.errors import BundleError, brief


def download(hub_id: HubId, patterns: Sequence[str]) -> Path:
    """Brings the files that match up to date, and returns their folder. Offline, it returns the copy that it has.

    The copy is not in the hub's own cache. That holds links, and ONNX refuses weights that lie behind a link.
    """
    root = cache_folder() / "bundles" / hub_id.repository / quote(hub_id.revision or "main", safe="")
    wanted = [str(PurePosixPath(hub_id.path, pattern)) for pattern in patterns]
    with hub_client() as hub:
        try:
            hub.snapshot_download(hub_id.repository, revision=hub_id.revision, local_dir=root, allow_patterns=wanted)
        except Exception as error:  # the hub's client raises its HTTP library's types too
            raise BundleError(
                f"{hub_id.repository} is no local path, and the hub does not give it: {brief(error)}"
            ) from error
    return root / hub_id.path
