"""A converted module as a list of steps, each of which calls one of halovae's layers or functions on frames."""

import hashlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from halovae.exporters.frontend.sizes import Size
from halovae.models.nn.layers import Causal, State


class FrameShape(NamedTuple):
    """What stands for a whole frame, such as its mean, has one row and one column."""

    channels: int
    rows: Size
    columns: Size


@dataclass(eq=False)
class Step:
    """Makes frames of (B, C, 1, H, W). The first step, which has no function, is the module's input."""

    builder: "Builder"
    function: Any  # a function, or a layer
    inputs: tuple["Step", ...]
    options: dict[str, Any]  # the function's keyword arguments
    shape: FrameShape
    layer: str  # the name of the user's layer that it comes from

    def then(self, function: Any, *others: "Step", shape: FrameShape | None = None, **options: Any) -> "Step":
        """Returns the step that calls `function` on this one's frames and the others'. By default the shape stays."""
        return self.builder.step(function, (self, *others), options, shape or self.shape)

    def become(self, function: Any, *inputs: "Step") -> None:
        """Makes the same frames in another way."""
        self.function, self.inputs, self.options = function, inputs, {}


@dataclass
class Builder:
    """Makes steps. Asked for the same step twice, it gives the first again."""

    layer: str = ""  # the user's layer that is being converted
    steps: dict[Any, Step] = field(default_factory=dict)

    def step(self, function: Any, inputs: tuple[Step, ...], options: dict[str, Any], shape: FrameShape) -> Step:
        key = (function, inputs, tuple(options.items()))
        return self.steps.setdefault(key, Step(self, function, inputs, options, shape, self.layer))

    @property
    def input(self) -> Step:
        return next(iter(self.steps.values()))

    def needed_for(self, result: Step) -> list[Step]:
        """Returns the steps that `result` depends on, in the order in which they were made."""
        needed, kept = {result}, []
        for step in reversed(self.steps.values()):
            if step in needed:
                needed.update(step.inputs)
                kept.append(step)
        return kept[::-1]


def reader_counts(steps: Sequence[Step]) -> Counter[Step]:
    return Counter(source for step in steps for source in set(step.inputs))


# Torch's own functions for these take lists or indices, where a step takes frames and keywords.


def joined(*parts: Tensor) -> Tensor:
    return torch.cat(parts, dim=1)


def some_channels(x: Tensor, start: int, stop: int) -> Tensor:
    return x[:, start:stop]


def settled(x: Tensor) -> Tensor:
    """Has the tracer compute what is pending on `x` once, and not again for each reader."""
    return x[:]


class _Call(NamedTuple):
    function: Callable[..., Any] | str  # or the name of a layer
    inputs: tuple[int, ...]
    options: dict[str, Any]
    spent: tuple[int, ...]  # the results that no later call reads


class Steps(Causal):
    """Runs steps in turn. Its layers have the names of the user's, as far as those are free."""

    def __init__(self, steps: Sequence[Step]) -> None:
        super().__init__()
        index_of = {step: index for index, step in enumerate(steps)}
        last_reader = {source: step for step in steps for source in step.inputs}
        self.calls = []
        for step in steps[1:]:
            function = self._add(step.function, step.layer) if isinstance(step.function, nn.Module) else step.function
            spent = {index_of[source] for source in step.inputs if last_reader[source] is step}
            inputs = tuple(index_of[source] for source in step.inputs)
            self.calls.append(_Call(function, inputs, step.options, tuple(sorted(spent))))

    def _add(self, layer: nn.Module, wanted_name: str) -> str:
        *folders, leaf = (wanted_name or "layer").split(".")
        owner, path = self, []
        for folder in folders:
            while hasattr(owner, folder) and type(getattr(owner, folder)) is not nn.Module:
                folder += "_"
            if not hasattr(owner, folder):
                owner.add_module(folder, nn.Module())
            owner = getattr(owner, folder)
            path.append(folder)
        while hasattr(owner, leaf):
            leaf += "_"
        owner.add_module(leaf, layer)
        return ".".join([*path, leaf])

    def forward(self, x: Tensor, past: State = None) -> tuple[Tensor, State]:
        results = {0: x}
        for index, call in enumerate(self.calls, start=1):
            function = self.get_submodule(call.function) if isinstance(call.function, str) else call.function
            result = function(*(results[source] for source in call.inputs), **call.options)
            results[index] = result[0] if isinstance(function, Causal) else result
            for source in call.spent:
                del results[source]
        return results[len(self.calls)], None

    def digest(self) -> str:
        """Returns a SHA-256 of all that decides the result, but for the values of the weights."""
        calls = [(getattr(call.function, "__name__", call.function), call.inputs, call.options) for call in self.calls]
        layers = [
            (type(layer).__name__, {key: value for key, value in vars(layer).items() if not key.startswith("_")})
            for layer in self.modules()
            if layer is not self
        ]
        shapes = [tuple(weight.shape) for weight in self.parameters()]
        return hashlib.sha256(repr((calls, layers, shapes)).encode()).hexdigest()
