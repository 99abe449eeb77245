"""What `halovae demo` shows: a toy SeedVR2, and the clips that it was trained on."""

from pathlib import Path

TOY = Path(__file__).with_name("toy.safetensors")
