"""Moved to files.py."""

from halovae._util.files import output_file

__all__ = ["output_file"]
