"""Pushes clips in pieces of random lengths, and forks them on the way."""

import random

import torch
from support import noise


def output_of(result):
    return result if result is None or isinstance(result, torch.Tensor) else result.moments


def push_with_forks(vae, part, x, seed, forks=2, **options):
    """Returns the input and the joined output of `x`, and of each fork, which goes on with other frames.

    The streams take turns in a random order, and a fork may be forked.
    """
    draw, length = random.Random(seed), x.shape[2]
    fork_at = sorted(draw.randrange(1, length) for _ in range(forks))
    branches, finished = [(vae.open_stream(part, **options), x, 0, [])], []
    while branches:
        stream, clip, done, outputs = branches.pop(draw.randrange(len(branches)))
        if fork_at and done >= fork_at[0]:
            other = noise(*x.shape, seed=len(fork_at)).to(x.dtype)
            other[:, :, :done] = clip[:, :, :done]
            branches.append((stream.fork(), other, done, list(outputs)))
            fork_at.pop(0)
        if done == length:
            outputs.append(output_of(stream.finish()))
            finished.append((clip, None if outputs[0] is None else torch.cat(outputs, dim=2).cpu()))
            continue
        end = min(done + draw.randrange(length // 2 + 2), length, *(at for at in fork_at if at > done))
        piece = clip[:, :, done:end].clone()
        outputs.append(output_of(stream.push(piece)))
        piece.fill_(torch.nan)  # the caller may reuse its tensor
        branches.append((stream, clip, end, outputs))
    assert len(finished) == forks + 1
    return finished
