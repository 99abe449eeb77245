"""Formulas that several bodies share, and the matrices that mix frames."""

from collections.abc import Sequence
from functools import partial, reduce

from torch import Tensor

from halovae.bundle.operators import Activation, Matrix
from halovae.exporters.ir.graph import Graph, Value


def silu(graph: Graph, x: Value) -> Value:
    return graph.binary("Mul", x, graph.unary("Sigmoid", x))


def activated(graph: Graph, x: Value, activation: Activation, slope: float | Value) -> Value:
    match activation:
        case "none":
            return x
        case "silu":
            return silu(graph, x)
        case "leaky-relu":
            return graph.unary("LeakyRelu", x, alpha=slope)
        case "prelu":
            below_zero = graph.binary("Mul", graph.binary("Min", x, 0.0), slope)
            return graph.binary("Add", graph.unary("Relu", x), below_zero)
        case "mish":  # tanh(softplus(x)) is (1 - s * s) / (1 + s * s), where s is the sigmoid of -x
            rising, falling = graph.unary("Sigmoid", x), graph.unary("Sigmoid", graph.binary("Mul", x, -1.0))
            numerator = graph.binary("Mul", rising, graph.binary("Add", falling, 1.0))
            denominator = graph.binary("Add", graph.binary("Mul", falling, falling), 1.0)
            return graph.binary("Mul", x, graph.binary("Div", numerator, denominator))
        case "gelu-tanh":
            return graph.unary("Gelu", x, approximate="tanh")
        case "relu" | "gelu" | "tanh" | "sigmoid":
            return graph.unary(activation.capitalize(), x)


def mean_square(graph: Graph, x: Value, axes: Sequence[int]) -> Value:
    return graph.mean(graph.binary("Mul", x, x), axes)


def sqrt_with_eps(graph: Graph, x: Value, eps: float) -> Value:
    return graph.unary("Sqrt", graph.binary("Add", x, eps))


def as_matrix(rows: Tensor) -> Matrix:
    return tuple(tuple(row) for row in rows.tolist())


def identity(size: int) -> Matrix:
    return tuple(tuple(1.0 if row == column else 0.0 for column in range(size)) for row in range(size))


def needs_arithmetic(row: Sequence[float]) -> bool:
    """Returns whether a row of a mixing matrix does more than copy one frame or make zeros."""
    factors = [factor for factor in row if factor != 0]
    return factors not in ([], [1.0])


def weighted_sum(graph: Graph, factors: Sequence[float], terms: Sequence[Value]) -> Value:
    """Sums with elementwise operators, which a GPU compiler fuses with their neighbours in any layout."""
    used = [(factor, term) for factor, term in zip(factors, terms, strict=True) if factor != 0]
    scaled = [term if factor == 1 else graph.binary("Mul", term, factor) for factor, term in used]
    return reduce(partial(graph.binary, "Add"), scaled)
