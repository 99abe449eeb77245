"""Turns a captured graph into steps, one operator after another."""

import operator
from collections.abc import Callable
from typing import Any, cast

import sympy
import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves

from halovae.exporters.frontend import layout
from halovae.exporters.frontend.arithmetic import affine
from halovae.exporters.frontend.capture import Capture
from halovae.exporters.frontend.fusions import fused
from halovae.exporters.frontend.operators import CONVERSIONS, CONVERSIONS_BY_SHAPE, FILLED_WITH
from halovae.exporters.frontend.sizes import BATCH, COLUMNS, ROWS, SYMBOLS, quotient
from halovae.exporters.frontend.steps import Builder, FrameShape, Step
from halovae.exporters.frontend.views import View
from halovae.exporters.frontend.windows import pixel_shuffle

_CONSTANTS = (Tensor, int, float, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format)
_PASSED_OVER = ("getitem", "new_empty", "_assert_tensor_metadata")
_MAKE_NEW_TENSORS = ("conv2d", "conv_transpose2d", "linear", "group_norm", "add", "mul", "cat")


def convert(capture: Capture, is_unshuffled: bool) -> list[Step]:
    """Returns the steps of a captured call, from its input to its result. Refuses by name what has no exact steps.

    If the input `is_unshuffled`, the steps take each block of `stride` x `stride` pixels as one, in channels.
    """
    if not all(map(_is_plain, capture.program.graph.nodes)):
        capture = capture.functional()
    graph = capture.program.graph
    builder = Builder()
    values: dict[fx.Node, Any] = _weights(capture)
    values[capture.input] = _input(capture, builder, is_unshuffled)
    *changed_buffers, last = graph.output_node().args[0]
    for node in _needed_for(last, known=values):
        builder.layer = capture.layer_of(node)
        try:
            values[node] = _converted(capture, builder, node, *fx.map_arg((node.args, node.kwargs), values.get))
        except NotImplementedError as error:
            raise capture.refusal(builder.layer, error) from error
    if changed_buffers:
        reason = "it keeps state from one call to the next; if it is in training mode, call `eval()`"
        raise capture.refusal(capture.layer_of(changed_buffers[0]), reason)
    try:
        return fused(_result(values[last]))
    except NotImplementedError as error:
        raise capture.refusal(capture.layer_of(last), error) from error


def _is_plain(node: fx.Node) -> bool:
    """Whether a node can be converted as it was captured. If all can, that saves most of the time."""
    name = _name_of(node)
    if node.op != "call_function" or _is_size(node) or name in _PASSED_OVER:
        return True
    if _is_in_place(node):  # that is harmless on a new tensor which nothing else reads
        (target, *_) = node.all_input_nodes
        if _name_of(target) not in _MAKE_NEW_TENSORS or len(target.users) > 1:
            return False
    return "out" not in node.kwargs and (name in CONVERSIONS or name in CONVERSIONS_BY_SHAPE)


def _is_in_place(node: fx.Node) -> bool:
    return _full_name_of(node).endswith("_")


def _weights(capture: Capture) -> dict[fx.Node, Any]:
    """Returns the parameters, the buffers and the constants, in float32 on the CPU."""
    program = capture.program
    tensors = program.state_dict | program.constants
    weights = {}
    for node, spec in zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True):
        if spec.target is not None:
            tensor = tensors[spec.target].detach()
            weights[node] = tensor.to("cpu", torch.float32 if tensor.is_floating_point() else tensor.dtype)
    return weights


def _input(capture: Capture, builder: Builder, is_unshuffled: bool) -> View:
    shape = capture.shape_of(capture.input)
    assert shape is not None
    _, channels, *lines = shape
    stride = capture.stride
    if shape != (BATCH, channels, stride * ROWS, stride * COLUMNS):
        layer = next((guard.layer for guard in capture.guards if isinstance(guard.condition, sympy.Equality)), "")
        raise capture.refusal(layer, "it needs an input of one size, or a batch of one size")
    side = stride if is_unshuffled else 1
    frames = FrameShape(channels * side**2, *(quotient(each, side) for each in lines))
    return pixel_shuffle(View.of_frames(builder.step(None, (), {}, frames), BATCH), side)


