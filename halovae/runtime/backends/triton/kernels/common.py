"""The functions that several kernels call."""

import triton
import triton.language as tl


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x * _sigmoid(x)


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    """Computes it by `exp2` and `rsqrt`, which are one instruction each. `exp` and a division take several."""
    root = tl.rsqrt(1.0 + tl.exp2(x * -1.4426950408889634))  # the logarithm of e
    return root * root


@triton.jit
def activated(x: tl.tensor, ACTIVATION: tl.constexpr, SLOPE: tl.constexpr) -> tl.tensor:
    """Applies one of a Prologue's activations, and leaves NaN as it is."""
    if ACTIVATION == "silu":
        x = silu(x)
    if ACTIVATION == "relu":
        x = tl.where(x < 0, 0.0, x)
    if ACTIVATION == "leaky-relu":
        x = tl.where(x < 0, x * SLOPE, x)
    if ACTIVATION == "gelu":
        x = 0.5 * x * (1.0 + tl.erf(x * 0.5**0.5))
    if ACTIVATION == "gelu-tanh":
        x = 0.5 * x * (1.0 + _tanh(0.7978845608028654 * (x + 0.044715 * x * x * x)))  # the root of 2 / pi
    if ACTIVATION == "tanh":
        x = _tanh(x)
    if ACTIVATION == "sigmoid":
        x = _sigmoid(x)
    return x


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    return 1.0 - 2.0 / (1.0 + tl.exp(2.0 * x))


@triton.jit
def clamp(x: tl.tensor, low: tl.constexpr, high: tl.constexpr) -> tl.tensor:
    """Limits `x` to a range, and leaves NaN as it is."""
    return tl.where(x < low, low, tl.where(x > high, high, x))


@triton.jit
def either(condition: tl.tensor, pointer: tl.tensor, other: tl.tensor, ALIGNED: tl.constexpr) -> tl.tensor:
    """tl.where for pointers into two tensors. For AMD, Triton 3.6 can compile that only as a choice of integers."""
    result = tl.where(condition, pointer.to(tl.int64), other.to(tl.int64)).to(pointer.dtype)
    if ALIGNED:  # the compiler forgets that, and Triton 3.6 would drop the caller's hint
        result = tl.multiple_of(result, 16)
    return result


@triton.jit
def chosen(pointers: tl.tuple, index: tl.tensor) -> tl.tensor:
    """Returns one of some aligned pointers, by an index that is known only at run time."""
    pointer = pointers[0]
    for other in tl.static_range(1, len(pointers)):
        pointer = either(index == other, pointers[other], pointer, ALIGNED=True)
    return pointer


@triton.jit
def weighted_sum(terms: tl.tuple, MIX: tl.constexpr, ROW: tl.constexpr) -> tl.tensor:
    """Sums blocks in float32, weighted by one row of a matrix. The terms with a weight of 0 are not compiled."""
    weighted: tl.tuple = ()
    for column in tl.static_range(len(terms)):
        if MIX[ROW][column] == 1:
            weighted += (terms[column].to(tl.float32),)
        elif MIX[ROW][column] != 0:
            weighted += (MIX[ROW][column] * terms[column].to(tl.float32),)
    # A sum that started from 0.0 would cost one more addition, which the compiler must keep for the sake of -0.0.
    total = weighted[0] if len(weighted) > 0 else tl.full(terms[0].shape, 0.0, tl.float32)
    for index in tl.static_range(1, len(weighted)):
        total += weighted[index]
    return total
