"""Reads a ShortcutEpilogue's residual where it lies, by the pattern that would rearrange it."""

from functools import cache
from typing import Any

import triton
import triton.language as tl

from halovae.bundle.operators import Epilogue, Rearrange
from halovae.runtime.backends.triton import patterns
from halovae.runtime.backends.triton.compounds import ShortcutEpilogue
from halovae.runtime.backends.triton.kernels.copy import dense
from halovae.runtime.backends.triton.kernels.launching import Launch

_NO_SHORTCUT: dict[str, Any] = {"SHORTCUT_CHANNELS": 0, "DIGITS": (), "AVERAGED": ()}


@triton.jit
def load_shortcut(
    source: tl.tensor,
    place: tl.tuple,  # of a block of the Epilogue's result: its frame in one item, its channels, rows and columns
    size: tl.tuple,  # the source's rows and columns
    valid: tl.tensor,
    CHANNELS: tl.constexpr,  # the source's
    DIGITS: tl.constexpr,  # each is a `patterns.Digit`
    AVERAGED: tl.constexpr,  # as `patterns.averaged_places` gives them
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
    """Returns the arguments with which a kernel reads a residual. At most one of its two tensors is given."""
    residual = dense(launch.inputs["residual"]) if "residual" in launch.inputs else None
    if residual is None or not isinstance(operator, ShortcutEpilogue):
        return {"residual": residual, "shortcut": None, "shortcut_rows": 0, "shortcut_columns": 0, **_NO_SHORTCUT}
    _, channels, rows, columns = residual.shape
    constants = _shortcut_constants(operator.shortcut, channels)
    return {"residual": None, "shortcut": residual, "shortcut_rows": rows, "shortcut_columns": columns, **constants}


@cache
def _shortcut_constants(pattern: Rearrange, channels: int) -> dict[str, Any]:
    digits = tuple(map(tuple, patterns.digits(pattern)))
    return {"SHORTCUT_CHANNELS": channels, "DIGITS": digits, "AVERAGED": patterns.averaged_places(pattern)}
