"""Reads checkpoints of any family from files, folders, the Hugging Face hub and live modules."""
