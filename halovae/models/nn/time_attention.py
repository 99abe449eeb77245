"""Attention along time, in which each pixel reads only its own past."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from halovae.models.nn.layers import Causal, PixelAttention, State
from halovae.models.nn.ops import rearrange, traceable, widen


class TimeAttention(PixelAttention, Causal):
    """Lets each pixel attend to itself in this frame and in all earlier ones, and adds the result to its input.

    Each head's queries and keys are scaled to a length of one. `rate` is the frames that the layer gets for each latent
    frame after a clip's first. The state is all keys and values so far, so the model's traits must state
    `max_latent_frames`.
    """

    min_length = 1e-5  # a query or a key is divided by its length, or by this if that is shorter

    def __init__(self, channels: int, norm: nn.Module, head_width: int, rate: int) -> None:
        super().__init__(channels, norm)
        if channels % head_width:
            raise ValueError(f"attention's {channels} channels must be a multiple of its heads' width, {head_width}")
        self.head_width, self.rate = head_width, rate
        self.to_q.bias = self.to_k.bias = self.to_v.bias = None  # type: ignore[assignment]

    @traceable
    def forward(self, x: Tensor, past: State = None) -> tuple[Tensor, State]:
        tokens = rearrange(self.group_norm(x), "b c t h w -> b h w t c")
        queries = self._unit(self._heads(self.to_q(tokens)))
        state = {"keys": self._unit(self._heads(self.to_k(tokens))), "values": self._heads(self.to_v(tokens))}
        if past is not None:
            state = {name: torch.cat([past[name], own], dim=-2) for name, own in state.items()}

        scores = queries * self.head_width**-0.5 @ state["keys"].mT
        frames, frames_so_far = scores.shape[-2:]
        mask = scores.new_full((frames, frames_so_far), -torch.inf).triu(frames_so_far - frames + 1)
        mixed = rearrange((scores + mask).softmax(dim=-1) @ state["values"], "b h w n t d -> b h w t (n d)")
        return x + rearrange(self.to_out(mixed), "b h w t c -> b c t h w"), state

    def _heads(self, tokens: Tensor) -> Tensor:
        return rearrange(tokens, "b h w t (n d) -> b h w n t d", d=self.head_width)

    def _unit(self, heads: Tensor) -> Tensor:
        return functional.normalize(widen(heads), dim=-1, eps=self.min_length).to(heads.dtype)
