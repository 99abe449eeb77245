"""Has `torch.export` record what a module does to frames of any size, as a graph."""

import io
import logging
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor, fx, nn
from torch.export import Dim
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from halovae._util.overrides import attribute_set
from halovae._util.quantities import ceil_div
from halovae.errors import brief, is_out_of_memory
from halovae.exporters.frontend.sizes import (
    COLUMNS,
    ROWS,
    SYMBOLS,
    Size,
    common_factor,
    from_torch,
    missing_factor,
    plain,
)
from halovae.exporters.trace.chunks import UnsupportedLayerError

_LARGEST_STRIDE = 4096
_DATA: Any = Tensor.data  # the descriptor


class Call(NamedTuple):
    """One way to call a module on (B, C, H, W), such as its `decode`."""

    module: nn.Module
    function: Callable[[Tensor], Tensor]
    channels: int
    side: int  # of the input that it is captured on
    is_unshuffled: bool = False  # its steps take each block of the stride's side as one pixel, in channels


class Point(NamedTuple):
    """An input's size, in the symbols' order. Its rows and columns are counted in strides."""

    batch: int
    rows: int
    columns: int


class Guard(NamedTuple):
    """A condition on the input's size that a layer has tested. A graph holds where the answer is the same."""

    condition: Any
    layer: str


@dataclass
class Capture:
    """A call's graph, for inputs whose sides are multiples of `stride`."""

    program: torch.export.ExportedProgram
    stride: int
    point: Point  # that it was captured at
    guards: list[Guard]
    layers: Mapping[str, str]  # the class of each, by its name

    def __post_init__(self) -> None:
        *_, placeholder = self.program.graph.find_nodes(op="placeholder")
        sizes = placeholder.meta["val"].shape
        symbols = {size.node.expr: own for size, own in zip(sizes, SYMBOLS, strict=True) if not isinstance(size, int)}
        self.in_our_symbols = cache(lambda expression: from_torch(expression, symbols))
        self._plain = cache(lambda expression: plain(self.in_our_symbols(expression)))

    @property
    def input(self) -> fx.Node:
        return self.program.graph.find_nodes(op="call_function", target=torch.ops.aten.new_empty.default)[0]

    def size(self, size: int | torch.SymInt | torch.SymFloat) -> Size:
        return size if isinstance(size, int) else self._plain(size.node.expr)

    def shape_of(self, node: fx.Node) -> tuple[Size, ...] | None:
        value = node.meta.get("val")
        return tuple(map(self.size, value.shape)) if isinstance(value, Tensor) else None

    def all_sizes(self) -> list[Size]:
        """Returns those of all tensors that the module makes, in their order."""
        calls = [node for node in self.program.graph.nodes if node.op == "call_function"]
        return list(dict.fromkeys(size for node in calls for size in self.shape_of(node) or ()))

    def layer_of(self, node: fx.Node) -> str:
        """Returns the name of the innermost layer that has made a node. That of the module itself is empty."""
        paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
        return paths[-1].removeprefix("module").removeprefix(".") if paths else ""

    def functional(self) -> "Capture":
        """Returns the same with nothing done in place. That takes longer than the capture did."""
        try:
            with _quietly():
                return replace(self, program=self.program.run_decompositions({}))
        except RuntimeError as error:
            raise self.refusal("", f"torch.export cannot undo its work in place: {brief(error)}") from error

    def refusal(self, layer: str, reason: object) -> UnsupportedLayerError:
        return _refusal(self.layers, layer, reason)


def _refusal(layers: Mapping[str, str], layer: str, reason: object) -> UnsupportedLayerError:
    name = f"{layer} ({layers[layer]})" if layer and layer in layers else layer or layers[""]
    return UnsupportedLayerError(name, reason)


