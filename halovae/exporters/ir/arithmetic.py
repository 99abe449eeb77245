"""Formulas that several bodies share, and the matrices that mix frames."""

from collections.abc import Sequence

from torch import Tensor

from halovae.bundle.operators import Matrix
from halovae.exporters.ir.graph import Graph, Value


def silu(graph: Graph, x: Value) -> Value:
    return graph.binary("Mul", x, graph.unary("Sigmoid", x))


def mean_square(graph: Graph, x: Value, *axes: int) -> Value:
    return graph.mean(graph.binary("Mul", x, x), *axes)


def root(graph: Graph, x: Value, eps: float) -> Value:
    return graph.unary("Sqrt", graph.binary("Add", x, eps))


def as_matrix(rows: Tensor) -> Matrix:
    return tuple(map(tuple, rows.tolist()))


def identity(size: int) -> Matrix:
    return tuple(tuple(float(row == column) for column in range(size)) for row in range(size))


def selects(row: Sequence[float]) -> bool:
    """Whether a row of a mixing matrix copies one frame, or makes zeros."""
    return [factor for factor in row if factor] in ([], [1.0])


def weighted_sum(graph: Graph, row: Sequence[float], terms: Sequence[Value]) -> Value:
    """Elementwise, which a GPU compiler fuses with its neighbours, whatever the layout."""
    scaled = [
        term if factor == 1 else graph.binary("Mul", term, factor)
        for factor, term in zip(row, terms, strict=True)
        if factor
    ]
    total = scaled[0]
    for term in scaled[1:]:
        total = graph.binary("Add", total, term)
    return total
