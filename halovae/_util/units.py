"""Sizes as people write them."""

import re

from halovae.errors import InputError

_PREFIXES = "KMGT"


def parse_bytes(amount: int | str) -> int:
    """A number of bytes, or text such as "20GiB", "1.5 GB" or "512M". A bare prefix is binary."""
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(?:([KMGT])(I?B?)|B?)\s*", str(amount).upper())
    if match is None or float(match[1]) == 0:
        raise InputError(f"cannot read {amount!r} as an amount of memory; write it like 20GiB")
    power = _PREFIXES.index(match[2]) + 1 if match[2] else 0
    return int(float(match[1]) * (1000 if match[3] == "B" else 1024) ** power)


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.0f} {unit}" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.2f} GiB"


def parse_size(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*([1-9]\d*)\s*[xX\u00d7]\s*([1-9]\d*)\s*", text)
    if match is None:
        raise InputError(f"cannot read {text!r} as a size; write height x width, like 1080x1920")
    return int(match[1]), int(match[2])
