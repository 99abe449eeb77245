"""Divides a model's large activations by powers of two, so that float16 can hold them. The result stays the same.

A stream is a set of tensors that must share one scale, because they are added, joined or rearranged into each other.
A convolution can read one scale and write another, if its weights and its bias make up for that. A norm gives the same
for any scale, if its epsilon follows. Any other function needs the true values, and so fixes its streams at 1.

The scale goes into the weights because a product is rounded to float16 before anything else can see it.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from copy import deepcopy
from math import ceil
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from halovae._util.quantities import next_power_of_two
from halovae.models.nn import ops
from halovae.models.nn.autoencoder import Autoencoder
from halovae.models.nn.layers import Conv, GroupNorm, PixelAttention, PixelNorm, PixelRMSNorm, Skip, double_size

# The most that a stream may reach on the samples. Behind a group norm, values grow with the frame: on a photograph of
# 1024x1024, SDXL's are 20 times those of the samples. Winograd's transforms need room too.
_LARGEST = 2**7

_NORMS = (GroupNorm, PixelNorm, PixelRMSNorm)
_SUMS = (torch.add, Tensor.add, Tensor.add_, torch.sub, Tensor.sub, Tensor.sub_)
# If all of their tensors are divided by one number, so is their result.
_KEEP_THE_SCALE = (
    *(torch.cat, torch.zeros_like, Tensor.__getitem__, functional.relu, functional.leaky_relu),
    *(ops.rearrange, ops.repeat, ops.average, ops.drop_frames, double_size),
)


class Scales(NamedTuple):
    """What a layer's input and output are divided by."""

    input: int
    output: int


class _Stream:
    """An element of a union-find structure. Only the root's fields count."""

    def __init__(self, is_fixed: bool = False) -> None:
        self.parent: _Stream | None = None
        self.is_fixed = is_fixed
        self.largest = 0.0

    @property
    def root(self) -> "_Stream":
        stream = self
        while stream.parent is not None:
            stream = stream.parent
        return stream

    def join(self, other: "_Stream") -> None:
        own, others = self.root, other.root
        if own is not others:
            others.parent = own
            own.is_fixed |= others.is_fixed
            own.largest = max(own.largest, others.largest)

    @property
    def scale(self) -> int:
        root = self.root
        return 1 if root.is_fixed else next_power_of_two(max(ceil(root.largest / _LARGEST), 1))


class StreamSurvey(TorchFunctionMode):
    """Watches a model's calls, and finds its streams and their largest values. Any tensor from outside is fixed."""

    def __init__(self) -> None:
        super().__init__()
        self._streams = WeakIdKeyDictionary()  # by tensor
        self._inputs: dict[nn.Module, _Stream] = defaultdict(_Stream)
        self._outputs: dict[nn.Module, _Stream] = defaultdict(_Stream)

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if args and isinstance(args[0], nn.Module):
            return self._call_layer(function, *args, **kwargs)
        result = function(*args, **kwargs)
        if isinstance(result, Tensor):
            adds_tensors = function in _SUMS and all(isinstance(arg, Tensor) for arg in args)
            stream = _Stream(is_fixed=not adds_tensors and function not in _KEEP_THE_SCALE)
            self._join(stream, [args, kwargs])
            self._note_result(result, stream)
        return result

    def _call_layer(self, forward: Any, layer: nn.Module, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        self._join(self._inputs[layer], x)
        if not isinstance(layer, (Conv, Skip, PixelAttention, *_NORMS)):  # it is made of other layers
            with self:
                return forward.__wrapped__(layer, x, *args, **kwargs)

        result = forward(layer, x, *args, **kwargs)
        y, state = result if isinstance(result, tuple) else (result, None)
        if isinstance(layer, _NORMS):
            self._join(_Stream(is_fixed=True), [y, args, kwargs])
        elif isinstance(layer, PixelAttention):  # it adds its last projection to its input
            stream = self._inputs[layer]
            stream.join(self._outputs[layer.to_out[0]])
            stream.join(self._inputs[layer.group_norm] if isinstance(layer.group_norm, _NORMS) else _Stream(True))
            self._note_result(y, stream)
        else:
            self._join(self._inputs[layer], [args, kwargs])  # a convolution's state is its earlier input
            self._note_result(state, self._inputs[layer])
            self._note_result(y, self._outputs[layer])
        return result

    def _join(self, stream: _Stream, arguments: Any) -> None:
        """Joins the streams of all tensors among `arguments` to `stream`."""
        for argument in tree_leaves(arguments):
            if isinstance(argument, Tensor):
                stream.join(self._streams.get(argument) or _Stream(is_fixed=True))

    def _note_result(self, result: Tensor | None, stream: _Stream) -> None:
        if result is not None:
            self._streams[result] = stream
            if not stream.root.is_fixed and result.numel():
                stream.root.largest = max(stream.root.largest, float(result.abs().max()))

    def fix(self, result: Tensor) -> None:
        """Keeps the true values in a tensor that leaves the model."""
        self._join(_Stream(is_fixed=True), result)

    def scales(self, model: Autoencoder) -> dict[str, Scales]:
        """Returns those that are not 1, by the layer's name."""
        found = {
            name: Scales(self._inputs[layer].scale, self._outputs[layer].scale) for name, layer in model.named_modules()
        }
        return {name: scales for name, scales in found.items() if scales != (1, 1)}


def scaled(model: Autoencoder, scales: Mapping[str, Scales]) -> Autoencoder:
    """Returns a copy whose layers read and write at these scales. It shares the weights that stay as they are."""
    if not scales:
        return model
    copy = deepcopy(model, memo={id(parameter): parameter for parameter in model.parameters()})
    for name, (of_input, of_output) in scales.items():
        layer = copy.get_submodule(name)
        if isinstance(layer, Conv | nn.Linear):
            layer.weight = _times(layer.weight, of_input / of_output)
            if layer.bias is not None:
                layer.bias = _times(layer.bias, 1 / of_output)
        elif isinstance(layer, Skip):
            layer.factor *= of_input / of_output
        elif isinstance(layer, GroupNorm | PixelRMSNorm):
            layer.eps /= of_input**2
        elif isinstance(layer, PixelNorm):
            layer.min_length /= of_input
    return copy


def _times(weight: Tensor, factor: float) -> nn.Parameter:
    return nn.Parameter(ops.widen(weight.detach()) * factor, requires_grad=False)
