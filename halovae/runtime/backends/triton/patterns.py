"""Composes Rearranges of frames, and turns one into the arithmetic of its addresses. It needs no Triton.

Only the slowest axis of the rows and of the columns, and the items of a batch, may have a size that is not fixed. So an
index along any dimension is a number whose digits are the axes, and a pattern moves digits to other places.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain, product
from typing import NamedTuple

from halovae.bundle.operators import Rearrange

_FRAMES, _CHANNELS, _ROWS, _COLUMNS = range(4)


class Digit(NamedTuple):
    """One axis. Its position is `index // divisor % size`, of the target's index along a dimension."""

    target_dimension: int
    divisor: int
    size: int  # 0 for the slowest axis, which needs no remainder
    source_dimension: int
    step: int  # along that dimension, from one position to the next


@dataclass(eq=False)
class _Axis:
    size: int | str  # a formula, if it is not fixed
    pieces: tuple["_Axis", ...] = ()  # those that it has been split into, from the slowest to the fastest


_Side = list[list[_Axis]]


def _sides(pattern: Rearrange) -> tuple[_Side, _Side]:
    sizes = [int(size) if size.isdecimal() else size for size in pattern.sizes]
    axes = dict(zip(pattern.axes, map(_Axis, sizes), strict=True))

    def as_axes(side: tuple[str, ...]) -> _Side:
        return [[axes[name] for name in dimension.split()] for dimension in side]

    return as_axes(pattern.source), as_axes(pattern.target)


def _leaves(axes: Iterable[_Axis]) -> list[_Axis]:
    return [leaf for axis in axes for leaf in _leaves(axis.pieces) or [axis]]


def composed(first: Rearrange, second: Rearrange) -> Rearrange | None:
    """Returns one pattern that does what the two do in turn, or None if their axes do not divide each other."""
    (source, written), (read, target) = _sides(first), _sides(second)
    for of_first, of_second in zip(written, read, strict=True):
        if not _identify(list(of_first), list(of_second)):
            return None
    axes = dict.fromkeys(_leaves(chain(*source, *target)))
    names = {axis: f"a{number}" for number, axis in enumerate(axes)}

    def spelled(side: _Side) -> tuple[str, ...]:
        return tuple(" ".join(names[axis] for axis in _leaves(dimension)) for dimension in side)

    sizes = tuple(str(axis.size) for axis in axes)
    return Rearrange(tuple(names.values()), sizes, spelled(source), spelled(target), makes_frames=True)


def _identify(ours: list[_Axis], theirs: list[_Axis]) -> bool:
    """Splits two ways of dividing one dimension until they have the same axes. It starts at the fastest."""
    while ours and theirs:
        our_axis, their_axis = ours.pop(), theirs.pop()
        if our_axis.size == their_axis.size:
            their_axis.pieces = (our_axis,)
        elif isinstance(our_axis.size, str) or isinstance(their_axis.size, str):
            return False
        elif our_axis.size % their_axis.size == 0:
            ours.append(_Axis(our_axis.size // their_axis.size))
            our_axis.pieces = (ours[-1], their_axis)
        elif their_axis.size % our_axis.size == 0:
            theirs.append(_Axis(their_axis.size // our_axis.size))
            their_axis.pieces = (theirs[-1], our_axis)
        else:
            return False
    return not ours and not theirs


def _without_items(pattern: Rearrange) -> tuple[_Side, _Side]:
    """Leaves out the axis of a batch's items, which is the fastest of the frames on both sides."""
    source, target = _sides(pattern)
    last = source[_FRAMES][-1:]
    if last and isinstance(last[0].size, str) and target[_FRAMES][-1:] == last:
        del source[_FRAMES][-1], target[_FRAMES][-1]
    return source, target


def has_digits(pattern: Rearrange) -> bool:
    """Whether all sizes are fixed, but for the items, and for the slowest axes of the rows and the columns."""
    source, target = _without_items(pattern)
    for dimension in (_ROWS, _COLUMNS):
        if source[dimension][:1] == target[dimension][:1]:
            del source[dimension][:1], target[dimension][:1]
    return all(isinstance(axis.size, int) for dimension in source + target for axis in dimension)


def only_spreads_channels_over_frames(pattern: Rearrange) -> bool:
    """Whether it makes several frames of each, from equal runs of its channels in their order."""
    source, target = _without_items(pattern)
    moved = target[_FRAMES][len(source[_FRAMES]) :]
    expected_source = [target[_FRAMES][: len(source[_FRAMES])], moved + target[_CHANNELS], *target[_ROWS:]]
    return has_digits(pattern) and len(moved) > 0 and source == expected_source


def _places(side: _Side) -> dict[_Axis, tuple[int, int]]:
    """Returns each axis's dimension, and its step along that."""
    return {
        axis: (number, math.prod(int(faster.size) for faster in dimension[index + 1 :]))
        for number, dimension in enumerate(side)
        for index, axis in enumerate(dimension)
    }


def digits(pattern: Rearrange) -> list[Digit]:
    """Returns the axes that both sides have. Neighbours that stay together count as one, and channels come last."""
    source, target = _without_items(pattern)
    in_source, in_target = _places(source), _places(target)
    found: list[Digit] = []
    for dimension in (_FRAMES, _ROWS, _COLUMNS, _CHANNELS):
        for index, axis in enumerate(target[dimension]):
            if axis in in_source:
                size = int(axis.size) if index > 0 else 0
                digit = Digit(dimension, in_target[axis][1], size, *in_source[axis])
                if found and _continues(found[-1], digit):
                    digit = digit._replace(size=found.pop().size * size)
                found.append(digit)
    return found


def _continues(slower: Digit, faster: Digit) -> bool:
    next_place = faster._replace(divisor=faster.divisor * faster.size, step=faster.step * faster.size)
    return slower == next_place._replace(size=slower.size)


def averaged_places(pattern: Rearrange) -> tuple[tuple[int, ...], ...]:
    """Returns, for each element of one mean, its distance from the first along each dimension of the source."""
    source, target = _without_items(pattern)
    kept = _places(target)
    distances = [[0] for _ in source]
    for axis, (dimension, step) in _places(source).items():
        if axis not in kept:
            positions = range(int(axis.size))
            distances[dimension] = [start + position * step for start in distances[dimension] for position in positions]
    return tuple(product(*distances))
