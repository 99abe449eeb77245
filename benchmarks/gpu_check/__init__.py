"""Checks halovae on a GPU, and writes one report that can be sent in: `python -m benchmarks.gpu_check --quick`."""
