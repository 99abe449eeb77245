"""Plug-ins that make halovae the VAE of two serving stacks: SGLang and vLLM-Omni."""
