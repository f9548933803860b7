"""Compares an exported model with PyTorch, on inputs near and far from the usual ones."""

from collections.abc import Callable, Iterator

import numpy as np
import torch

from fedmq.models.deployed import Deployed
from fedmq_aggregator.graphs import ExportError
from fedmq_shared.schema import Schema
from fedmq_shared.tensors.packing import Array

TOLERANCE = 1e-3  # as a share of the batch's largest output
_ROUNDING = 1e-6

_BATCHES = (  # the size, and the centre and spread in the data's standard deviations
    (2, 0, 1),
    (1, 0, 1),
    (17, 0, 1),
    (3, 0, 0.1),
    (5, 0, 10),
    (4, 3, 1),
    (2, -3, 1),
)


@torch.no_grad()
def compare(exported: Callable[[Array], Array], deployed: Deployed) -> None:
    """Raise `ExportError` unless `exported` gives what `deployed` does."""
    schema = deployed.schema
    is_regression = not schema.classes and schema.task != "anomaly"
    centre = schema.label_mean if is_regression else 0.0
    for inputs in _trial_inputs(schema):
        batch = f"a batch of {len(inputs)}"
        try:
            expected = deployed(torch.from_numpy(inputs)).numpy()
        except Exception as error:  # it is the user's code, and may raise anything
            if len(inputs) == 1:  # `squeeze()` drops the axis of such a batch
                continue
            raise ExportError(f"PyTorch fails on {batch}: {first_line(error)}") from error
        try:
            found = exported(inputs)
        except Exception as error:  # onnxruntime's errors share no narrower class
            raise ExportError(f"ONNX fails on {batch}: {first_line(error)}") from error
        if found.shape != expected.shape:
            raise ExportError(f"for {batch}, it gives shape {found.shape} and not {expected.shape}")
        scale = np.abs(expected - centre).max(initial=0, where=np.isfinite(expected))
        allowed = TOLERANCE * scale + _ROUNDING
        differs = ~np.isclose(found, expected, _ROUNDING, allowed, equal_nan=True)
        if differs.any():
            raise ExportError(
                f"for {batch}, ONNX gives {found[differs][0]:.7g} where PyTorch gives "
                f"{expected[differs][0]:.7g}, as when a model branches on its inputs or their "
                "number, or draws random numbers"
            )


def first_line(error: BaseException) -> str:
    return (str(error).strip().partition("\n")[0] or repr(error))[:300].rstrip(".")


def _trial_inputs(schema: Schema) -> Iterator[Array]:
    rng = np.random.default_rng(0)
    mean, std = schema.scaling()
    for size, centre, spread in _BATCHES:
        scaled = rng.normal(centre, spread, (size, *schema.shape))
        inputs = (mean + std * scaled).astype(np.float32)
        yield inputs
    inputs.flat[0] = np.nan  # a missing reading
    yield inputs
