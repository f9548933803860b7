"""Makes the graph with which a folder predicts, and checks it against PyTorch."""

import logging

import numpy as np
import torch

from fedmq.models.deployed import Deployed, deploy, restore
from fedmq.models.exporting.comparison import compare, first_line
from fedmq.models.exporting.stored_graph import StoredGraph, graph_of
from fedmq.models.registry import Factory
from fedmq_shared.schema import Schema
from fedmq_shared.tensors.packing import Tensors
from fedmq_shared.torch.process import all_seeded

log = logging.getLogger("fedmq")

_NUDGE = 0.01


def checked_graph(factory: Factory, schema: Schema, tensors: Tensors) -> bytes | None:
    """The model's graph, or with a warning None. It agrees with PyTorch on these weights."""
    try:
        with all_seeded(0):
            # Traced on other weights, so that one that the graph took for a constant shows.
            traced = deploy(restore(factory, _nudged(tensors)), schema)
            content = graph_of(traced.model, schema.shape)
            stored = Deployed(StoredGraph(content, tensors), schema)
            original = deploy(restore(factory, tensors), schema)
            compare(lambda inputs: stored(torch.from_numpy(inputs)).numpy(), original)
    except Exception as error:  # from the user's code or from PyTorch; the run must go on
        log.warning(
            "The model cannot be stored as a graph: %s. `fedmq predict` and `fedmq export` will "
            "need its code as --model.",
            first_line(error),
        )
        return None
    return content


def _nudged(tensors: Tensors) -> Tensors:
    return {
        name: np.asarray(values + _NUDGE) if values.dtype.kind == "f" else values
        for name, values in tensors.items()
    }
