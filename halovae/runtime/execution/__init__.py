"""Runs a plan: it owns the memory, and calls the backend's stages."""
