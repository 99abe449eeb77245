"""Switches off the settings with which torch trades precision for speed. They belong to the whole process.

torch has an old and a new interface for TF32. Reading the old one raises while the two disagree, so both are set.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from halovae._util.overrides import attribute_set, shared_by_threads

_backends: Any = torch.backends  # its settings have no type annotations
_TRUE_FLOAT32 = ("ieee", "none")


@contextmanager
def full_precision() -> Iterator[None]:
    """Makes convolutions and matrix products compute in true float32."""
    with exact_products(), _exact_convolutions():
        yield


@shared_by_threads
@contextmanager
def exact_products() -> Iterator[None]:
    """Makes matrix products sum in float32, from unrounded operands. With torch's defaults, it changes nothing."""
    settings = (_backends.cuda.matmul, _backends.mkldnn.matmul)
    with ExitStack() as undo:
        if _backends.cuda.matmul.allow_fp16_accumulation:
            undo.enter_context(attribute_set(_backends.cuda.matmul, "allow_fp16_accumulation", False))
        if any(setting.fp32_precision not in _TRUE_FLOAT32 for setting in settings):
            _restore_at_the_end(settings, undo)
            with suppress(RuntimeError):  # the host uses only the new interface
                undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")  # it sets the new interface too
        yield


@shared_by_threads
@contextmanager
def _exact_convolutions() -> Iterator[None]:
    """Stops cuDNN from rounding float32 operands to ten bits (TF32), which it does by default."""
    settings = (_backends.cudnn.conv, _backends.cudnn.rnn)
    with ExitStack() as undo:
        if _backends.cudnn.conv.fp32_precision not in _TRUE_FLOAT32:
            _restore_at_the_end(settings, undo)
            with suppress(RuntimeError):  # the host uses only the new interface
                undo.enter_context(attribute_set(_backends.cudnn, "allow_tf32", False))
            for setting in settings:
                setting.fp32_precision = "ieee"
        yield


def _restore_at_the_end(settings: tuple[Any, ...], undo: ExitStack) -> None:
    for setting in settings:
        undo.callback(setattr, setting, "fp32_precision", setting.fp32_precision)
