"""Refuses what cannot be exported, with the name of the layer that asked for it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import nn

from halovae.errors import CheckpointError
from halovae.exporters.ir.graph import Graph


class UnsupportedLayerError(CheckpointError, NotImplementedError):
    """A layer does something that the exporter has no exact lowering for."""

    def __init__(self, layer: str, reason: object) -> None:
        super().__init__(f"cannot export {layer}: {reason}")


@contextmanager
def naming_layers(model: nn.Module, graph: Graph, part: str) -> Iterator[None]:
    """Keeps `graph.layer` at the name of the module that is running, and puts that name into any refusal."""
    names = {module: name for name, module in model.named_modules()}
    callers: list[str] = []

    def enter(module: nn.Module, args: object) -> None:
        callers.append(graph.layer)
        graph.layer = names[module]

    def leave(module: nn.Module, args: object, result: object) -> None:
        graph.layer = callers.pop()

    graph.layer = part
    with ExitStack() as hooks:
        for module in names:
            hooks.enter_context(module.register_forward_pre_hook(enter))
            hooks.enter_context(module.register_forward_hook(leave))
        try:
            yield
        # A stand-in lacks most of a tensor's methods and operators, a lowering lacks most of its function's options,
        # and a graph raises ValueError for sizes that do not fit.
        except (NotImplementedError, AttributeError, TypeError, ValueError) as error:
            raise UnsupportedLayerError(graph.layer, error) from error
