"""Tells an id on the Hugging Face hub from a path, and sets up the hub's client."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

from halovae._util.overrides import attribute_set, shared_by_threads
from halovae.errors import optional_dependencies

_HUB_ID = re.compile(r"(?P<id>\w[\w.-]*/\w[\w.-]*)(?:/(?P<path>[^@]+))?(?:@(?P<revision>[\w./-]+))?")
_NO_TELEMETRY = "HF_HUB_DISABLE_TELEMETRY"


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


@contextmanager
def hub_client() -> Iterator[Any]:
    """Yields the package huggingface_hub. Within the block it sends no telemetry, unless the user has said so."""
    with optional_dependencies():
        import huggingface_hub.constants  # the package alone does not load it

    with nullcontext() if _NO_TELEMETRY in os.environ else _without_telemetry():
        yield huggingface_hub


@shared_by_threads
def _without_telemetry() -> AbstractContextManager[None]:
    """The client reads its variable as it is imported, which the host may have done already."""
    return attribute_set(sys.modules["huggingface_hub.constants"], _NO_TELEMETRY, True)
