"""Writes a trained model as safetensors or ONNX, with its schema in the metadata."""

import io
import logging
import warnings
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

import onnxruntime
import safetensors.torch
import torch
from onnx import ModelProto
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from fedmq.models.deployed import Deployed
from fedmq.models.exporting.comparison import compare, first_line
from fedmq.models.exporting.standalone import standalone
from fedmq.models.exporting.stored_graph import StoredGraph
from fedmq_aggregator.graphs import ExportError
from fedmq_shared.errors import InputError
from fedmq_shared.storage.durable import replacing
from fedmq_shared.torch.state import storable


def export(deployed: Deployed, file: Path, *, onnx: bool) -> None:
    """Write the model to `file`: as ONNX with its scaling, or else as a bare `state_dict`."""
    if file.is_dir() or not file.parent.is_dir():
        raise InputError(f"Cannot write {file}. Give --out a file in a folder that exists.")
    metadata = {"fedmq": deployed.schema.model_dump_json()}
    try:
        content = (_as_onnx if onnx else _as_safetensors)(deployed, metadata)
    except ExportError as error:
        raise InputError(f"ONNX cannot express this model: {error}. Use safetensors.") from None
    with replacing(file) as stream:
        stream.write(content)


def _as_safetensors(deployed: Deployed, metadata: dict[str, str]) -> bytes:
    if isinstance(deployed.model, StoredGraph):
        state = {name: torch.from_numpy(v) for name, v in deployed.model.tensors.items()}
    else:
        state = deployed.model.state_dict()
    # Cloned, since tied weights may not share memory in the file.
    cloned = {name: storable(tensor).clone().contiguous() for name, tensor in state.items()}
    return safetensors.torch.save(cloned, metadata)


def _as_onnx(deployed: Deployed, metadata: dict[str, str]) -> bytes:
    if isinstance(deployed.model, StoredGraph):
        proto = standalone(deployed.model, deployed.schema)
    else:
        proto = _exported_by_torch(deployed)
    for key, value in metadata.items():
        proto.metadata_props.add(key=key, value=value)
    try:
        content = bytes(proto.SerializeToString())
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # errors are raised, so they need not be logged too
        session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
    except Exception as error:  # onnxruntime's errors share no narrower class
        raise ExportError(f"onnxruntime cannot load it: {first_line(error)}") from error
    compare(lambda inputs: session.run(None, {"inputs": inputs})[0], deployed)
    return content


def _exported_by_torch(deployed: Deployed) -> ModelProto:
    try:
        import onnxscript  # noqa: F401
    except ImportError:
        raise InputError("ONNX export needs the onnx extra: pip install '.[onnx]'.") from None
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    inputs, unread = (torch.zeros(2, *deployed.schema.shape),), io.StringIO()
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            redirect_stdout(unread),
            redirect_stderr(unread),
        ):
            _refuse_branches(deployed, inputs)
            program = torch.onnx.export(
                deployed,
                inputs,
                input_names=["inputs"],
                output_names=["outputs"],
                dynamic_shapes=[{0: "batch"}],
                dynamo=True,
            )
    except torch.onnx.OnnxExporterError as error:
        raise ExportError(first_line(error.__cause__ or error)) from error
    assert program
    proto: ModelProto = program.model_proto
    _strip_debug_notes(proto)
    return proto


def _refuse_branches(deployed: Deployed, inputs: tuple[torch.Tensor]) -> None:
    """The ONNX exporter of PyTorch 2.7 and 2.8 would keep only the branch that it saw taken.

    Trial inputs cannot be relied on to take the other.
    """
    try:
        torch.export.export(deployed, inputs, strict=False)
    except GuardOnDataDependentSymNode as error:
        raise ExportError("it branches on a tensor's values") from error
    except Exception:  # the ONNX exporter has other ways to try, and names the cause if all fail
        return


def _strip_debug_notes(message: Any) -> None:
    """Remove the exporter's notes at every depth. Their stack traces hold this machine's paths."""
    for field, value in message.ListFields():
        if field.name in ("metadata_props", "doc_string"):
            message.ClearField(field.name)
        elif field.message_type:
            for part in [value] if hasattr(value, "ListFields") else value:
                _strip_debug_notes(part)
