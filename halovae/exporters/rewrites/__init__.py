"""Identities on the weights that save work. Each is exact in real arithmetic, and composed in float64."""
