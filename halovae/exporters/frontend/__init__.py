"""Converts a user's own 2D module into a model of halovae's layers, which then exports as any family's does."""
