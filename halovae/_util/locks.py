"""Moved to files.py."""

from halovae._util.files import LOCK, exclusive

__all__ = ["LOCK", "exclusive"]
