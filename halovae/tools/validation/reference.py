"""The reference of a validation: the checkpoint's plain eager model, on the whole clip, in float32."""

import torch
from torch import Tensor

from halovae.bundle.folder import Bundle
from halovae.bundle.traits import PartName
from halovae.errors import CheckpointError, InputError
from halovae.models import Autoencoder, load_model
from halovae.models.checkpoints.readers import Source
from halovae.runtime.backends.torch.backend import full_precision


def load_reference(bundle: Bundle, checkpoint: Source | None) -> Autoencoder:
    origin = bundle.manifest.checkpoint
    if checkpoint is None:
        if origin.hub_id is None:
            raise InputError(f"{bundle.quoted} was exported from a local checkpoint; name it with --checkpoint")
        checkpoint = f"{origin.hub_id}@{origin.revision}"
    model = load_model(checkpoint, config=origin.overrides)
    fingerprint = model.fingerprint()
    if fingerprint != origin.sha256:
        raise CheckpointError(
            f"this is not the checkpoint that {bundle.quoted} was exported from: "
            f"its weights hash to {fingerprint[:12]}, not {origin.sha256[:12]}"
        )
    with torch.device("meta"):  # a copy, so that a caller's live model keeps its type and its device
        reference = type(model)(model.config)
    reference.load_state_dict({key: value.float() for key, value in model.state_dict().items()}, assign=True)
    return reference.requires_grad_(False)


def run_reference(model: Autoencoder, part: PartName, x: Tensor, device: torch.device) -> Tensor:
    try:
        with full_precision():
            return model.to(device).run(part, x.to(device)).cpu()
    except torch.OutOfMemoryError as error:
        raise InputError(
            f"the eager model does not fit on {device} at {tuple(x.shape[2:])}; lower --size or --frames"
        ) from error
