"""A trained model, built again from a run's or a client's folder."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

from fedmq.models.registry import find_model
from fedmq_shared import storage
from fedmq_shared.config.loading import read_toml
from fedmq_shared.errors import InputError
from fedmq_shared.model_files import MODEL_FILE, SETTINGS_FILE, load_schema
from fedmq_shared.schema import Schema
from fedmq_shared.tensors.packing import Tensors
from fedmq_shared.torch.building import build
from fedmq_shared.torch.nested import main_output
from fedmq_shared.torch.process import torch_seeded
from fedmq_shared.torch.state import distinct_state, from_stored


class Deployed(nn.Module):
    """A model with its scaling: raw inputs give logits, a label's value, or an anomaly score."""

    def __init__(self, model: nn.Module, schema: Schema) -> None:
        super().__init__()
        self.model = model.float()
        self.schema = schema
        mean, std = map(torch.from_numpy, schema.scaling())
        self.register_buffer("mean", mean)
        self.register_buffer("std", std)

    def forward(self, inputs: Tensor) -> Tensor:
        scaled = (inputs - self.get_buffer("mean")) / self.get_buffer("std")
        scaled = scaled.masked_fill(scaled.isnan(), 0)
        outputs = main_output(self.model(scaled))
        if self.schema.task == "anomaly":
            return (outputs.flatten(1) - scaled.flatten(1)).square().mean(1, keepdim=True)
        if self.schema.classes:
            return outputs[:, : len(self.schema.classes)]
        return outputs.reshape(-1, 1) * (self.schema.label_spread or 1.0) + self.schema.label_mean


def load_deployed(folder: Path, model: str | None) -> Deployed:
    """The model of a command-line run. `model` replaces the name in its settings."""
    tensors, schema = _read_weights(folder), load_schema(folder)
    if schema is None:
        raise InputError(
            f"{folder} was trained from Python, so only that program knows its model and data. "
            "Use fedmq.load(folder, task) there."
        )
    factory = find_model(model or _model_name(folder), schema.shape, schema.outputs)
    deployed = Deployed(_restore(factory, tensors, folder, "Check --model."), schema).eval()
    try:
        with torch.no_grad():  # it also turns lazy layers into plain ones, which ONNX can export
            deployed(torch.zeros(2, *schema.shape))
    except Exception as error:  # it is the user's code, and may raise anything
        raise InputError(
            f"The model does not take inputs of shape {schema.shape}: {error} Check --model."
        ) from error
    return deployed


def load_model(folder: Path, factory: Callable[[], nn.Module] | None) -> nn.Module:
    """The model of any run. Without a `factory` it must be built in or torchvision's."""
    tensors = _read_weights(folder)
    if factory is None:
        schema = load_schema(folder)
        # A folder may come from anyone, so code that it names is never imported.
        if schema is None or ":" in (name := _model_name(folder)):
            raise InputError(
                f"{folder} holds the weights of a model of your own, but not its code. "
                "Pass it as in fedmq.load(folder, fedmq.Task(MyNet))."
            )
        factory = find_model(name, schema.shape, schema.outputs)
    return _restore(factory, tensors, folder, "Pass the task that the run was trained with.")


def source_files(folder: Path, model: str | None) -> list[Path]:
    """The files that the run in `folder` was made from: its data, weights and model's code."""
    file = folder / SETTINGS_FILE
    stored = read_toml(file) if file.is_file() else {}
    names = [stored.get(key) for key in ("dataset", "validation", "weights")]
    names += [str(name).rpartition(":")[0] for name in (model, stored.get("model"))]
    paths = [Path(str(name)) for name in names if name]
    inside = (file for path in paths if path.is_dir() for file in path.rglob("*"))
    return paths + [file for file in inside if file.suffix not in (".onnx", ".safetensors")]


def _model_name(folder: Path) -> str:
    return str(read_toml(folder / SETTINGS_FILE).get("model"))


def _read_weights(folder: Path) -> Tensors:
    tensors = storage.read_tensors(folder / MODEL_FILE)
    if tensors is not None:
        return tensors
    if (folder / MODEL_FILE).exists():
        raise InputError(f"{folder / MODEL_FILE} is damaged. Resume the run to write it again.")
    raise InputError(
        f"{folder} holds no trained model. Name the --out folder of a run, "
        "or of a client with --final-model."
    )


def _restore(
    factory: Callable[[], nn.Module], tensors: Tensors, folder: Path, fix: str
) -> nn.Module:
    with torch_seeded(0):
        model = build(factory, 0)
    own = distinct_state(model)
    if odd := own.keys() ^ tensors.keys():
        raise InputError(f"Tensor {min(odd)!r} of the model is not as in {folder}. {fix}")
    saved = {name: torch.from_numpy(values) for name, values in tensors.items()}
    state = model.state_dict()  # for its metadata, by which layers know the form of their state
    state.clear()
    state |= {n: from_stored(t, own[n]) for n, t in saved.items()}
    try:
        model.load_state_dict(state, strict=False)  # tied weights are stored under one name
    except RuntimeError as error:
        cause = str(error).splitlines()[1:2] or [str(error)]
        raise InputError(f"The model is not as in {folder}: {cause[0].strip()} {fix}") from None
    return model.eval()
