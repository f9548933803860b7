"""A scenario's `[stream]`: how its devices' data arrives, and how it changes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

import numpy as np
from pydantic import Field

from fedmq.local.federation import Federation
from fedmq.simulator.streams import Stream, turned
from fedmq_shared.config.settings import Group
from fedmq_shared.config.settings.fields import Duration, Positive
from fedmq_shared.dataset import ArrayDataset
from fedmq_shared.errors import InputError
from fedmq_shared.tensors.packing import Array


class DataChange(Group):
    """A change in what some devices measure, from a time on."""

    at: Duration
    until: Duration = 1e9
    devices: str | None = None
    columns: tuple[Annotated[int, Field(ge=0)], ...] = ()
    shift: float = Field(0.0, ge=-1e6, le=1e6)  # in standard deviations
    scale: float = Field(1.0, ge=-1e6, le=1e6)  # about the mean
    turn: float = 0.0  # in degrees

    def applied(self, values: Array, data: ArrayDataset) -> Array:
        count = values.shape[1]
        columns = list(self.columns or range(count))
        if max(columns) >= count or (self.turn and len(columns) % 3):
            raise InputError(
                f"A change does not fit the data's {count} columns. Number them from 0, and give "
                "`turn` three for each sensor."
            )
        scaled = data.mean + self.scale * (values - data.mean) + self.shift * data.spread
        changed, result = scaled[:, columns], np.array(values)
        result[:, columns] = turned(changed, self.turn) if self.turn else changed
        return result


class Arrivals(Group):
    """Each device begins with its `first` examples, and gains `rate` more each second."""

    first: Positive
    rate: float = Field(ge=1e-3, le=1e6)
    changes: list[DataChange] = Field(default_factory=list)

    def streamed(self, federation: Federation, classes: Sequence[str]) -> Federation:
        """The federation with a stream for each shard. `classes` names the device of each."""
        streams = []
        for shard, name in zip(federation.shards, classes, strict=True):
            assert isinstance(shard, ArrayDataset)
            stream = Stream(shard, self.first, self.rate, federation.settings.window_overlap)
            for change in self.changes:
                if change.devices in (None, name):
                    stream.change(change.at, change.until, change.applied)
            streams.append(stream)
        return replace(federation, streams=streams)
