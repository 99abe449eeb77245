"""Arithmetic on whole numbers."""


def ceil_div(a: int, b: int) -> int:
    """Returns a / b, rounded up."""
    return (a + b - 1) // b


def next_power_of_two(count: int) -> int:
    """Returns the least power of two that is not below `count`."""
    return 1 << (count - 1).bit_length()
