"""Turns a model into a bundle."""
