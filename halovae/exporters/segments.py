"""Traces a part that is defined on segments, with a program for each length that a segment may have.

A segment that starts afresh has a first frame that is unlike the others: it has no history, and stays one frame where
time doubles. So the tracer holds such a segment in two pieces, the first frame and the rest. A causal layer runs on one
and then on the other, as it would on two chunks, and so gets the same rewrites and the same kernels. But both pieces
lie in the same stages, share their exchanges, and have one set of statistics.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from halovae.bundle.traits import PartName
from halovae.exporters.ir.dims import resized
from halovae.exporters.ir.graph import Graph, Value
from halovae.exporters.lowerings.segments import normalise_together
from halovae.exporters.trace.chunks import (
    TracedChunk,
    TracedChunks,
    UnsupportedLayerError,
    caches_that_change_shape,
    graph_for_chunk,
    trace_chunk,
)
from halovae.exporters.trace.tracer import Traced, TraceOptions, Tracer, stand_ins
from halovae.models.nn.autoencoder import Autoencoder
from halovae.models.nn.layers import Causal, Conv, Margins, State, double_size
from halovae.models.nn.segment_layers import SegmentNorm, modulate

_TIME = 2  # the axis of frames
_FIRST_FRAME, _OTHER_FRAMES = ((slice(None), slice(None), frames) for frames in (slice(1), slice(1, None)))
_ON_EACH_FRAME = (functional.silu, torch.add, double_size, modulate)  # these need nothing of other frames


def trace_segments(
    model: Autoencoder, part: PartName, blank: Graph, options: TraceOptions, with_openings: bool = True
) -> TracedChunks:
    """Traces a single frame as "first", a segment in the middle of a clip as "steady", and all other openings."""
    frames = model.traits.segmented
    assert frames is not None
    overlaps, full = frames.segments.overlap > 0, frames.full_frames(part)

    def trace(length: int, past: State = None) -> tuple[TracedChunk, State]:
        first_is_apart = past is None and length > 1 and (overlaps or length % 2 == 1)
        tracer = _SegmentTracer(graph_for_chunk(model.traits, part, blank, length), options, first_is_apart)
        chunk, state = trace_chunk(model, part, tracer, past)
        return (replace(chunk, caches_out={}), None) if overlaps else (chunk, state)

    first, state = trace(1)
    steady, _ = trace(full, state)
    if changed := caches_that_change_shape(steady):
        raise UnsupportedLayerError(f"{part}.{min(changed)}", "its state must have one shape after every segment")
    lengths = [length for length in frames.opening_lengths(part) if length > 1 and not (overlaps and length == full)]
    openings = {f"first-{length}": trace(length)[0] for length in lengths if with_openings}
    return TracedChunks({"first": first, "steady": steady}, long={}, openings=openings)


@dataclass(frozen=True, eq=False)
class _InPieces(Traced):
    """Stands in for a chunk's first frame and its other ones, which are not joined. Its `value` is that of those."""

    pieces: tuple[Traced, Traced] = field(kw_only=True)


def _in_pieces(first: Traced, others: Traced) -> _InPieces:
    shape = resized(others.shape, _TIME, 1 + others.frame_count)
    return _InPieces(others.tracer, others.value, shape, others.pending, pieces=(first, others))


