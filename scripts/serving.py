"""Has moved. This goes once the tests import from the new place."""

from benchmarks.serving import query_for, tensor_in, url_once_ready  # noqa: F401
