"""Lowers the norms of frames to pending steps. Their statistics are always taken in the wide type."""

from torch import Tensor

from halovae.exporters.lowerings.residuals import with_moments
from halovae.exporters.trace.tracer import Traced, Tracer
from halovae.models.nn.layers import GroupNorm, PixelNorm, PixelRMSNorm


def lower_group_norm(tracer: Tracer, layer: GroupNorm, x: Traced) -> Traced:
    graph = tracer.graph
    raw, band_moments = with_moments(graph, tracer.apply_pending(x), layer.num_groups)
    inputs = {
        "moments": tracer.merged(band_moments),
        "gamma": graph.constant(layer.weight.view(layer.num_groups, -1), graph.wide),
        "beta": graph.constant(layer.bias.view(layer.num_groups, -1), graph.wide),
    }
    return tracer.as_frames(raw).then(inputs, norm="group", eps=layer.eps)


def lower_pixel_norm(tracer: Tracer, layer: PixelNorm, x: Traced) -> Traced:
    gamma = tracer.graph.constant(layer.gamma.view(-1, 1, 1), tracer.graph.wide)
    channels = x.shape[1]
    min_root_mean_square = layer.min_length * channels**-0.5
    return x.then({"gamma": gamma}, norm="pixel", eps=min_root_mean_square)


def lower_pixel_rms_norm(
    tracer: Tracer,
    layer: PixelRMSNorm,
    x: Traced,
    gain: Traced | Tensor | None = None,
    shift: Traced | Tensor | None = None,
) -> Traced:
    graph, inputs = tracer.graph, {}
    for name, factors in (("gamma", gain), ("beta", shift)):
        if factors is None:
            continue
        if tuple(factors.shape) != (1, x.shape[1]):
            raise ValueError(f"a gain or a shift must be (1, {x.shape[1]}), found {tuple(factors.shape)}")
        if isinstance(factors, Traced):
            inputs[name] = graph.cast(tracer.apply_pending(factors), graph.wide)
        else:
            inputs[name] = graph.constant(factors, graph.wide)
    return x.then(inputs, norm="rms", eps=layer.eps)
