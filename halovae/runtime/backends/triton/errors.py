"""The error that makes the default choice of backend warn."""

from halovae.errors import BackendError


class KernelCheckError(BackendError):
    """A kernel does not compile on this device, or does not compute what its definition does."""
