"""Keeps ONNX Runtime from reporting to its maker. `hub.py` does the same for the hub's client."""

import os


def switch_off_onnxruntime_telemetry() -> bool:
    """Takes effect as ONNX Runtime is imported. Returns False if the user has asked for telemetry."""
    return os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1") == "1"
