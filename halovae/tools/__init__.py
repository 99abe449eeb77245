"""Tools that validate, time or describe a bundle, or say what can run it."""
