"""Represents a graph under construction: its values and sizes, the bodies of fused operators, and its cost."""
