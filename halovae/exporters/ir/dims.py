"""Symbolic sizes: integers, or polynomials in the symbols that a bundle's manifest uses."""

import math
from collections import Counter
from collections.abc import Iterable
from functools import cache
from operator import le
from typing import Any, TypeAlias

import sympy

from halovae.bundle.manifest import Size, evaluate

Dim: TypeAlias = Any  # an int, or an expanded sympy polynomial
Shape: TypeAlias = tuple[Dim, ...]
Polynomial: TypeAlias = Counter[tuple[int, ...]]  # the coefficient of each term, by the powers of its symbols

_SYMBOLS = sympy.symbols("h w full n t")  # halovae.bundle.manifest says what they stand for
ROWS, COLUMNS, FULL, BATCH, FRAMES_SO_FAR = _SYMBOLS


@cache
def dim(expression: Dim) -> Dim:
    """Returns the canonical form of a size, in which equal sizes compare equal."""
    expanded = sympy.expand(expression)
    return int(expanded) if expanded.is_Integer else expanded


@cache
def volume(shape: Shape) -> Dim:
    return dim(math.prod(shape))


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
def polynomial(size: Dim) -> Polynomial:
    """Returns a size in plain numbers, which add and compare far faster than sympy's. Do not change the result."""
    return Counter({powers: int(coefficient) for powers, coefficient in sympy.Poly(size, *_SYMBOLS).terms()})


@cache
def as_size(size: Dim) -> Size:
    return spelled(polynomial(size))


def spelled(size: Polynomial) -> Size:
    """Returns a size as the manifest spells it, such as "2*h*h + w"."""
    nonzero = sorted((powers for powers in size if size[powers]), reverse=True)
    if not any(map(any, nonzero)):
        return sum(size.values())
    products = []
    for powers in nonzero:
        factors = [str(symbol) for symbol, power in zip(_SYMBOLS, powers, strict=True) for _ in range(power)]
        if size[powers] != 1 or not factors:
            factors.insert(0, str(size[powers]))
        products.append("*".join(factors))
    return " + ".join(products)


def from_size(size: Size) -> Dim:
    """Reads a size as the manifest spells it."""
    return dim(evaluate(size, {str(symbol): symbol for symbol in _SYMBOLS}))


def maxima(sizes: Iterable[Polynomial]) -> tuple[Size, ...]:
    """Drops each size that is at most another in every term. For any symbols, the greatest is among the rest."""
    distinct = {tuple(size.items()): size for size in sizes}.values()
    all_terms = set().union(*distinct)
    kept: dict[tuple[int, ...], Polynomial] = {}  # by their coefficients
    for size in distinct:
        own = tuple(size[powers] for powers in all_terms)
        if not any(all(map(le, own, other)) for other in kept):
            kept = {other: larger for other, larger in kept.items() if not all(map(le, other, own))}
            kept[own] = size
    return tuple(map(spelled, kept.values()))


@cache
def at_most(smaller: Dim, larger: Dim) -> bool:
    """Returns whether `smaller <= larger` holds in every term, and so for all values of the symbols."""
    return polynomial(smaller) <= polynomial(larger)
