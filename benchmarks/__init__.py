"""What measures halovae. Run each module from the repository's root, as `python -m benchmarks.NAME`."""
