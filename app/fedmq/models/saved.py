"""A trained model, built again from a run's or a client's folder."""

from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn

from fedmq.models.deployed import Deployed, Misfit, deploy, restore
from fedmq.models.forecast import FromLastValue, starts_from_last
from fedmq.models.registry import Factory, is_own_code, model_for
from fedmq_shared import model_files
from fedmq_shared.config.toml_files import read_toml
from fedmq_shared.errors import FedmqError, InputError
from fedmq_shared.model_files import GRAPH_FILE, SETTINGS_FILE, load_schema
from fedmq_shared.prediction.predictor import Predictor, from_graph
from fedmq_shared.schema import Schema
from fedmq_shared.tensors.packing import Array, Tensors
from fedmq_shared.torch.nested import main_output


def load_deployed(folder: Path, model: str | None) -> Deployed:
    """The model of a command-line run. The only code that it runs is the `model` given here."""
    return _deployed(folder, model_files.load_model(folder), model)


def _deployed(folder: Path, stored: model_files.StoredModel, model: str | None) -> Deployed:
    tensors, schema, _ = stored
    name = model or _known_model(folder)
    if name is None:
        return _from_graph(folder, tensors, schema)
    factory = model_for(name, schema)
    restored = _restore_from(folder, factory, tensors, "Check --model.")
    try:
        return deploy(restored, schema)
    except Exception as error:  # it is the user's code, and may raise anything
        raise InputError(
            f"The model does not take inputs of shape {schema.shape}: {error} Check --model."
        ) from error


def load_predictor(folder: Path, model: str | None) -> Predictor:
    """A folder's model: as its graph if it has one, so that every device gives the same digits."""
    stored = model_files.load_model(folder)
    if model is None and (folder / GRAPH_FILE).is_file():
        return from_graph(folder, stored)
    module = _deployed(folder, stored, model).model

    @torch.no_grad()
    def forward(inputs: Array) -> Array:
        pair = np.resize(inputs, (max(2, len(inputs)), *inputs.shape[1:]))  # for a `squeeze()`
        outputs: Array = main_output(module(torch.from_numpy(pair))).numpy()
        return outputs[: len(inputs)]

    return Predictor(stored.schema, forward, stored.round)


def add_graph(folder: Path, model: str | None) -> None:
    """Store the graph with which a folder predicts without PyTorch."""
    from fedmq.models.exporting.storing import checked_graph

    tensors, schema, _ = model_files.load_model(folder)
    if not (name := model or _known_model(folder)):
        load_deployed(folder, None)  # it has a sound graph already, or this says what to do
    elif graph := checked_graph(model_for(name, schema), schema, tensors):
        model_files.save_graph(folder, graph)
    else:
        raise InputError("This model runs only with PyTorch. Use `fedmq predict`.")


def load_model(folder: Path, factory: Factory | None) -> nn.Module:
    """The model of any run. Without a `factory` it must be built in or torchvision's."""
    tensors, _ = model_files.load_weights(folder)
    schema = load_schema(folder)
    if factory and schema and starts_from_last(schema):
        factory = partial(FromLastValue(schema).build, factory)
    if factory is None:
        name = _known_model(folder) if schema else None
        if schema is None or name is None:
            raise InputError(
                f"{folder} holds the weights of a model of your own, but not its code. "
                "Pass it as in fedmq.load(folder, fedmq.Task(MyNet))."
            )
        factory = model_for(name, schema)
    return _restore_from(folder, factory, tensors, "Pass the task that the run was trained with.")


def source_files(folder: Path, model: str | None) -> list[Path]:
    """The files that the run in `folder` was made from: its data, weights and model's code."""
    file = folder / SETTINGS_FILE
    stored = read_toml(file) if file.is_file() else {}
    names = [stored.get(key) for key in ("dataset", "validation", "weights")]
    names += [str(name).rpartition(":")[0] for name in (model, stored.get("model"))]
    paths = [Path(str(name)) for name in names if name]
    inside = (file for path in paths if path.is_dir() for file in path.rglob("*"))
    return paths + [file for file in inside if file.suffix not in (".onnx", ".safetensors")]


def _known_model(folder: Path) -> str | None:
    """The model's name, unless it names code: a folder may come from anyone."""
    name = str(read_toml(folder / SETTINGS_FILE).get("model"))
    return None if is_own_code(name) else name


def _from_graph(folder: Path, tensors: Tensors, schema: Schema) -> Deployed:
    from fedmq.models.exporting.stored_graph import StoredGraph

    file = folder / GRAPH_FILE
    fix = (
        "fedmq never runs code that a folder names. If you trust the model's code, "
        "name it yourself: --model file.py:factory."
    )
    if not file.is_file():
        raise InputError(f"{folder} holds the weights of its own model, but no graph of it. {fix}")
    try:
        return deploy(StoredGraph(file.read_bytes(), tensors), schema)
    except Exception as error:  # a damaged or forged graph can fail in any way
        cause = error if isinstance(error, FedmqError) else f"{error!r:.200}"
        raise InputError(f"Cannot use {file}: {cause}. {fix}") from None


def _restore_from(folder: Path, factory: Factory, tensors: Tensors, fix: str) -> nn.Module:
    try:
        return restore(factory, tensors)
    except Misfit as error:
        raise InputError(f"The model is not as in {folder}: {error} {fix}") from None
