"""Provides the base class and the layers that a family is made of."""
