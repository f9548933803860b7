"""A forecast's error in its column's units, beside that of repeating the last value."""

import math

import numpy as np

from fedmq_shared.dataset import ArrayDataset, Dataset
from fedmq_shared.schema import Schema


def forecast_errors(schema: Schema, data: Dataset, r_squared: float) -> dict[str, float]:
    """The root mean square errors of a model with this R² on `data`, and of the last value.

    It is empty unless `schema` is that of a forecast of a number.
    """
    if not schema.horizon or schema.classes or not isinstance(data, ArrayDataset):
        return {}
    std = schema.label_spread or 1.0
    errors = {"rmse": std * math.sqrt(max(0.0, 1 - r_squared) * (float(data.labels.var()) or 1.0))}
    if schema.label in schema.columns:
        last = data.values[:, schema.columns.index(schema.label)].reshape(len(data), -1)[:, -1]
        true = data.labels.astype(float) * std + schema.label_mean
        errors["last_value_rmse"] = math.sqrt(np.mean((true - last) ** 2))
    return errors