def _needed_for(result: fx.Node, known: dict[fx.Node, Any]) -> list[fx.Node]:
    """Returns the nodes that the result depends on, in their order. A size depends on nothing."""
    needed, kept = {result}, []
    for node in reversed(result.graph.nodes):
        if node in needed and node not in known:
            kept.append(node)
            if not _is_size(node):
                needed.update(node.all_input_nodes)
    return kept[::-1]


def _is_size(node: fx.Node) -> bool:
    """A number that is read from a tensor, as by `item()`, is symbolic too, but its symbol is not a size's."""
    value = node.meta.get("val")
    return isinstance(value, torch.SymInt | torch.SymFloat) and value.node.has_hint()


def _converted(capture: Capture, builder: Builder, node: fx.Node, args: Any, kwargs: Any) -> Any:
    if _is_size(node):
        return capture.size(node.meta["val"])
    if node.target is operator.getitem:
        if args[0][args[1] : args[1] + 1] in ((), (None,)):
            raise NotImplementedError("it uses more than the first result of an operator, such as indices")
        return args[0][args[1]]
    name = _name_of(node)
    if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()) and name not in CONVERSIONS:
        raise NotImplementedError(f"it draws random numbers, by `{name}`; if it is in training mode, call `eval()`")
    if all(isinstance(leaf, _CONSTANTS) for leaf in tree_leaves((args, kwargs))):
        on_the_cpu = {"device": "cpu"} if "device" in kwargs else {}
        return cast(Callable[..., Any], node.target)(*args, **kwargs | on_the_cpu)

    shape = capture.shape_of(node) or ()
    if name == "expand" and all(_broadcasts(user, node, capture) for user in node.users):
        return args[0]
    if name in ("empty", "new_empty"):  # attention's scores start so, and then nothing reads them
        return _Unwritten()
    if not all(sympy.sympify(size).is_polynomial(*SYMBOLS) for size in shape):
        raise NotImplementedError(f"its result has the shape {shape}, which is not in proportion to the input's")
    result: Any
    try:
        if name in FILLED_WITH and all(isinstance(size, int) for size in shape):
            result = torch.full(shape, FILLED_WITH[name](args), dtype=node.meta["val"].dtype)
        elif name in FILLED_WITH:
            result = affine(layout.zeros(builder, shape), shift=FILLED_WITH[name](args))
        elif name in CONVERSIONS_BY_SHAPE:
            result = CONVERSIONS_BY_SHAPE[name](shape, *args, **kwargs)
        elif name in CONVERSIONS:
            result = CONVERSIONS[name](*args, **kwargs)
        else:
            raise NotImplementedError(f"it uses torch's `{name}`, which is not supported")
    # A conversion lacks some of its operator's options, and takes only some kinds of argument.
    except (TypeError, AttributeError, ValueError) as error:
        raise NotImplementedError(_mismatch(name, args)) from error
    if isinstance(result, View) and result.shape != shape:
        raise NotImplementedError(f"its result has the shape {shape}, which is not in proportion to the input's")
    return result


def _name_of(node: fx.Node) -> str:
    """Returns "add" for `aten.add.Tensor` and for `aten.add_.Tensor`."""
    return _full_name_of(node).removesuffix("_")


def _full_name_of(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


def _broadcasts(user: fx.Node, expanded: fx.Node, capture: Capture) -> bool:
    """Whether an operator would expand its operand by itself, because the other has the whole shape."""
    others = [node for node in user.all_input_nodes if _name_of(node) != "expand"]
    has_the_shape = any(capture.shape_of(node) == capture.shape_of(expanded) for node in others)
    return _name_of(user) in ("add", "sub", "mul", "div") and has_the_shape


class _Unwritten:
    pass


def _mismatch(name: str, args: Any) -> str:
    kinds = {type(each).__name__ for each in args}
    if "Padded" in kinds:
        return f"it applies `{name}` to a padded frame; only a convolution or a pool can follow padding"
    if "Scores" in kinds:
        return f"it applies `{name}` to attention's scores, which may only be scaled and have a softmax"
    return f"it uses torch's `{name}` with arguments that are not supported"


def _result(value: Any) -> Step:
    if not isinstance(value, View) or not value.has_lines:
        raise NotImplementedError("the result must be frames whose size is in proportion to the input's")
    step = value.as_frames()
    if step.function is None:
        raise NotImplementedError("the result is the input itself, so there is nothing to export")
    return step
