"""Makes any model forecast a change from the last value, so that it starts as good as that."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from fedmq_shared.schema import Schema, places_in
from fedmq_shared.torch.nested import main_output


def starts_from_last(schema: Schema) -> bool:
    return schema.change is not None and not schema.classes and schema.task == "supervised"


class FromLastValue:
    """Hooks around a model, which leave its layers and their names as they are.

    The model sees the label's past as steps and a last value, and gives a change. All changes are
    in units of the usual one, since those of a running total are tiny beside the total.
    """

    def __init__(self, schema: Schema) -> None:
        self._place = places_in([schema.label], schema.columns)[0] or 0
        mean, std = (float(part.ravel()[self._place]) for part in schema.scaling())
        label_std = schema.label_spread or 1.0
        self._gain, self._offset = std / label_std, (mean - schema.label_mean) / label_std
        self._unit = (schema.change or label_std) / label_std

    def build(self, factory: Callable[[], nn.Module]) -> nn.Module:
        model = factory()
        if isinstance(model, nn.Module):
            *_, head = model.modules()
            if isinstance(head, nn.Linear) and head.out_features == 1:
                for parameter in head.parameters():
                    nn.init.zeros_(parameter)
            model.register_forward_pre_hook(self._as_steps)
            model.register_forward_hook(self._added_to_last)
        return model

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return ((outputs.reshape(labels.shape) - labels) / self._unit).square().mean()

    def _as_steps(self, _: nn.Module, given: tuple[Tensor]) -> Tensor:
        (inputs,), at = given, self._place
        if inputs.dim() < 3 or inputs.shape[2] < 2:
            return inputs
        past = inputs[:, at : at + 1]
        steps = (past[..., 1:] - past[..., :-1]) * (self._gain / self._unit)
        own = torch.cat([steps, past[..., -1:]], 2)
        return torch.cat([inputs[:, :at], own, inputs[:, at + 1 :]], 1)

    def _added_to_last(self, _: nn.Module, given: tuple[Tensor], outputs: Tensor) -> Tensor:
        last = given[0][:, self._place].reshape(len(given[0]), -1)[:, -1:]
        return last * self._gain + self._offset + main_output(outputs).reshape(-1, 1) * self._unit
