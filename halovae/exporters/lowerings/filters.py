"""Lowers a filter over frames to a Prologue, 2D convolutions and an Epilogue.

All work along time is stated as matrices. The frames that a filter can read are its "sources": those of the history,
and then those of the chunk. A row with a factor for each source describes one frame as a weighted sum of them. The
Prologue computes such frames as the convolutions' operands, and the Epilogue mixes their results in the same way.

`lower_directly` is the plain way. A rewrite chooses other rows and other weights, and calls the same functions.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor

from halovae.bundle.operators import Epilogue
from halovae.exporters.ir.arithmetic import as_matrix, identity
from halovae.exporters.ir.fused import emit_fused
from halovae.exporters.ir.graph import Graph, Value
from halovae.exporters.trace.tracer import Traced, Tracer
from halovae.models.nn.layers import Conv, Margins, TimeSpace

# A filter's result, and the frames that the next chunk needs, with their halo.
OutputAndState: TypeAlias = tuple[Traced, Traced | None]

_NO_STRIDE = TimeSpace(time=1, space=1)


@dataclass(frozen=True)
class Filter:
    weight: Tensor  # float64 (outputs, inputs, taps, rows, columns); a tap is a position along time
    bias: Tensor
    pads: Margins
    stride: TimeSpace = _NO_STRIDE
    zero_history: bool = False  # before a clip come zeros, not copies of its first frame
    shuffle: bool = False  # the outputs are the four phases of an upsampled result, and share the bias
    groups: int = 1  # these two are for a filter of one tap
    dilation: int = 1

    @property
    def outputs(self) -> int:
        return self.weight.shape[0]

    @property
    def inputs(self) -> int:
        return self.weight.shape[1]

    @property
    def taps(self) -> int:
        return self.weight.shape[2]


@dataclass(frozen=True)
class Site:
    """A filter at the place where a model applies it. Its sources are the frames of `past`, and then those of `x`."""

    filter: Filter
    x: Traced  # with its halo and padding pending
    past: Traced | None = None
    time_padding: tuple[int, int] = (0, 0)  # frames before and after a clip, if there is no past
    history_frames: int = 0  # frames that the next chunk needs

    @property
    def tracer(self) -> Tracer:
        return self.x.tracer

    @property
    def graph(self) -> Graph:
        return self.tracer.graph

    @property
    def past_frames(self) -> int:
        return 0 if self.past is None else self.past.frame_count

    @property
    def source_rows(self) -> Tensor:
        """A row for each source, which selects it."""
        return torch.eye(self.past_frames + self.x.frame_count, dtype=torch.float64)

    @property
    def padded_rows(self) -> Tensor:
        """A row for each frame that the filter slides over: the sources, and at the start of a clip its padding."""
        rows = self.source_rows
        if self.past is not None:
            return rows
        if self.filter.zero_history:
            leading = trailing = torch.zeros_like(rows[:1])
        else:
            leading, trailing = rows[:1], rows[-1:]
        before, after = self.time_padding
        return torch.cat([leading.repeat(before, 1), rows, trailing.repeat(after, 1)])


@dataclass(frozen=True)
class Product:
    """One 2D convolution. Each frame of its operand holds several mixes of the sources, side by side in channels."""

    reads: Tensor  # (frames, taps, sources): the row of each mix
    weight: Tensor  # (outputs, taps * inputs / groups, rows, columns)
    groups: int = 1


def sliding_product(weight: Tensor, rows: Tensor, step: int = 1) -> Product:
    """Returns one convolution that slides a filter (outputs, inputs, taps, rows, columns) over the frames of `rows`."""
    taps = weight.shape[2]
    reads = rows.unfold(0, taps, step).transpose(1, 2)
    return Product(reads, weight.transpose(1, 2).flatten(1, 2))


def lower_filter(site: Site) -> OutputAndState:
    """Lowers a filter in the best way that this export's rewrites allow."""
    return site.tracer.options.lowerings.filter(site)


def lower_directly(site: Site) -> OutputAndState:
    filter = site.filter
    product = sliding_product(filter.weight, site.padded_rows, filter.stride.time)
    if filter.shuffle and filter.taps > 1 and not site.graph.planar:
        # With every tap in the operand and four phases in the result, the two are a decoder's largest tensors.
        # In halves, the first half of the operand is freed before the second half of the result is made.
        return emit_products(site, [Product(reads, product.weight) for reads in product.reads.chunk(2)])
    return emit_products(site, [product])


