"""The graphs that the aggregator makes and a device without PyTorch runs: format and limits."""

import os

# Unless this is set before it is imported, onnxruntime reports its use to its maker.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
