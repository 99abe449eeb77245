"""cuDNN is asked to time its algorithms call by call, and the host program's settings stay as they are."""

from unittest import mock

import pytest
import torch
from support import noise
from torch.nn import functional

from halovae.runtime.backends.torch.operators import timed_conv


@pytest.mark.parametrize("deterministic", [False, True])
def test_it_times_unless_the_host_wants_determinism(monkeypatch, deterministic):
    convolution = mock.Mock(side_effect=torch._convolution)
    monkeypatch.setattr(torch, "_convolution", convolution)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", deterministic)
    x, filters = noise(2, 4, 7, 6), noise(6, 2, 3, 3)
    result = timed_conv(x, filters, None, stride=(2, 1), padding=(0, 1), groups=2)
    assert torch.equal(result, functional.conv2d(x, filters, None, stride=(2, 1), padding=(0, 1), groups=2))
    assert convolution.call_args.kwargs["benchmark"] != deterministic
    assert not torch.backends.cudnn.benchmark
