"""Symbolic sizes: integers, or polynomials in the symbols that a bundle's manifest uses."""

import math
from collections import Counter
from collections.abc import Iterable
from functools import cache
from typing import Any, TypeAlias

import sympy

from halovae.bundle.sizes import Size, evaluate

Dim: TypeAlias = Any  # an int, or an expanded sympy polynomial
Shape: TypeAlias = tuple[Dim, ...]

_SYMBOLS = sympy.symbols("h w full n t")  # halovae.bundle.sizes says what they stand for
ROWS, COLUMNS, FULL, BATCH, FRAMES_SO_FAR = _SYMBOLS


@cache
def dim(expression: Dim) -> Dim:
    """Returns the canonical form of a size, in which equal sizes compare equal."""
    expanded = sympy.expand(expression)
    return int(expanded) if expanded.is_Integer else expanded


@cache
def volume(shape: Shape) -> Dim:
    return dim(math.prod(shape))


def total(sizes: Iterable[Dim]) -> Dim:
    """Returns the sum of these sizes. sympy adds slowly, so each sum is worked out once."""
    return _total(frozenset(Counter(sizes).items()))


@cache
def _total(counts: frozenset[tuple[Dim, int]]) -> Dim:
    return dim(sympy.Add(*[count * size for size, count in counts]))


def resized(shape: Shape, axis: int, size: Dim) -> Shape:
    """Returns `shape` with another size along one axis."""
    sizes = list(shape)
    sizes[axis] = dim(size)
    return tuple(sizes)


@cache
def quotient(whole: Dim, part: Dim) -> Dim:
    """Returns `whole / part`, which must leave no remainder."""
    result = dim(sympy.cancel(sympy.sympify(whole) / part))
    if not all(coefficient.is_Integer for coefficient in terms(result).values()):
        raise ValueError(f"{whole} is not a multiple of {part}")
    return result


@cache
def terms(size: Dim) -> dict[Any, Any]:
    """Returns the coefficient of each monomial. For 2*h + 3 that is {h: 2, 1: 3}."""
    return dict(sympy.sympify(size).as_coefficients_dict())


@cache
def as_size(size: Dim) -> Size:
    """Returns a size as the manifest spells it, such as "2*h*h + w"."""
    size = dim(size)
    if isinstance(size, int):
        return size
    products = []
    for powers, coefficient in sympy.Poly(size, *_SYMBOLS).terms():
        factors = []
        for symbol, power in zip(_SYMBOLS, powers, strict=True):
            factors += [str(symbol)] * power
        if coefficient != 1 or not factors:
            factors.insert(0, str(coefficient))
        products.append("*".join(factors))
    return " + ".join(products)


def from_size(size: Size) -> Dim:
    """Reads a size as the manifest spells it."""
    return dim(evaluate(size, {str(symbol): symbol for symbol in _SYMBOLS}))


def maxima(sizes: Iterable[Dim]) -> tuple[Size, ...]:
    """Drops each size that is `at_most` another. Whatever the symbols' values, the greatest is among the rest."""
    kept: list[Dim] = []
    for size in dict.fromkeys(sizes):
        if not any(at_most(size, other) for other in kept):
            kept = [other for other in kept if not at_most(other, size)]
            kept.append(size)
    return tuple(as_size(size) for size in kept)


@cache
def at_most(smaller: Dim, larger: Dim) -> bool:
    """Returns whether `smaller <= larger` holds in every term, and so for all values of the symbols."""
    lower, upper = terms(dim(smaller)), terms(dim(larger))
    return all(lower.get(monomial, 0) <= upper.get(monomial, 0) for monomial in lower | upper)
