"""Writes traced chunks as ONNX files and as the programs and stages of a manifest."""
