"""ONNX Runtime, 1.24 and later."""