def capture_with_least_stride(call: Call, first_stride: int) -> Capture:
    """Captures a call with the least stride at which all its sizes are free of rounding.

    It starts with a large stride, which shows how much of that the module needs. A small one would be slow, since the
    expression of a size that is rounded grows with every layer.
    """
    found = _capture_without_rounding(call, first_stride)
    unneeded = math.gcd(*map(common_factor, found.all_sizes()))
    return _capture_without_rounding(call, found.stride // unneeded) if unneeded > 1 else found


def _capture_without_rounding(call: Call, stride: int) -> Capture:
    rows = max(ceil_div(call.side, stride), 2)
    found = capture(call, stride, Point(2, rows, rows + 1))
    roundings = [*found.all_sizes(), *(guard.condition for guard in found.guards if _tests_one_side(guard))]
    factor = next((factor for factor in map(missing_factor, roundings) if factor > 1), 1)
    if factor == 1 or stride * factor > _LARGEST_STRIDE:  # the conversion then refuses the layer
        return found
    return _capture_without_rounding(call, stride * factor)


def _tests_one_side(guard: Guard) -> bool:
    """Tells a module's own `height % 16 == 0` from torch's tests of whole shapes."""
    return isinstance(guard.condition, sympy.Equality) and guard.condition.free_symbols in ({ROWS}, {COLUMNS})


def capture(call: Call, stride: int, point: Point) -> Capture:
    layers = {name: type(layer).__name__ for name, layer in call.module.named_modules()}
    watch = _Watch()

    def on_multiples(like: Tensor) -> Tensor:
        """Makes the input here, so that torch knows its sides to be multiples."""
        batch, rows, columns = like.shape
        with watch.watching(call.module, like), _AssignedData():
            return call.function(like.new_empty(batch, call.channels, stride * rows, stride * columns))

    try:
        with _quietly(), torch.no_grad():
            wrapper, like = _Wrapper(call.module, on_multiples), torch.empty(point)
            program = torch.export.export(wrapper, (like,), dynamic_shapes=([Dim.AUTO] * 3,))
    except Exception as error:  # the module is anybody's code
        if is_out_of_memory(error):
            raise
        size = f"{point.batch} x {call.channels} x {point.rows * stride} x {point.columns * stride}"
        reason = f"torch.export cannot follow it on an input of {size}: {brief(error)}"
        raise _refusal(layers, watch.running[-1], reason) from error
    found = Capture(program, stride, point, [], layers)
    found.guards = [Guard(found.in_our_symbols(condition), layer) for condition, layer in watch.guards]
    return found


class _Wrapper(nn.Module):
    def __init__(self, module: nn.Module, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.module, self.function = module, function

    def forward(self, like: Tensor) -> Tensor:
        return self.function(like)


class _Watch:
    """Notes which layer is running, and which has made each of torch's guards."""

    def __init__(self) -> None:
        self.running = [""]
        self.guards: list[Guard] = []

    @contextmanager
    def watching(self, module: nn.Module, fake: Any) -> Iterator[None]:
        names = {layer: name for name, layer in module.named_modules()}
        all_guards = fake.fake_mode.shape_env.guards

        def note_guards() -> None:
            self.guards += [Guard(guard.expr, self.running[-1]) for guard in all_guards[len(self.guards) :]]

        def enter(layer: nn.Module, arguments: object) -> None:
            note_guards()
            self.running.append(names[layer])

        def leave(layer: nn.Module, arguments: object, result: object) -> None:
            note_guards()
            self.running.pop()

        with ExitStack() as hooks:
            for layer in names:
                hooks.enter_context(layer.register_forward_pre_hook(enter))
                hooks.enter_context(layer.register_forward_hook(leave))
            yield
        note_guards()


class _AssignedData(TorchFunctionMode):
    """Follows `weight.data = ...`, which `torch.export` cannot. Some layers compute their weights so in every call."""

    def __init__(self) -> None:
        super().__init__()
        self._assigned = WeakIdKeyDictionary()

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if function == _DATA.__set__:
            self._assigned[args[0]] = args[1]
            return None
        if self._assigned:
            args, kwargs = tree_map_only(Tensor, lambda each: self._assigned.get(each, each), (args, kwargs))
        if function == _DATA.__get__:
            return args[0].detach()
        return function(*args, **kwargs or {})


@contextmanager
def _quietly() -> Iterator[None]:
    """Keeps torch's own warnings, and the partial graph that it prints on an error, from the user."""
    with ExitStack() as undo, warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
        for name in ("torch._subclasses.fake_tensor", "torch.fx.experimental.symbolic_shapes"):
            undo.enter_context(attribute_set(logging.getLogger(name), "disabled", True))
        yield
