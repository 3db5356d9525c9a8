"""InferenceSession, and the rest of what has the shape of onnxruntime's API."""
