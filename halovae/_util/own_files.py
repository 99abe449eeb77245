"""Moved to files.py."""

from halovae._util.files import check_replaceable, record_own_files

__all__ = ["check_replaceable", "record_own_files"]
