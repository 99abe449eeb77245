"""Without a compiler every elementwise operator is a pass over memory. This merges some pairs of them into one."""

import operator
from typing import Any

import torch
from torch import fx
from torch.nn import functional

from halovae.runtime.backends.torch.operators import cast


def fuse(graph: fx.Graph) -> None:
    for node in graph.nodes:
        match node.target, node.args:
            case operator.mul, (x, gate) if _is(gate, torch.sigmoid) and gate.args[0] is x:
                node.target, node.args = functional.silu, (x,)
            case operator.add, (fx.Node() as a, fx.Node() as b):
                _fuse_product(node, b, a) or _fuse_product(node, a, b)
    graph.eliminate_dead_code()


def _is(value: Any, target: Any) -> bool:
    return isinstance(value, fx.Node) and value.target is target and len(value.users) == 1


def _fuse_product(total: fx.Node, product: fx.Node, other: fx.Node) -> bool:
    """`other` has the sum's type, so a factor that was only widened for the sum can be read as it is."""
    if not _is(product, operator.mul):
        return False
    x, factor = (_narrow(arg) for arg in product.args)
    if isinstance(factor, fx.Node):
        total.target, total.args = torch.addcmul, (other, x, factor)
    else:
        total.target, total.args, total.kwargs = torch.add, (other, x), {"alpha": factor}
    return True


def _narrow(value: Any) -> Any:
    widened = isinstance(value, fx.Node) and value.target is cast and value.kwargs["to"] is torch.float32
    return value.args[0] if widened else value
