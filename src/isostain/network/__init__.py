"""The shipped ONNX networks, their inference sessions, and their training."""
