"""Exports a task's training step as ONNX graphs, for devices that have no PyTorch."""

from fedmq_aggregator.graphs.errors import ExportError
from fedmq_aggregator.graphs.exporter import export_graphs

__all__ = ["ExportError", "export_graphs"]
