"""The backends' names. The command line lists them in its help, so this module imports nothing."""

TENSORRT_MODULES = {"tensorrt": "tensorrt", "tensorrt-rtx": "tensorrt_rtx"}  # the Python module of each
BACKEND_NAMES = (*TENSORRT_MODULES, "triton", "onnxruntime", "torch")
