"""How much one program of a kernel takes on. It depends on channels and frames, and never on a frame's size."""

from halovae.bundle.operators import Epilogue, Matrix

WARPS = 8
SCORES_AT_ONCE = 2**26  # of attention within a frame

_ONE_LOAD_EACH = WARPS * 32 * 8  # 16-bit elements, if every thread loads 16 bytes


def power_of_two(count: int) -> int:
    """The least that is not below `count`."""
    return 1 << (count - 1).bit_length()


def rows_per_block(width: int, tensors: int) -> int:
    """Pixels or tokens of `width` lanes. A thread holds its share of all `tensors` in registers at once."""
    loads = 2 if tensors <= 3 and width > 16 else 1  # in narrow rows, each element may need an address of its own
    return max(loads * _ONE_LOAD_EACH // width, 1)


def used_columns(mix: Matrix) -> tuple[tuple[int, ...], Matrix]:
    """The columns that are not all zeros, and the matrix of those alone."""
    columns = tuple(index for index, column in enumerate(zip(*mix, strict=True)) if any(column))
    return columns, tuple(tuple(row[index] for index in columns) for row in mix)


def epilogue_block(operator: Epilogue) -> tuple[int, int, int]:
    """Pixels, groups and lanes per group. Without moments, all channels count as one group."""
    groups = operator.groups or 1
    group_lanes = power_of_two(operator.channels // groups)
    width = power_of_two(groups) * group_lanes
    return rows_per_block(width, len(used_columns(operator.mix)[0])), power_of_two(groups), group_lanes


def queries_at_once(keys: int) -> int:
    """A multiple of 8 where it can be, which keeps the blocks aligned for cuBLAS."""
    return max(SCORES_AT_ONCE // keys // 8 * 8, 1)
