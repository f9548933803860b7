"""Training on onnxruntime and NumPy alone, with graphs that the aggregator sends."""
