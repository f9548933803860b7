"""Applies a trained model to a file of new, unlabelled data."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fedmq_shared.config.loading import resolve
from fedmq_shared.config.settings import Data
from fedmq_shared.data.arrays import read_arrays
from fedmq_shared.data.records import Records
from fedmq_shared.errors import InputError
from fedmq_shared.prediction.predictor import Predictor
from fedmq_shared.schema import Schema


def predictions(predictor: Predictor, file: Path, **reading: Any) -> Iterator[dict[str, object]]:
    """A row for each example in `file`. `reading` holds the settings for reading a table."""
    records, heading, places = _read_inputs(file, predictor.schema, reading)
    answers = predictor.answers(records.inputs(predictor.schema))
    return ({heading: place} | answer for place, answer in zip(places, answers, strict=True))


def reading_for(schema: Schema, settings: Data) -> Data:
    """The settings by which a table gives a model's inputs. The rest of `settings` spell it."""
    fixed = {
        "features": schema.columns,
        "window": schema.shape[1] if len(schema.shape) > 1 else None,
        "horizon": schema.horizon or None,
    }
    return settings.model_copy(update=fixed | {"task": schema.task, "label": schema.label or None})


def _read_inputs(file: Path, schema: Schema, reading: Any) -> tuple[Records, str, list[Any]]:
    """The inputs, with the heading and the values of a column that says where each came from."""
    if not file.exists():
        raise InputError(f"There is no {file}. Check the path.")
    if file.suffix.lower() == ".npz":
        records = read_arrays(file, None, labelled=False)
        return records, "row", list(range(len(records)))
    if schema.kind == "table":
        from fedmq_shared.data.tables.examples.series import read_unlabelled

        settings = reading_for(schema, resolve(reading))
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
