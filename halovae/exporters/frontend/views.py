"""Follows the axes of the user's tensors through `view`, `permute` and the like.

A step's frames always have a batch, channels, rows and columns. A user's tensor is a view of them. An index along one
of its dimensions is a number of several digits, and each digit says where it moves in the frames. So reshaping and
permuting only shuffle digits. When a layer needs the frames in another order, one `rearrange` makes up for all of it.

The slowest digit of the batch, of the rows and of the columns has a symbolic size, and always stays the slowest. Bands
divide one of those, so whatever cannot be said in digits is refused.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple, TypeAlias

from halovae.exporters.frontend.sizes import Size, plain, quotient
from halovae.exporters.frontend.steps import FrameShape, Step, joined, some_channels
from halovae.models.nn import ops


class Axis(IntEnum):
    BATCH = 0
    CHANNELS = 1
    ROWS = 2
    COLUMNS = 3
    NONE = 4  # all positions of such a digit hold the same values


class Digit(NamedTuple):
    size: Size
    axis: Axis
    stride: int = 1  # along that axis

    @property
    def is_fixed(self) -> bool:
        return isinstance(self.size, int)


Dimension: TypeAlias = tuple[Digit, ...]  # from the slowest digit to the fastest


def size_of(digits: Iterable[Digit]) -> Size:
    return plain(math.prod(digit.size for digit in digits))


def is_fixed(dimension: Dimension) -> bool:
    return all(digit.is_fixed for digit in dimension)


def copies(count: int) -> Dimension:
    return (Digit(count, Axis.NONE, 0),) if count > 1 else ()


def channels(count: int) -> Dimension:
    """Returns a dimension for `View.of`, which works out its stride."""
    return (Digit(count, Axis.CHANNELS),) if count > 1 else ()


def axes_for(dimension: Dimension) -> list[Axis]:
    """Returns where each digit belongs: with the rows or the columns if it follows them, and else in the channels."""
    axes, current = [], Axis.CHANNELS
    for digit in dimension:
        if not digit.is_fixed:
            current = digit.axis
        axes.append(current)
        if current == Axis.BATCH:
            current = Axis.CHANNELS
    return axes


def _merged(digits: Iterable[Digit]) -> Dimension:
    merged: list[Digit] = []
    for digit in digits:
        if merged and digit.is_fixed and merged[-1][1:] == (digit.axis, digit.stride * digit.size):
            digit = digit._replace(size=merged.pop().size * digit.size)
        merged.append(digit)
    return tuple(merged)


def _in_order(dimensions: Sequence[Dimension], first: int | None) -> dict[Axis, list[tuple[int, int]]]:
    """Returns the digits of each axis of the frames, each as its dimension and its place in that."""
    by_axis: dict[Axis, list[tuple[int, int]]] = {axis: [] for axis in Axis}
    for index in sorted(range(len(dimensions)), key=lambda index: index != first):
        for place, axis in enumerate(axes_for(dimensions[index])):
            by_axis[axis].append((index, place))
    return by_axis


@dataclass(frozen=True, eq=False)
class View:
    step: Step
    dimensions: tuple[Dimension, ...]

    @classmethod
    def of(cls, step: Step, dimensions: Sequence[Dimension], first: int | None = None) -> "View":
        """Returns the view of frames that hold these dimensions in their order, or with one of them `first`."""
        digits = [list(dimension) for dimension in dimensions]
        for axis, places in _in_order(dimensions, first).items():
            stride = 1
            for index, place in reversed(places):
                digits[index][place] = Digit(digits[index][place].size, axis, stride)
                stride *= digits[index][place].size
        return cls(step, tuple(map(_merged, digits)))

    @classmethod
    def of_frames(cls, step: Step, batch: Size) -> "View":
        """Returns (B, C, H, W)."""
        sizes = zip((batch, *step.shape), Axis, strict=False)
        return cls(step, tuple((Digit(size, axis),) if size != 1 else () for size, axis in sizes))

    @property
    def shape(self) -> tuple[Size, ...]:
        return tuple(map(size_of, self.dimensions))

    @property
    def ndim(self) -> int:
        return len(self.dimensions)

    @property
    def has_lines(self) -> bool:
        """Whether it has rows and columns, and does not stand for whole frames."""
        return self.step.shape.rows != 1

    def then(self, function: object, **options: object) -> "View":
        """Applies a function to each element."""
        return replace(self, step=self.step.then(function, **options))  # type: ignore[arg-type]

    # These only shuffle digits.

    def permuted(self, order: Iterable[int]) -> "View":
        return replace(self, dimensions=tuple(self.dimensions[index] for index in order))

    def transposed(self, first: int = -2, second: int = -1) -> "View":
        order = list(range(self.ndim))
        order[first], order[second] = order[second], order[first]
        return self.permuted(order)

    def with_dimension(self, index: int, dimension: Dimension) -> "View":
        dimensions = list(self.dimensions)
        dimensions[index] = dimension
        return replace(self, dimensions=tuple(dimensions))

    def with_ndim(self, ndim: int) -> "View":
        return replace(self, dimensions=((),) * (ndim - self.ndim) + self.dimensions)

    def reshaped(self, shape: Sequence[Size]) -> "View":
        # Digits that were permuted may not divide as the new shape needs, and do once they are in order.
        result = self._reshaped(shape) or self.arranged()._reshaped(shape)
        if result is None:
            raise NotImplementedError(
                f"it reshapes {self.shape} to {tuple(shape)}, which cuts across the batch, the rows or the columns"
            )
        return result

    def _reshaped(self, shape: Sequence[Size]) -> "View | None":
        digits = list(_merged(digit for dimension in self.dimensions for digit in dimension))
        dimensions = []
        for size in shape:
            taken = []
            while size != 1:
                digit = digits.pop(0)
                if quotient(size, digit.size) is None:
                    faster = quotient(digit.size, size)
                    if not isinstance(faster, int):
                        return None
                    digits.insert(0, digit._replace(size=faster))
                    digit = Digit(size, digit.axis, digit.stride * faster)
                taken.append(digit)
                size = quotient(size, digit.size)
            dimensions.append(tuple(taken))
        return replace(self, dimensions=tuple(dimensions))

    # These make steps.

    def arranged(self, first: int | None = None) -> "View":
        """Returns the same tensor, with frames that hold its dimensions as `View.of` says."""
        digits = {
            (index, place): digit for index, each in enumerate(self.dimensions) for place, digit in enumerate(each)
        }
        wanted = _in_order(self.dimensions, first)
        by_stride = sorted(digits, key=lambda key: -digits[key].stride)
        found = {axis: [key for key in by_stride if digits[key].axis == axis] for axis in Axis}
        if found == wanted:
            return self
        names = {key: f"a{number}" for number, key in enumerate(by_stride) if digits[key].is_fixed}

        def spelled(by_axis: dict[Axis, list[tuple[int, int]]]) -> str:
            in_channels, in_rows, in_columns = (
                [names[key] for key in by_axis[axis] if key in names]
                for axis in (Axis.CHANNELS, Axis.ROWS, Axis.COLUMNS)
            )
            groups = (in_channels or ["1"], ["h", *in_rows], ["w", *in_columns])
            return "b ({}) t ({}) ({})".format(*map(" ".join, groups))

        sizes = (size_of(digits[key] for key in wanted[axis]) for axis in (Axis.CHANNELS, Axis.ROWS, Axis.COLUMNS))
        step = self.step.then(
            ops.repeat if found[Axis.NONE] else ops.rearrange,
            shape=FrameShape(*sizes),
            pattern=f"{spelled(found)} -> {spelled(wanted)}",
            **{name: digits[key].size for key, name in names.items()},
        )
        return View.of(step, self.dimensions, first)

    def as_frames(self) -> Step:
        """Returns the frames of a tensor that must be (B, C, H, W)."""
        axes = [set(axes_for(dimension)) for dimension in self.dimensions]
        lines = [{Axis.ROWS}, {Axis.COLUMNS}] if self.has_lines else [set(), set()]
        if self.ndim != 4 or axes[0] != {Axis.BATCH} or not is_fixed(self.dimensions[1]) or axes[2:] != lines:
            raise NotImplementedError(f"it needs a batch, channels, rows and columns in this order, found {self.shape}")
        return self.arranged().step

    def require_fixed(self, index: int, action: str) -> int:
        """Returns the size of a dimension that has nothing of the batch, the rows or the columns."""
        if not is_fixed(self.dimensions[index]):
            raise NotImplementedError(f"it {action} the batch, the rows or the columns, and not only the channels")
        return int(size_of(self.dimensions[index]))

    def narrowed(self, index: int, start: int, stop: int) -> "View":
        index %= self.ndim
        size = self.require_fixed(index, "cuts")
        if stop - start == size:
            return self
        if stop <= start:
            raise NotImplementedError("it makes an empty tensor")
        source = self.arranged(first=index).step
        each = source.shape.channels // size
        shape = source.shape._replace(channels=(stop - start) * each)
        step = source.then(some_channels, shape=shape, start=start * each, stop=stop * each)
        return View.of(step, self.with_dimension(index, channels(stop - start)).dimensions, first=index)


def outline(dimension: Dimension) -> Dimension:
    """Returns what two dimensions have in common if equal indices mean equal pixels, whatever their frames' order."""
    axes = axes_for(dimension)
    return _merged(Digit(digit.size, axis, 0) for digit, axis in zip(dimension, axes, strict=True))


def require_same_outline(first: Sequence[Dimension], second: Sequence[Dimension]) -> None:
    if list(map(outline, first)) != list(map(outline, second)):
        raise NotImplementedError("it combines tensors whose batches, rows or columns lie in different places")


def concatenated(parts: Sequence[View], index: int) -> View:
    index %= parts[0].ndim
    size = sum(part.require_fixed(index, "joins tensors along") for part in parts)
    for part in parts:
        require_same_outline(parts[0].with_dimension(index, ()).dimensions, part.with_dimension(index, ()).dimensions)
    first, *others = (part.arranged(first=index).step for part in parts)
    shape = first.shape._replace(channels=sum(step.shape.channels for step in (first, *others)))
    step = first.then(joined, *others, shape=shape) if others else first
    return View.of(step, parts[0].with_dimension(index, channels(size)).dimensions, first=index)
