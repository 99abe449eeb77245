"""Has moved. This goes once the tests import from the new place."""

from benchmarks.gpu_backends import build_engines, why_not_applicable  # noqa: F401
