"""Offers cheaper lowerings, each by an identity on the weights that is exact and is composed in float64."""
