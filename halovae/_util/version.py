"""The package's version. It changes with each release, and is kept here so that every layer can import it."""

__version__ = "0.2.0"
