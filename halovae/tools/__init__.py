"""Tools that look at a bundle, or at what can run it."""
