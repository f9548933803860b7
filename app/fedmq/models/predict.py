"""Applies a trained model to a file of new, unlabelled data."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedmq.models.deployed import Deployed
from fedmq_shared.config.loading import resolve
from fedmq_shared.data.arrays import read_arrays
from fedmq_shared.data.records import Records
from fedmq_shared.dataset import ArrayDataset
from fedmq_shared.errors import InputError
from fedmq_shared.schema import Schema
from fedmq_shared.torch.datasets import evaluation_batches, read_batch


@torch.no_grad()
def predictions(deployed: Deployed, file: Path, **reading: Any) -> Iterator[dict[str, object]]:
    """A row for each example in `file`. `reading` holds the settings for reading a table."""
    schema = deployed.schema
    records, heading, places = _read_inputs(file, schema, reading)
    values = records.inputs(schema)
    data = ArrayDataset(values, np.zeros(len(values), int))
    for rows in evaluation_batches(data, np.arange(len(data))):
        outputs = deployed(read_batch(data, rows)[0])
        probabilities, best = outputs.softmax(1).max(1)
        for at, row in enumerate(rows):
            answer: dict[str, object] = {"prediction": float(f"{outputs[at, 0]:.7g}")}
            if schema.task == "anomaly":
                is_over = schema.threshold and int(outputs[at, 0] > schema.threshold)
                answer = {"score": answer["prediction"], "anomaly": is_over}
            elif schema.classes:
                name, probability = schema.classes[best[at]], round(float(probabilities[at]), 4)
                answer = {"prediction": name, "probability": probability}
            yield {heading: places[row]} | answer


def _read_inputs(file: Path, schema: Schema, reading: Any) -> tuple[Records, str, list[Any]]:
    """The inputs, with the heading and the values of a column that says where each came from."""
    if not file.exists():
        raise InputError(f"There is no {file}. Check the path.")
    if file.suffix.lower() == ".npz":
        records = read_arrays(file, None, labelled=False)
        return records, "row", list(range(len(records)))
    if schema.kind == "table":
        from fedmq_shared.data.tables.series import read_unlabelled

        window = schema.shape[1] if len(schema.shape) > 1 else None
        fixed = {"features": schema.columns, "window": window, "horizon": schema.horizon or None}
        settings = resolve(reading | fixed | {"task": schema.task, "label": schema.label or None})
        records, lines = read_unlabelled(file, settings, schema)
        return records, "line", lines.tolist()
    if len(schema.shape) != 3:
        raise InputError(f"This model takes arrays of shape {schema.shape}. Give it an .npz file.")
    from fedmq_shared.data.images import image_files, pixels

    files = image_files(file)
    records = Records(
        str(file), "images", pixels(file, files, (schema.shape[2], schema.shape[1])), None
    )
    if schema.table_rules < 3:  # earlier releases kept only the high byte of 16 bits
        records = replace(records, values=np.floor(records.values))
    if schema.shape[0] == 1:
        records = replace(records, values=records.values.mean(1, np.float32, keepdims=True))
    return records, "file", list(map(str, files))
