"""Latent files and media files, and the encoding of one into the other."""
