"""Finds the work that an operator repeats along time. It needs no Triton.

A chunk of 16 frames is four blocks of F(4,3). A kernel holds one block in its registers and loops over the blocks, so
it is compiled once for chunks of every length.
"""

import math
from functools import cache

import numpy as np
from msgspec import structs

from halovae.bundle.operators import Epilogue, Matrix, Prologue

_MOST_LEADING_FRAMES = 2  # a filter has at most three taps


@cache
def most_repeats(*operators: Prologue | Epilogue) -> int:
    """Returns the most times that all of these operators repeat within a chunk."""
    return math.gcd(*(_most_repeats(operator) for operator in operators))


def _most_repeats(operator: Prologue | Epilogue) -> int:
    if isinstance(operator, Epilogue):
        counts = _common_divisors(len(operator.mix), *operator.frames)
        return max(count for count in counts if _epilogue_repeats(operator, count))
    if not operator.operands:
        return 1  # it reads only the frames that it keeps
    counts = _common_divisors(operator.frames, *(frames for frames, _ in operator.operands))
    return max(count for count in counts if _prologue_repeats(operator, count))


def _common_divisors(*numbers: int) -> list[int]:
    greatest = math.gcd(*numbers)
    return [divisor for divisor in range(1, greatest + 1) if greatest % divisor == 0]


def past_frames(operator: Prologue) -> int:
    any_row = (operator.mix + operator.history)[0]
    return len(any_row) - operator.frames


@cache
def with_leading_frames_as_past(operator: Prologue) -> Prologue:
    """Returns a Prologue that counts some frames at the start of `x` as its past, if that lets it repeat.

    In a delay line, `x` starts with the frames before the chunk's own.
    """
    if past_frames(operator) > 0 or operator.history:
        return operator
    leads = range(min(operator.frames, _MOST_LEADING_FRAMES + 1))
    return max((structs.replace(operator, frames=operator.frames - lead) for lead in leads), key=most_repeats)


@cache
def one_prologue_repeat(operator: Prologue, repeats: int) -> Prologue:
    """Returns the Prologue of one repeat. Its past is the frames just before it, and the last one keeps the history."""
    frames = operator.frames // repeats
    window = past_frames(operator) + frames
    first_rows = [rows[0, :, :window] for rows in _rows_by_operand(operator, repeats)]
    return structs.replace(
        operator,
        frames=frames,
        operands=tuple((count // repeats, taps) for count, taps in operator.operands),
        mix=tuple(row for rows in first_rows for row in _as_matrix(rows)),
        history=tuple(row[-window:] for row in operator.history),
    )


def _prologue_repeats(operator: Prologue, repeats: int) -> bool:
    frames = operator.frames // repeats
    window = past_frames(operator) + frames
    for rows in _rows_by_operand(operator, repeats):
        expected = np.zeros_like(rows)
        for repeat in range(repeats):
            start = repeat * frames
            expected[repeat, :, start : start + window] = rows[0, :, :window]
        if not np.array_equal(rows, expected):
            return False
    return not any(any(row[:-window]) for row in operator.history)


def _rows_by_operand(operator: Prologue, repeats: int) -> list[np.ndarray]:
    """Returns each operand's part of the mix, as (repeats, rows of one repeat, sources)."""
    by_operand, start = [], 0
    for frames, taps in operator.operands:
        rows = np.array(operator.mix[start : start + frames * taps])
        by_operand.append(rows.reshape(repeats, -1, rows.shape[1]))
        start += frames * taps
    return by_operand


@cache
def one_epilogue_repeat(operator: Epilogue, repeats: int) -> Epilogue:
    """Returns the Epilogue of one repeat. All products of an Epilogue that repeats have the same number of parts."""
    if repeats == 1:
        return operator
    first_columns = [columns[0, :, 0] for columns in _columns_by_product(operator, repeats)]
    frames = tuple(count // repeats for count in operator.frames)
    return structs.replace(operator, frames=frames, mix=_as_matrix(np.concatenate(first_columns, axis=1)))


def _epilogue_repeats(operator: Epilogue, repeats: int) -> bool:
    if repeats == 1:
        return True
    has_one_part_each = len(operator.mix[0]) == sum(operator.frames)
    if len(operator.frames) > 1 and not has_one_part_each:
        return False  # the operator does not tell how its columns are shared among the products
    for columns in _columns_by_product(operator, repeats):
        expected = np.zeros_like(columns)
        for repeat in range(repeats):
            expected[repeat, :, repeat] = columns[0, :, 0]
        if not np.array_equal(columns, expected):
            return False
    return True


def _columns_by_product(operator: Epilogue, repeats: int) -> list[np.ndarray]:
    """Returns each product's part of the mix, as (repeats, rows of one repeat, repeats, columns of one repeat)."""
    mix = np.array(operator.mix)
    parts_per_frame = mix.shape[1] // sum(operator.frames)
    ends = np.cumsum(operator.frames) * parts_per_frame
    return [columns.reshape(repeats, len(mix) // repeats, repeats, -1) for columns in np.split(mix, ends[:-1], axis=1)]


def _as_matrix(rows: np.ndarray) -> Matrix:
    return tuple(tuple(row) for row in rows.tolist())
