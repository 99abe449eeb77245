"""The fused operators' bodies in standard ONNX operators, and what a graph costs."""