def emit_products(
    site: Site, products: Sequence[Product], mix: Tensor | None = None, float16_operands: bool = False
) -> OutputAndState:
    """Emits the Prologue, the products, and the Epilogue with this `mix`."""
    graph, filter = site.graph, site.filter
    operands, state = emit_prologue(site, [product.reads for product in products], float16_operands)
    conv = partial(graph.conv, stride=filter.stride.space, pads=filter.pads, dilation=filter.dilation)
    is_pointwise = products[0].weight.shape[2:] == (1, 1)
    if is_pointwise and mix is None:
        # This is a matrix product, which adds its bias at no cost, and so needs no Epilogue.
        (product,) = products
        y = conv(operands[0], product.weight, filter.bias, groups=filter.groups)
        return site.tracer.as_frames(y), state
    results = [
        conv(operand, product.weight, groups=product.groups * filter.groups)
        for operand, product in zip(operands, products, strict=True)
    ]
    return emit_epilogue(site, results, mix), state


def emit_prologue(
    site: Site, operand_reads: Sequence[Tensor], float16_operands: bool = False
) -> tuple[list[Value], Traced | None]:
    """Returns an operand for each tensor of reads (frames, taps, sources), and the next chunk's history."""
    tracer, x = site.tracer, site.x
    operand_sizes = tuple((reads.shape[0], reads.shape[1]) for reads in operand_reads)
    mix = tuple(row for reads in operand_reads for row in as_matrix(reads.flatten(0, 1)))
    history = as_matrix(site.padded_rows[-site.history_frames :]) if site.history_frames else ()

    only_copies_x = operand_sizes == ((x.frame_count, 1),) and mix == identity(x.frame_count) and not history
    if only_copies_x and not x.has_pending and x.value.dtype == site.graph.dtype:
        return [x.value], None
    past = None if site.past is None else tracer.apply_pending(site.past)
    outputs = tracer.prologue(
        x, past, operands=operand_sizes, mix=mix, history=history, float16_operands=float16_operands
    )
    state = tracer.as_frames(outputs.pop("history")) if history else None
    return list(outputs.values()), state


def emit_epilogue(site: Site, results: Sequence[Value], mix: Tensor | None) -> Traced:
    """Mixes the parts of the convolutions' results into frames, and adds the bias. With no `mix`, a part is a frame."""
    graph, filter = site.graph, site.filter
    channels = len(filter.bias)
    if mix is None:
        part_channels = 4 * channels if filter.shuffle else channels
        matrix = identity(sum(graph.frame_count(result) * result.shape[1] // part_channels for result in results))
    else:
        matrix = as_matrix(mix)
    frames = tuple(graph.frame_count(result) for result in results)
    operator = Epilogue(channels=channels, frames=frames, mix=matrix, shuffle=filter.shuffle)
    inputs = {f"product{index}": result for index, result in enumerate(results)}
    outputs = emit_fused(graph, operator, **inputs, bias=graph.constant(filter.bias.view(-1, 1, 1)))
    return site.tracer.as_frames(outputs["y"])


def lower_conv(tracer: Tracer, layer: Conv, x: Traced, past: Traced | None = None) -> OutputAndState:
    if layer.looks_ahead and tracer.options.chunked:
        raise NotImplementedError("it is centred in time, which only a decoder can be when it runs in chunks")
    site, time_padding = conv_site(layer, x), layer.time_padding(x.frame_count)
    return lower_filter(replace(site, past=past, time_padding=time_padding, history_frames=layer.history_frames))


def conv_site(layer: Conv, x: Traced) -> Site:
    """Returns the layer's filter on the frames of `x` alone, with no padding in time and no history."""
    top, left, bottom, right = layer.margins
    padded, pads = x.tracer.padded(x, (top, bottom), layer.space_mode, column_margins=(left, right))
    zero_history = layer.time_mode == "zeros"
    filter = Filter(layer.weight.double(), bias_of(layer), pads, layer.stride, zero_history)
    return Site(replace(filter, groups=layer.groups, dilation=layer.dilation), padded)


def bias_of(layer: Conv) -> Tensor:
    """Returns the bias in float64, or zeros if the layer has none."""
    bias = layer.weight.new_zeros(len(layer.weight)) if layer.bias is None else layer.bias
    return bias.double()
