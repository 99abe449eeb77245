"""Has moved. This goes once the tests import from the new place."""

from benchmarks.arms import Case, _serve  # noqa: F401
