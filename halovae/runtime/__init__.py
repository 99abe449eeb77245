"""Runs bundles. It needs torch and one backend, and imports neither the models nor the exporters."""
