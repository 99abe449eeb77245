"""Defines the VAEs in PyTorch, on tensors of shape (B, C, T, H, W), and loads their checkpoints."""

from halovae.models.nn.autoencoder import Autoencoder
from halovae.models.registry import load_model

__all__ = ["Autoencoder", "load_model"]
