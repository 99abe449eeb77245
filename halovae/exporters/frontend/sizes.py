"""The sizes of a captured graph, as polynomials in the batch and in the latent rows and columns."""

import math
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import sympy

Size: TypeAlias = Any  # an int, or an expression of sympy

SYMBOLS = BATCH, ROWS, COLUMNS = sympy.symbols("n h w", integer=True, positive=True)

# torch's own functions of sizes, by their classes' names. sympy can simplify its own equivalents.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "FloorDiv": lambda a, b: sympy.floor(sympy.expand(a / b)),
    "CleanDiv": lambda a, b: sympy.floor(sympy.expand(a / b)),
    "IntTrueDiv": lambda a, b: a / b,
    "FloatTrueDiv": lambda a, b: a / b,
    "Mod": sympy.Mod,
    "PythonMod": sympy.Mod,
    "ToFloat": lambda a: a,
    "TruncToInt": sympy.floor,
    "FloorToInt": sympy.floor,
    "CeilToInt": sympy.ceiling,
    "Max": sympy.Max,
    "Min": sympy.Min,
}


def from_torch(expression: Any, symbols: Mapping[Any, Any]) -> Any:
    """Returns one of torch's expressions in our symbols. `symbols` maps torch's to ours."""
    if expression.is_Float:
        return sympy.nsimplify(expression, rational=True)
    if not expression.args:
        return symbols.get(expression, expression)
    function = _FUNCTIONS.get(type(expression).__name__, expression.func)
    return function(*(from_torch(argument, symbols) for argument in expression.args))


def plain(size: Size) -> Size:
    """Returns the form in which equal sizes compare equal."""
    if isinstance(size, int):
        return size
    expanded = sympy.expand(size)
    return int(expanded) if expanded.is_Integer else expanded


def quotient(whole: Size, part: Size) -> Size | None:
    """Returns `whole / part` for two products of numbers and symbols, or None if that leaves a remainder."""
    if isinstance(whole, int) and isinstance(part, int):
        return whole // part if whole % part == 0 else None
    result = sympy.sympify(whole) / part
    return plain(result) if result.is_integer else None


def missing_factor(size: Size) -> int:
    """Returns a number that rows and columns must be multiples of, for `size` to be free of rounding. It may be 1."""
    if isinstance(size, int):
        return 1
    terms = [term for each in size.atoms(sympy.floor, sympy.ceiling) for term in sympy.Add.make_args(each.args[0])]
    fractions = [term.as_coeff_Mul()[0] for term in terms if term.free_symbols]
    for dividend, divisor in (each.args for each in size.atoms(sympy.Mod)):
        terms = sympy.Add.make_args(sympy.expand(dividend / divisor))
        fractions += [term.as_coeff_Mul()[0] for term in terms if term.free_symbols]
    return math.lcm(*(int(fraction.q) for fraction in fractions))


def common_factor(size: Size) -> int:
    """Returns the number of lines that `size` has for each latent line, or 0 if it does not count lines."""
    if isinstance(size, int):
        return 0
    for term in sympy.Add.make_args(size):
        factor, symbol = term.as_coeff_Mul()
        if symbol in (ROWS, COLUMNS) and factor.is_Integer:
            return int(factor)
    return 0
