"""A filter over frames as a Prologue, 2D convolutions and an Epilogue; and the plain way, which rewrites improve on."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from halovae.bundle.operators import Epilogue
from halovae.exporters.ir.arithmetic import as_matrix, identity
from halovae.exporters.ir.fused import emit_fused
from halovae.exporters.ir.graph import Graph, Value
from halovae.exporters.trace.tracer import NOTHING, Traced


@dataclass(frozen=True)
class Filter:
    weight: Tensor  # float64 (outputs, inputs, taps, rows, columns)
    bias: Tensor
    pads: Sequence[int]  # zeros at the top, left, bottom and right
    stride: tuple[int, int] = (1, 1)  # time, space
    zero_history: bool = False  # before a clip come zeros, not copies of its first frame
    shuffle: bool = False  # the outputs are the four phases of an upsampled result, and share the bias

    @property
    def taps(self) -> int:
        return self.weight.shape[2]


@dataclass(frozen=True)
class Site:
    """A filter where a model applies it. Its sources are the frames of `past`, and then those of `x`."""

    filter: Filter
    x: Traced  # with its halo and padding pending
    past: Traced | None = None
    padding: tuple[int, int] = (0, 0)  # frames before and after a clip, if there is no past
    memory: int = 0  # frames that the next chunk needs

    @property
    def graph(self) -> Graph:
        return self.x.tracer.graph

    @property
    def sources(self) -> Tensor:
        """A row for each source, which selects it."""
        count = self.x.shape[2] + (0 if self.past is None else self.past.shape[2])
        return torch.eye(count, dtype=torch.float64)

    @property
    def window(self) -> Tensor:
        """A row for each frame that the filter slides over: it selects a source, or is all zeros."""
        sources = self.sources
        if self.past is not None:
            return sources
        gain = 0 if self.filter.zero_history else 1
        before, after = self.padding
        return torch.cat([gain * sources[:1].repeat(before, 1), sources, gain * sources[-1:].repeat(after, 1)])


@dataclass(frozen=True)
class Product:
    """One 2D convolution. Its operand has, for each frame, several mixes of the sources side by side in channels."""

    reads: Tensor  # (frames, taps, sources)
    weight: Tensor  # (outputs, taps * inputs / groups, rows, columns)
    groups: int = 1


def sliding(weight: Tensor, window: Tensor, step: int = 1) -> Product:
    """A filter (outputs, inputs, taps, rows, columns) over the frames of a window, as one convolution."""
    return Product(window.unfold(0, weight.shape[2], step).transpose(1, 2), weight.transpose(1, 2).flatten(1, 2))


def direct(site: Site) -> tuple[Traced, Traced | None]:
    return run_products(site, [sliding(site.filter.weight, site.window, site.filter.stride[0])])


def run_products(site: Site, products: Sequence[Product], mix: Tensor | None = None) -> tuple[Traced, Traced | None]:
    """The filter's result and its state. `mix` is the Epilogue's; by default each part of a product is a frame."""
    graph, filter = site.graph, site.filter
    operands, state = prepare(site, [product.reads for product in products])
    if mix is None and products[0].weight.shape[2:] == (1, 1):
        # A matrix product, which adds its bias at no cost.
        (product,), (operand,) = products, operands
        y = graph.conv(operand, product.weight, filter.bias, filter.stride[1], filter.pads)
        return site.x.tracer.clip(y), state
    results = [
        graph.conv(operand, product.weight, None, filter.stride[1], filter.pads, product.groups)
        for operand, product in zip(operands, products, strict=True)
    ]
    return finish(site, results, mix), state


def prepare(site: Site, reads: Sequence[Tensor]) -> tuple[list[Value], Traced | None]:
    """Emit the Prologue, and return its operands and the next chunk's history."""
    tracer, x = site.x.tracer, site.x
    operands = tuple((len(each), each.shape[1]) for each in reads)
    mix = tuple(row for each in reads for row in as_matrix(each.flatten(0, 1)))
    history = as_matrix(site.window[-site.memory :]) if site.memory else ()
    unchanged = operands == ((x.shape[2], 1),) and mix == identity(x.shape[2]) and x.value.dtype == site.graph.dtype
    if unchanged and x.pending == NOTHING and not history:
        return [x.value], None
    past = None if site.past is None else tracer.settle(site.past)
    outputs = tracer.prologue(x, past, operands=operands, mix=mix, history=history)
    state = tracer.clip(outputs.pop("history")) if history else None
    return list(outputs.values()), state


def finish(site: Site, products: Sequence[Value], mix: Tensor | None) -> Traced:
    """Emit the Epilogue."""
    graph, filter = site.graph, site.filter
    frames = tuple(map(graph.count, products))
    width = len(filter.bias) * (4 if filter.shuffle else 1)
    parts = sum(graph.count(product) * product.shape[1] // width for product in products)
    operator = Epilogue(len(filter.bias), frames, identity(parts) if mix is None else as_matrix(mix), filter.shuffle)
    inputs = {f"product{index}": product for index, product in enumerate(products)}
    outputs = emit_fused(graph, operator, **inputs, bias=graph.constant(filter.bias.view(-1, 1, 1)))
    return site.x.tracer.clip(outputs["y"])
