"""Holds one module for each family of VAEs, which the registry finds by scanning this folder."""
