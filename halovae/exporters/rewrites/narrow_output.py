"""A convolution to very few channels applies all its time taps to each frame at once, and caches the results.

What one tap makes of one frame is that tap's "share" of an output frame. Output frame t is the sum, over the taps, of
each tap's share from the padded frame t + tap.

The multiplications are the same. But each frame is read once, kernels waste less on padding the output channels, and
the cache shrinks from the input's width to three times the output's.
"""

from dataclasses import replace

from halovae.exporters.lowerings.filters import OutputAndState, Site, emit_epilogue, emit_prologue
from halovae.exporters.rewrites.base import FilterRewrite

_MAX_SHARE_CHANNELS = 48


def _applies(site: Site) -> bool:
    filter = site.filter
    is_causal = filter.taps > 1 and site.history_frames == filter.taps - 1
    share_channels = filter.taps * filter.outputs
    is_narrow = share_channels <= min(filter.inputs, _MAX_SHARE_CHANNELS)
    return is_causal and is_narrow and filter.stride.time == 1 and not filter.shuffle


def _lower(site: Site) -> OutputAndState:
    """Lowers the filter. Here `site.past` holds the shares of earlier frames, not those frames themselves."""
    filter, tracer = site.filter, site.tracer

    # One convolution makes all shares of each new frame.
    new_frames = replace(site, past=None, history_frames=0)
    each_frame_alone = new_frames.source_rows[:, None]  # (frames, one tap, sources)
    (operand,), _ = emit_prologue(new_frames, [each_frame_alone])
    taps_as_outputs = filter.weight.movedim(2, 0).flatten(0, 1)  # (taps * outputs, inputs, rows, columns)
    shares = site.graph.conv(operand, taps_as_outputs, stride=filter.stride.space, pads=filter.pads)

    # A Prologue with no operands keeps the last frames' shares for the next chunk.
    _, state = emit_prologue(replace(site, x=tracer.as_frames(shares)), operand_reads=[])

    mix = site.padded_rows.unfold(0, filter.taps, 1).flatten(1)  # (output frames, sources * taps)
    all_shares = [shares] if site.past is None else [tracer.apply_pending(site.past), shares]
    return emit_epilogue(site, all_shares, mix), state


REWRITE = FilterRewrite("narrow-output", _applies, _lower)
