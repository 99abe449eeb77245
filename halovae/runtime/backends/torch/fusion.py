"""Merges some pairs of elementwise operators into one. Without a compiler, each operator is a pass over memory."""

import operator
from typing import Any

import torch
from torch import fx
from torch.nn import functional

from halovae.runtime.backends.torch.operators import cast


def fuse(graph: fx.Graph) -> None:
    """Turns `x * sigmoid(x)` into SiLU, and `a + x * factor` into one multiply-add."""
    for node in graph.nodes:
        match node.target, node.args:
            case operator.mul, (x, gate) if _is_single_use(gate, torch.sigmoid) and gate.args[0] is x:
                node.target = functional.silu
                node.args = (x,)
            case operator.add, (fx.Node() as left, fx.Node() as right):
                if _is_single_use(right, operator.mul):
                    _make_multiply_add(node, product=right, addend=left)
                elif _is_single_use(left, operator.mul):
                    _make_multiply_add(node, product=left, addend=right)
    graph.eliminate_dead_code()


def _is_single_use(value: Any, function: Any) -> bool:
    """Whether `value` is the result of `function` and has one reader, so that it can merge into that reader."""
    return isinstance(value, fx.Node) and value.target is function and len(value.users) == 1


def _make_multiply_add(total: fx.Node, product: fx.Node, addend: fx.Node) -> None:
    # The addend has the sum's type, so torch widens the factors as it reads them, and they need no cast.
    x, factor = [_before_widening(argument) for argument in product.args]
    if isinstance(factor, fx.Node):
        total.target = torch.addcmul
        total.args = (addend, x, factor)
    else:  # a number
        total.target = torch.add
        total.args = (addend, x)
        total.kwargs = {"alpha": factor}


def _before_widening(value: Any) -> Any:
    """Returns the input of a cast to float32, and any other value as it is."""
    is_widened = isinstance(value, fx.Node) and value.target is cast and value.kwargs["to"] is torch.float32
    return value.args[0] if is_widened else value
