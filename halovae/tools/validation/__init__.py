"""Checking a bundle against the eager model of its checkpoint."""
