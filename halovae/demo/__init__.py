"""What `halovae demo` shows: a toy SeedVR2, the clips that it was trained on, and a picture of the result."""

from pathlib import Path

TOY = Path(__file__).with_name("toy.safetensors")
