"""Native OpenVINO, for ONNX and IR models."""
