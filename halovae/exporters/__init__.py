"""Turns a model into a bundle: traces it, lowers its layers to ONNX operators, and writes the stages."""
