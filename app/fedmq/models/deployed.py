"""A trained model as it is put to use: with the scaling of its inputs and outputs."""

import torch
from torch import Tensor, nn

from fedmq.models.registry import Factory
from fedmq_shared.errors import InputError
from fedmq_shared.schema import Schema
from fedmq_shared.tensors.packing import Tensors
from fedmq_shared.torch.building import build
from fedmq_shared.torch.nested import main_output
from fedmq_shared.torch.process import all_seeded
from fedmq_shared.torch.state import distinct_state, from_stored


class Misfit(InputError):
    """Stored tensors are not those of the model."""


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
        for sources in self.schema.fill_steps():
            scaled = torch.where(scaled.isnan(), scaled[..., torch.from_numpy(sources)], scaled)
        scaled = scaled.masked_fill(scaled.isnan(), 0)
        outputs = main_output(self.model(scaled))
        if self.schema.task == "anomaly":
            return (outputs.flatten(1) - scaled.flatten(1)).square().mean(1, keepdim=True)
        if self.schema.classes:
            return outputs[:, : len(self.schema.classes)]
        return outputs.reshape(-1, 1) * (self.schema.label_spread or 1.0) + self.schema.label_mean


def deploy(model: nn.Module, schema: Schema) -> Deployed:
    """The model with its scaling, once it has been tried on a batch."""
    deployed = Deployed(model, schema).eval()
    with torch.no_grad():  # it also turns lazy layers into plain ones, which ONNX can export
        deployed(torch.zeros(2, *schema.shape))
    return deployed


def restore(factory: Factory, tensors: Tensors) -> nn.Module:
    """A fresh model with stored weights, in evaluation mode."""
    with all_seeded(0):
        model = build(factory, 0)
    own = distinct_state(model)
    if odd := own.keys() ^ tensors.keys():
        raise Misfit(f"only one of them has the tensor {min(odd)!r}.")
    saved = {name: torch.from_numpy(values) for name, values in tensors.items()}
    state = model.state_dict()  # for its metadata, by which layers know the form of their state
    state.clear()
    state |= {n: from_stored(t, own[n]) for n, t in saved.items()}
    try:
        model.load_state_dict(state, strict=False)  # tied weights are stored under one name
    except RuntimeError as error:
        cause = str(error).splitlines()[1:2] or [str(error)]
        raise Misfit(cause[0].strip()) from None
    return model.eval()
