"""Sizes that depend on the frame. A size is a whole number or a polynomial, such as "8*h + 2", in these symbols:

h, w   latent rows and columns of the band that a stage is called on
full   latent lines of the whole frame, along the axis that bands divide
n      items in a batch: clips, stills, or the tiles of a model that is defined on tiles
t      latent frames of the clip so far, with the chunk's own
"""

import math
import re
from collections.abc import Mapping
from functools import cache
from typing import NamedTuple, TypeAlias

Size: TypeAlias = int | str
Sizes: TypeAlias = Mapping[str, int]  # the value of each symbol

_FACTOR = r"(-?[0-9]+|h|w|full|n|t)"
_TERM = rf"{_FACTOR}(\*{_FACTOR})*"
_POLYNOMIAL = re.compile(rf"{_TERM}( \+ {_TERM})*")


class _Term(NamedTuple):
    coefficient: int
    symbols: tuple[str, ...]


def is_well_formed(size: Size) -> bool:
    return isinstance(size, int) or _POLYNOMIAL.fullmatch(size) is not None


def evaluate(size: Size, sizes: Sizes) -> int:
    if isinstance(size, int):
        return size
    total = 0
    for term in _terms(size):
        total += term.coefficient * math.prod(sizes[symbol] for symbol in term.symbols)
    return total


@cache
def _terms(polynomial: str) -> tuple[_Term, ...]:
    terms = []
    for term in polynomial.split(" + "):
        factors = term.split("*")
        coefficient = math.prod(int(factor) for factor in factors if not factor.isalpha())
        symbols = tuple(factor for factor in factors if factor.isalpha())
        terms.append(_Term(coefficient, symbols))
    return tuple(terms)
