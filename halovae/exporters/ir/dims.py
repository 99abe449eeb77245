"""Symbolic sizes: whole numbers, or polynomials in the symbols that halovae.bundle.manifest defines."""

import math
from collections.abc import Iterable
from functools import cache
from typing import Any, TypeAlias

import sympy

from halovae.bundle.sizes import Size, evaluate

Dim: TypeAlias = Any  # an int, or an expanded sympy polynomial
Shape: TypeAlias = tuple[Dim, ...]

ROWS, COLUMNS, FULL, BATCH = sympy.symbols("h w full n")


@cache
def dim(expression: Dim) -> Dim:
    """The canonical form, in which equal sizes compare equal."""
    expanded = sympy.expand(expression)
    return int(expanded) if expanded.is_Integer else expanded


@cache
def volume(shape: Shape) -> Dim:
    return dim(math.prod(shape))


@cache
def quotient(total: Dim, part: Dim) -> Dim:
    result = dim(sympy.cancel(sympy.sympify(total) / part))
    if not all(factor.is_Integer for factor in terms(result).values()):
        raise ValueError(f"{total} is not a multiple of {part}")
    return result


@cache
def terms(size: Dim) -> dict[Any, Any]:
    """Monomial to coefficient."""
    return dict(sympy.sympify(size).as_coefficients_dict())


@cache
def as_size(size: Dim) -> Size:
    """The manifest's spelling."""
    size = dim(size)
    if isinstance(size, int):
        return size
    spelled = []
    for powers, factor in sympy.Poly(size, ROWS, COLUMNS, FULL, BATCH).terms():
        symbols = [str(s) for s, power in zip((ROWS, COLUMNS, FULL, BATCH), powers, strict=True) for _ in range(power)]
        spelled.append("*".join(symbols if factor == 1 and symbols else [str(factor), *symbols]))
    return " + ".join(spelled)


def from_size(size: Size) -> Dim:
    """The inverse of `as_size`."""
    return dim(evaluate(size, {str(symbol): symbol for symbol in (ROWS, COLUMNS, FULL, BATCH)}))


def maxima(sizes: Iterable[Dim]) -> tuple[Size, ...]:
    """Those of `sizes` that no other exceeds in every term: whatever the symbols' values, one is the greatest."""
    kept: list[Dim] = []
    for size in dict.fromkeys(sizes):
        if not any(at_most(size, other) for other in kept):
            kept = [other for other in kept if not at_most(other, size)] + [size]
    return tuple(map(as_size, kept))


@cache
def at_most(smaller: Dim, larger: Dim) -> bool:
    """In every term, and so for all values of the symbols."""
    return all(factor >= 0 for factor in terms(dim(larger - smaller)).values())
