"""Builds TensorRT engines for a bundle. It needs the planner, and no model."""
