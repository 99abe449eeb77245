"""Adapters that make a loaded VAE fit another program."""
