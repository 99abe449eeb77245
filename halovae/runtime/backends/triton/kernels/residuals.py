"""Reads an Epilogue's residual. That of a shortcut is read where it lies, by the pattern that would rearrange it."""

from functools import cache
from typing import Any

import triton
import triton.language as tl

from halovae.bundle.operators import Epilogue, Rearrange
from halovae.runtime.backends.triton import patterns
from halovae.runtime.backends.triton.compounds import ShortcutEpilogue
from halovae.runtime.backends.triton.kernels.copy import dense
from halovae.runtime.backends.triton.kernels.launching import Launch


@triton.jit
def load_residual(
    residual: tl.tensor,
    in_result: tl.tensor,  # the offsets of the block in the Epilogue's result
    place: tl.tuple,  # the same as its frame in one item, its channels, its rows and its columns
    size: tl.tuple,  # the residual's rows and columns
    valid: tl.tensor,
    SHORTCUT: tl.constexpr,  # (the residual's channels, the pattern's digits, its averaged places), or ()
) -> tl.tensor:
    if len(SHORTCUT) == 0:
        value = tl.load(residual + in_result, valid, 0.0).to(tl.float32)
    else:
        value = _gathered(residual, place, size, valid, SHORTCUT[0], SHORTCUT[1], SHORTCUT[2])
    return value


@triton.jit
def _gathered(
    source: tl.tensor,
    place: tl.tuple,
    size: tl.tuple,
    valid: tl.tensor,
    CHANNELS: tl.constexpr,
    DIGITS: tl.constexpr,  # each is a `patterns.Digit`
    AVERAGED: tl.constexpr,  # for each element of a mean, its distance from the first along the four dimensions
) -> tl.tensor:
    row_step = size[1].to(tl.int64) * CHANNELS
    item_step = size[0] * row_step
    steps = (tl.num_programs(1) * item_step, 1, row_step, CHANNELS)
    pointers = source + tl.program_id(1) * item_step
    for index in tl.static_range(len(DIGITS)):
        digit = place[DIGITS[index][0]]
        if DIGITS[index][1] > 1:
            digit //= DIGITS[index][1]
        if DIGITS[index][2] > 0:
            digit %= DIGITS[index][2]
        pointers += digit * (steps[DIGITS[index][3]] * DIGITS[index][4])

    total = tl.full(valid.shape, 0.0, tl.float32)
    for index in tl.static_range(len(AVERAGED)):
        distance = AVERAGED[index][0] * steps[0] + AVERAGED[index][2] * row_step
        distance += AVERAGED[index][3] * CHANNELS + AVERAGED[index][1]
        total += tl.load(tl.broadcast_to(pointers + distance, valid.shape), valid, 0.0).to(tl.float32)
    return total * (1 / len(AVERAGED))


def residual_arguments(operator: Epilogue | None, launch: Launch) -> dict[str, Any]:
    """Returns the arguments with which a kernel reads the residual, if there is one."""
    residual = dense(launch.inputs["residual"]) if "residual" in launch.inputs else None
    if residual is None or not isinstance(operator, ShortcutEpilogue):
        return {"residual": residual, "residual_rows": 0, "residual_columns": 0, "SHORTCUT": ()}
    _, channels, rows, columns = residual.shape
    shortcut = _shortcut_constants(operator.shortcut, channels)
    return {"residual": residual, "residual_rows": rows, "residual_columns": columns, "SHORTCUT": shortcut}


@cache
def _shortcut_constants(pattern: Rearrange, channels: int) -> tuple[Any, ...]:
    return channels, tuple(map(tuple, patterns.digits(pattern))), patterns.averaged_places(pattern)
