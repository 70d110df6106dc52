"""A tracer for the usual operators, which writes each as ONNX while the decoder runs once on real tensors.

It costs about one forward pass. Whatever it does not know for certain, it leaves to torch's exporter.
"""
