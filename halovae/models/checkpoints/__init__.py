"""Reads checkpoints, whatever their family."""
