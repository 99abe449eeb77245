"""The operators that this backend makes of several of a graph's, as it loads them. It needs no Triton."""

from halovae.bundle.operators import Epilogue, Operator, Prologue, Rearrange


class TiledFilter(Operator, frozen=True):
    """A Prologue, its 3x3 convolutions and their Epilogue, by Winograd's F(4x4, 3x3) in space.

    The Prologue's inputs, filter0, scale0, [filter1, ...], [bias], [residual]  ->  [history], y, [y_moments]

    Each filter and its scale are what `tiled_weights` makes of one convolution's weights.
    """

    prologue: Prologue
    epilogue: Epilogue
    pads: tuple[int, int]  # the rows and the columns of zeros that the convolutions add on each side


class ShortcutEpilogue(Epilogue, frozen=True, kw_only=True):
    """A Rearrange, and the Epilogue whose residual it makes. `residual` is the Rearrange's input."""

    shortcut: Rearrange


class EpilogueEdges(Operator, frozen=True):
    """An Epilogue on just the two outermost lines of a band, which are all that its neighbours need.

    The Epilogue's inputs  ->  y
    """

    epilogue: Epilogue
    axis: int  # that bands divide


class EpilogueAndPrologue(Operator, frozen=True):
    """An Epilogue, and the Prologue that reads its result. `x` is that result, and is written only if it is given.

    The inputs of both  ->  the Prologue's outputs
    """

    epilogue: Epilogue
    prologue: Prologue
