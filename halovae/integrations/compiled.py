"""`halovae.compile`, which returns a module that runs a user's 2D module from a bundle."""

from typing import Any

import torch
from torch import Tensor, nn

from halovae._util.arguments import check_type
from halovae.errors import BackendError, CheckpointError, InputError, brief, is_out_of_memory, reporting_memory
from halovae.exporters.frontend.model import from_module, in_float32
from halovae.integrations.acceleration.checked import OriginalIsFaster, checked_vae
from halovae.integrations.acceleration.loading import AccelerationOptions
from halovae.integrations.hosted import HostedVAE
from halovae.integrations.modules import DropIn
from halovae.runtime.tensors import checked_floats


class CompiledModule(DropIn):
    """Takes (B, C, H, W) of any size whose sides are multiples of `multiple`. `vae` is the loaded bundle."""

    def __init__(self, hosted: HostedVAE, multiple: int) -> None:
        super().__init__(hosted)
        self.multiple = multiple

    def forward(self, x: Tensor) -> Tensor:
        channels = self.hosted.traits.latent_channels // self.multiple**2
        _check_frames("the input", x)
        if x.shape[1] != channels:
            raise InputError(f"this {self.hosted.traits.title} takes {channels} channels, found {x.shape[1]}")
        return self.run("decoder", _in_blocks(x, self.multiple))

    def close(self) -> None:
        """Frees the memory, and stops any ranks."""
        self.vae.close()


@reporting_memory()
def compile(
    module: nn.Module, example: Tensor, *, dtype: str | torch.dtype | None = None, **load_options: Any
) -> nn.Module:
    """Exports a 2D convolutional module unless it is in the cache, checks the result on `example`, and returns it.

    The module must take and return one (B, C, H, W). It stays as it is, and the result keeps the weights that it has
    now. `dtype` is as for `halovae.export`, but float32 by default on a CPU. The other options are `halovae.load`'s,
    and the device is by default the example's if that is a GPU.
    """
    check_type("module", module, nn.Module, "a torch module")
    _check_frames("`example`", example)
    if not example.isfinite().all():
        raise InputError("`example` holds NaN or infinity")
    if load_options.get("device") is None and example.device.type != "cpu":
        load_options["device"] = example.device
    max_size = load_options.pop("max_size", None)
    options = AccelerationOptions.checked(load_options, dtype, max_size=max_size)
    module = getattr(module, "_orig_mod", module)  # inside torch.compile's wrapper

    x = example.detach()[:1].to("cpu", torch.float32)
    expected = _result_of(module, x)
    model = from_module(module, x)
    sample = (_in_blocks(x, model.block_side).unsqueeze(2), expected.unsqueeze(2))
    try:
        hosted = checked_vae(model, options, {"decoder": sample})
    except OriginalIsFaster:
        raise BackendError(
            "on this GPU only halovae's torch backend is ready, and that is slower than the module itself; `halovae "
            'doctor` says what the others lack. To use it anyway, set `backend` to "torch"'
        ) from None
    compiled = CompiledModule(hosted, model.block_side)
    if example.device.type != "cpu":
        compiled.home = example.device
    return compiled


def _check_frames(name: str, x: Tensor) -> None:
    if checked_floats(name, x).ndim != 4 or 0 in x.shape:
        raise InputError(f"{name} must be (B, C, H, W) with no empty axis, found {tuple(x.shape)}")


def _in_blocks(x: Tensor, side: int) -> Tensor:
    rows, columns = x.shape[2:]
    if rows % side or columns % side:
        raise InputError(
            f"this module divides height and width by {side}, so they must be multiples of that; found "
            f"{rows}x{columns}. Pad or crop"
        )
    return x if side == 1 else torch.pixel_unshuffle(x, side)


def _result_of(module: nn.Module, x: Tensor) -> Tensor:
    try:
        return in_float32(module, lambda: module(x.clone()), keeps_modes=True)
    except Exception as error:  # the module is anybody's code
        if is_out_of_memory(error):
            raise
        raise CheckpointError(f"this {type(module).__name__} fails on `example`: {brief(error)}") from error
