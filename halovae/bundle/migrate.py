"""Brings the JSON of older bundles up to date as it is read, so that no other code looks at a format's number.

A key that later formats only added needs no step here, if its field's default says what older bundles do. A step leaves
malformed content as it is, for the parser to refuse.
"""

from typing import Any

from halovae.bundle.dtypes import DTYPES
from halovae.bundle.manifest import Manifest, layout_for


def migrate_manifest(content: dict[str, Any]) -> None:
    """Updates a manifest in place. Its `format` stays as it was stored, for `halovae inspect` to show."""
    if content.get("format") == 1:
        _from_format_1(content)


def migrate_build(content: dict[str, Any], manifest: Manifest) -> None:
    """Updates a build's record in place. One of format 1 states no axis, and is taken to have its bundle's."""
    content.setdefault("axis", manifest.axis)


def _from_format_1(content: dict[str, Any]) -> None:
    """Format 1 has only standard operators, states no layout, and keeps a model's tiles among its windows."""
    content["is_fused"] = False
    match content:
        case {"dtype": str(dtype)} if dtype in DTYPES:
            content["layout"] = layout_for(dtype)
    match content:
        case {"traits": {"windows": {"tile": side, "overlap": overlap}}}:
            content["traits"]["tiling"] = {"side": side, "overlap": overlap}
