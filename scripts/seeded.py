"""Has moved. This goes once the tests import from the new place."""

from benchmarks.released import released_module  # noqa: F401
