"""The two kinds of rewrite."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from halovae.exporters.lowerings.filters import OutputAndState, Site


@dataclass(frozen=True)
class FilterRewrite:
    """Another way to run a filter over frames, at the sites where it `applies`."""

    name: str
    applies: Callable[[Site], bool]
    lower: Callable[[Site], OutputAndState]


@dataclass(frozen=True)
class LayerRewrite:
    """Another lowering of a kind of layer, which applies to every call of its `forward`."""

    name: str
    forward: Callable[..., Any]
    lower: Callable[..., Any]
