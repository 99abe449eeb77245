"""Tells an id on the Hugging Face hub from a path."""

import re
from pathlib import Path
from typing import NamedTuple

_HUB_ID = re.compile(r"(?P<id>\w[\w.-]*/\w[\w.-]*)(?:/(?P<path>[^@]+))?(?:@(?P<revision>[\w./-]+))?")


class HubId(NamedTuple):
    repository: str
    path: str  # within the repository; it may be empty
    revision: str | None


def as_hub_id(source: object) -> HubId | None:
    """Reads `owner/repository[/path][@revision]`. If there is a folder named `owner`, it is a path instead."""
    match = _HUB_ID.fullmatch(source) if isinstance(source, str) else None
    if match is None or ".." in Path(match[0]).parts or Path(Path(match[0]).parts[0]).is_dir():
        return None
    return HubId(match["id"], match["path"] or "", match["revision"])
