"""The ways to run one stage: TensorRT, Triton, ONNX Runtime and PyTorch."""
