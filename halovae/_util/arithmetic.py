"""Arithmetic on whole numbers."""


def ceil_div(a: int, b: int) -> int:
    """Returns a / b, rounded up."""
    return (a + b - 1) // b
