"""Whole numbers: rounding them up, and amounts of memory and sizes of frames as people write them."""

import re

from halovae.errors import InputError

_POWERS = {"K": 1, "M": 2, "G": 3, "T": 4}
_AMOUNT = re.compile(
    r"""
    (?P<number> \d+ (\.\d+)? ) \s*
    (
        (?P<prefix> [KMGT] ) (?P<ending> I?B? )  # GiB, GB, Gi or G, in upper case
        | B?                                     # bytes
    )
    """,
    re.VERBOSE,
)
_SIZE = re.compile(r"(?P<height>[1-9]\d*)\s*[xX\N{MULTIPLICATION SIGN}]\s*(?P<width>[1-9]\d*)")


def parse_bytes(amount: int | str) -> int:
    """Returns the bytes in a number, or in text such as "20GiB", "1.5 GB" or "512M". "M" alone means MiB."""
    match = _AMOUNT.fullmatch(str(amount).strip().upper())
    if match is None:
        raise InputError(f"cannot read {amount!r} as an amount of memory; write it like 20GiB")
    count = float(match["number"])
    if match["prefix"] is not None:
        base = 1000 if match["ending"] == "B" else 1024
        count *= base ** _POWERS[match["prefix"]]
    # A large fraction comes from arithmetic, such as 0.8 * total. A small one was meant as a share, or as GiB.
    if count == 0 or (count < 1024 and not count.is_integer()):
        raise InputError(f"{amount!r} would be {count:g} bytes of memory; write an amount with its unit, like 20GiB")
    return int(count)


def format_bytes(count: float) -> str:
    if count < 1024:
        return f"{count:.0f} B"
    if count < 1024**2:
        return f"{count / 1024:.1f} KiB"
    if count < 1024**3:
        return f"{count / 1024**2:.1f} MiB"
    return f"{count / 1024**3:.2f} GiB"


def exact_bytes(count: int) -> str:
    """Returns text, such as "20GiB", that `parse_bytes` reads as exactly this amount."""
    for prefix in "GMK":
        units, rest = divmod(count, 1024 ** _POWERS[prefix])
        if rest == 0:
            return f"{units}{prefix}iB"
    return str(count)


def parse_size(text: str) -> tuple[int, int]:
    """Returns the height and the width in text such as "1080x1920"."""
    match = _SIZE.fullmatch(text.strip())
    if match is None:
        raise InputError(f"cannot read {text!r} as a size; write height x width, like 1080x1920")
    return int(match["height"]), int(match["width"])


def ceil_div(a: int, b: int) -> int:
    """Returns a / b, rounded up."""
    return (a + b - 1) // b


def next_power_of_two(count: int) -> int:
    """Returns the least power of two that is not below `count`."""
    return 1 << (count - 1).bit_length()
