"""`export --standalone`: plain ONNX files for a runtime of one's own.

`run.py` and `commands.py` are copied beside the graphs, so they import nothing of halovae.
"""
