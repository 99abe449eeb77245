"""Folds a 2x upsample and the 3x3 convolution after it into one 2x2 convolution at the low resolution.

Input row i becomes the upsampled rows 2i and 2i + 1. So two output rows read the same two input rows:

    output row    reads upsampled rows       which come from input rows
    2i - 1        2i - 2, 2i - 1, 2i         i - 1, i - 1, i
    2i            2i - 1, 2i,     2i + 1     i - 1, i,     i

Columns do likewise, which makes four "phases" of the output, each a 2x2 filter over the padded input. One convolution
with four times the output channels computes them all. Interleaved, they cover the output and one line around it, which
the Epilogue cuts off. `nearest-fold` and `shuffle-fold` both build on this.
"""

from itertools import product

from torch import Tensor


def fold_upsample(weight: Tensor, expand: Tensor | None = None) -> Tensor:
    """Turns a filter (outputs, channels, 3, 3) on the upsampled frame into (4 * outputs, inputs, 2, 2) on the input.

    `expand` is (2, 2, channels, inputs): the matrix that makes each pixel of a 2x2 block from the input's pixel. If it
    is None, the four pixels are copies of that one.
    """
    outputs = weight.shape[0]
    inputs = weight.shape[1] if expand is None else expand.shape[-1]
    folded = weight.new_zeros(2, 2, outputs, inputs, 2, 2)
    for row_phase, column_phase in product(range(2), range(2)):
        for filter_row, filter_column in product(range(3), range(3)):
            input_row, row_in_block = divmod(row_phase + filter_row, 2)
            input_column, column_in_block = divmod(column_phase + filter_column, 2)
            matrix = weight[:, :, filter_row, filter_column]
            if expand is not None:
                matrix = matrix @ expand[row_in_block, column_in_block]
            folded[row_phase, column_phase, :, :, input_row, input_column] += matrix
    return folded.flatten(0, 2)
