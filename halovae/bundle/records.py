"""The JSON files of a bundle. Each holds a digest of its own content, which catches damage that leaves valid JSON."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from halovae._util.files import system_reason, write_atomically
from halovae.bundle.manifest import FORMAT
from halovae.errors import BundleError

Record = TypeVar("Record")


def digest(content: Any) -> str:
    """Returns a SHA-256 of JSON content, whatever its spacing and key order."""
    return hashlib.sha256(json.dumps(content, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def is_intact(content: Any) -> bool:
    """Returns whether JSON content is a record that matches its own digest."""
    if not isinstance(content, dict):
        return False
    return content.get("digest") == digest({key: value for key, value in content.items() if key != "digest"})


def write_record(path: Path, record: msgspec.Struct) -> None:
    content = json.loads(msgspec.json.encode(record))
    write_atomically(path, json.dumps({**content, "digest": digest(content)}, indent=1).encode())


def read_record(path: Path, parse: Callable[[dict[str, Any]], Record], remedy: str) -> Record:
    """Reads what `write_record` wrote. `parse` raises ValueError for content that it cannot use."""
    try:
        content = json.loads(path.read_bytes())
        if not isinstance(content, dict):
            raise ValueError("it is not a JSON object")
        if isinstance(content.get("format"), int) and content["format"] > FORMAT:
            raise BundleError(
                f"{path} has format {content['format']}, and this halovae reads up to {FORMAT}; "
                f"upgrade halovae, or {remedy}"
            )
        if not is_intact(content):
            raise ValueError("its content does not match its digest")
        del content["digest"]
        return parse(content)
    except OSError as error:
        raise BundleError(f"cannot read {path}: {system_reason(error)}") from error
    except (ValueError, msgspec.ValidationError) as error:
        raise BundleError(f"{path} is damaged ({error}); {remedy}") from error
