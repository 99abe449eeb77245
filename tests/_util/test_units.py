"""Sizes as people write them."""

import pytest

from halovae._util.units import parse_bytes
from halovae.errors import InputError


def test_amounts_of_memory():
    assert [parse_bytes(text) for text in ("20GiB", "1.5 gb", "512M", 4096)] == [20 * 2**30, 15 * 10**8, 2**29, 4096]
    for text in ("", "-1GiB", "0", "20 apples"):
        with pytest.raises(InputError):
            parse_bytes(text)
