"""PyTorch definitions of the VAEs. Tensors are (B, C, T, H, W); an image is a clip of one frame."""

from halovae.models.nn.autoencoder import Autoencoder
from halovae.models.registry import load_model

__all__ = ["Autoencoder", "load_model"]
