"""The adapter for ONNX graphs. Only `settings` can be imported without onnx and onnxruntime."""