class _SegmentTracer(Tracer):
    def __init__(self, graph: Graph, options: TraceOptions, first_is_apart: bool) -> None:
        super().__init__(graph, options)
        self._first_is_apart = first_is_apart
        self._next_piece: Traced | None = None  # that the layer which is being lowered takes after this one
        self._next_padded: tuple[Traced, Margins] | None = None
        self._keeps_the_stage = False

    def as_input(self, value: Value) -> Traced:
        x = self.as_frames(value)
        return _in_pieces(*self._pieces_of(x)) if self._first_is_apart else x

    def call(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if function is torch.cat and kwargs == {"dim": _TIME} and _are_first_and_others(args[0]):
            return _in_pieces(*args[0])
        has_pieces = any(isinstance(x, _InPieces) for x in stand_ins(args))
        if function is SegmentNorm.forward:
            layer, x = args
            self._note_layer_input(x)
            pieces = normalise_together(self, layer, x.pieces if has_pieces else [x])
            return _in_pieces(*pieces) if has_pieces else pieces[0]
        if not has_pieces or function not in self.options.lowerings.functions:  # or it is made of other calls
            return super().call(function, args, kwargs)

        if function is Tensor.__getitem__ and args[1] in (_FIRST_FRAME, _OTHER_FRAMES):
            return args[0].pieces[args[1] == _OTHER_FRAMES]
        if isinstance(args[0], Causal):
            return self._in_turn(function, *args, **kwargs)
        if function in _ON_EACH_FRAME and all(x.frame_count > 1 for x in stand_ins(args)):
            by_piece = zip(*(self._pieces_of(x) if isinstance(x, Traced) else (x, x) for x in args), strict=True)
            return _in_pieces(*(self.call(function, arguments, kwargs) for arguments in by_piece))
        joined = [self._joined(x) for x in args]
        y = super().call(function, joined, kwargs)
        keeps_the_frames = y.holds_frames and y.frame_count == stand_ins(args)[0].frame_count
        return _in_pieces(*self._pieces_of(y)) if keeps_the_frames else y

    def _in_turn(self, forward: Any, layer: Causal, x: _InPieces, past: State = None) -> tuple[Traced, State]:
        """Lowers a causal layer on the first frame, and then on the others with the state that this has left."""
        self._note_layer_input(x)
        lowering, (first, others) = self.options.lowerings.functions[forward], x.pieces
        if past is not None:
            return lowering(self, layer, self._joined(x), past)
        if isinstance(layer, Conv) and others.frame_count < layer.stride.time:  # too few for a frame of output
            return lowering(self, layer, first, None)
        self._next_piece = others
        first, state = lowering(self, layer, first, None)
        others, state = lowering(self, layer, others, state)
        self._next_piece = None
        return (_in_pieces(first, others), state)

    def padded(self, x: Traced, *args: Any, **kwargs: Any) -> tuple[Traced, Margins]:
        """Has the halos of both pieces travel in one exchange."""
        if self._next_piece is None:
            return super().padded(x, *args, **kwargs)
        if x is self._next_piece:
            assert self._next_padded is not None
            return self._next_padded
        self._keeps_the_stage = True
        result = super().padded(x, *args, **kwargs)
        self._keeps_the_stage = False
        self._next_padded = super().padded(self._next_piece, *args, **kwargs)
        return result

    def end_stage(self) -> None:
        if not self._keeps_the_stage:
            super().end_stage()

    def apply_pending(self, x: Traced) -> Value:
        if not isinstance(x, _InPieces):
            return super().apply_pending(x)
        return self.graph.concat([self.apply_pending(piece) for piece in x.pieces], axis=0)

    def _pieces_of(self, x: Traced) -> tuple[Traced, Traced]:
        if isinstance(x, _InPieces):
            return x.pieces
        value = self.apply_pending(x)
        first, others = self.graph.slice_frames(value, 0, 1), self.graph.slice_frames(value, 1, x.frame_count)
        return self.as_frames(first), self.as_frames(others)

    def _joined(self, x: Any) -> Any:
        """Returns an argument with the pieces of each of its tensors joined."""
        if isinstance(x, list):
            return [self._joined(item) for item in x]
        return self.as_frames(self.apply_pending(x)) if isinstance(x, _InPieces) else x


def _are_first_and_others(parts: Sequence[Traced]) -> bool:
    is_plain = all(part.holds_frames and not isinstance(part, _InPieces) for part in parts)
    return len(parts) == 2 and is_plain and parts[0].frame_count == 1 and parts[1].frame_count > 0
