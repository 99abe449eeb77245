"""What the drop-ins of both stacks have in common."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import closing
from typing import Any, ClassVar, Self, TypeAlias

import torch
from torch import Tensor, nn

from halovae.bundle.traits import PartName
from halovae.integrations.hosted import HostedVAE
from halovae.integrations.modules import AbsentLayer, DropIn
from halovae.runtime.pushing import PushStream

Probes: TypeAlias = Mapping[PartName, Mapping[str, Callable[[Any, Tensor], Any]]]
FramesHook: TypeAlias = Callable[[Tensor], object]


class StackVAE(DropIn):
    """Has the settings of the stack's own VAE, the stock, and none of its layers. Results have their input's type."""

    # Ways to get a part's result from the stock, each under the member that it needs. Only the first must be there.
    probes: ClassVar[Probes]

    def __init__(self, hosted: Mapping[PartName, HostedVAE], stock: Any, keeps_buffers: bool) -> None:
        """`hosted` has each part of the stock. They are two VAEs if the parts run on different ranks."""
        super().__init__(hosted.get("decoder") or hosted["encoder"])
        encoder = hosted.get("encoder", self.hosted)
        self.encoding = None if encoder is self.hosted else DropIn(encoder)
        for drop_in in self._drop_ins():
            drop_in.keeps_buffers = keeps_buffers
        for name, value in vars(stock).items():
            if name not in vars(self) and not callable(value):  # a function would be bound to the stock
                vars(self)[name] = value
        for name, _ in stock.named_children():
            self.add_module(name, AbsentLayer())
        weight = next(stock.parameters())
        self.appear_as(weight.device, weight.dtype)

    @classmethod
    def calls(cls) -> list[str]:
        """Returns the names of the stock's public methods that this class takes over."""
        methods = inspect.getmembers(cls, inspect.isfunction)
        return [name for name, _ in methods if not name.startswith("_") and not hasattr(StackVAE, name)]

    def run(self, part: PartName, x: Tensor, timesteps: Tensor | None = None) -> Tensor:
        if part == "encoder" and self.encoding is not None:
            return self.encoding.run(part, x, timesteps)
        return super().run(part, x, timesteps)

    def open_stream(self, part: PartName, x: Tensor) -> PushStream[Any]:
        """Returns a stream for a clip that starts with `x`. Its results are on that device."""
        drop_in = self.encoding if part == "encoder" and self.encoding is not None else self
        return drop_in.hosted.open_stream(part, x.shape[-2:], x.device)

    def decode_in_pieces(self, z: Tensor, on_frames: FramesHook) -> None:
        """Hands out the frames as they are made. An error of `on_frames` waits for the end, as the other ranks need."""
        failure: Exception | None = None
        vae = self.hosted.vae_for("decoder", z.shape[-2:])
        try:
            with closing(vae.decode_stream([z], device=z.device, length=z.shape[2])) as pieces:
                for frames in pieces:
                    try:
                        if failure is None:
                            on_frames(frames.to(z.dtype))
                    except Exception as error:
                        failure = error
        finally:
            self.give_back()
        if failure is not None:
            raise failure

    def give_back(self) -> None:
        """Leaves the device's memory to the diffusion model, once a stream has ended."""
        for drop_in in self._drop_ins():
            drop_in.release_after_a_call()

    def _drop_ins(self) -> list[DropIn]:
        return [self] if self.encoding is None else [self, self.encoding]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        for drop_in in self._drop_ins():
            drop_in.result_dtype = None  # SGLang undoes a cast without telling the module
        return self


def passing_for(drop_in: type[StackVAE], stock: type[nn.Module]) -> type[StackVAE]:
    """Returns a subclass of both that has the stock's name, since the stacks branch on their classes."""
    return type(stock.__name__, (drop_in, stock), {"__module__": drop_in.__module__})


def pieces_of(decode: Callable[[FramesHook], object]) -> Tensor:
    """Returns the frames that a decode hands to its callback, as one clip. It is empty if there are none."""
    pieces: list[Tensor] = []
    decode(pieces.append)
    return torch.cat(pieces, dim=2) if pieces else torch.empty(0)
