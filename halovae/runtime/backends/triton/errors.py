"""The errors of kernels."""

from halovae.errors import BackendError, brief


class KernelError(BackendError):
    """A kernel does not compile or launch on this device."""


class KernelCheckError(BackendError):
    """A kernel has failed its check at load. The default choice of backend warns of that, and takes the next."""


def root_cause(error: BaseException) -> str:
    """Returns the innermost error's message. Triton wraps an error once for each function that it was compiling."""
    while error.__cause__ is not None:
        error = error.__cause__
    # The text of one of Triton's own errors starts with source code, so its message is taken from this attribute.
    message: str | None = getattr(error, "error_message", None)
    return message if message else brief(error)
