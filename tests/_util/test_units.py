"""Sizes as people write them."""

import pytest

from halovae._util.quantities import exact_bytes, parse_bytes
from halovae.errors import InputError


def test_amounts_of_memory():
    assert [parse_bytes(text) for text in ("20GiB", "1.5 gb", "512M", 4096)] == [20 * 2**30, 15 * 10**8, 2**29, 4096]
    for text in ("", "-1GiB", "0", "20 apples"):
        with pytest.raises(InputError):
            parse_bytes(text)


@pytest.mark.parametrize("amount", ["0.5", 0.9, "7.5", "0.0001KiB"])
def test_a_small_fraction_of_bytes_was_meant_as_something_else(amount):
    with pytest.raises(InputError, match="with its unit"):
        parse_bytes(amount)


def test_a_share_of_a_large_amount_is_rounded_down():
    assert parse_bytes(0.9 * 2**30) == 966367641


def test_exact_amounts_read_back():
    amounts = [20 * 2**30, 1536 * 2**20, 3072, 10**9 + 1]
    assert [exact_bytes(amount) for amount in amounts] == ["20GiB", "1536MiB", "3KiB", "1000000001"]
    assert [parse_bytes(exact_bytes(amount)) for amount in amounts] == amounts
