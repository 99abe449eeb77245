"""A toy SeedVR2, and a short tour of halovae with it."""

from pathlib import Path

TOY = Path(__file__).with_name("toy.safetensors")
