"""From a PyTorch decoder to an ONNX file."""
