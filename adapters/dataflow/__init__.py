"""Rules that find a decoder's parts from the flow of values alone, in a torch trace or an ONNX graph."""
