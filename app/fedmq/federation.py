"""A whole federation on one machine: who takes part, with which data."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

from fedmq.aggregator_side import Brief
from fedmq.cast import DEFAULT_CLIENTS, Part, cast
from fedmq.client_side import make_learner
from fedmq.data.split import Split
from fedmq.result import Result
from fedmq.simulator.simulation import Simulation, open_simulation
from fedmq_shared.examples import Examples
from fedmq_shared.settings import Settings


def named_brief(split: Split, settings: Settings) -> Brief:
    return Brief(split.task, split.validation(), split.test(), {"dataset": settings.dataset})


@dataclass(frozen=True)
class Federation:
    settings: Settings
    bare_brief: Brief
    shares: Sequence[Examples]
    parts: Sequence[Part]

    @property
    def brief(self) -> Brief:
        return replace(self.bare_brief, kinds={part.name: part.kind for part in self.parts})

    @classmethod
    def of(cls, brief: Brief, shares: Sequence[Examples], settings: Settings) -> "Federation":
        settings = settings.model_copy(update={"clients": len(shares)})
        return cls(settings, brief, shares, cast(settings, len(shares)))

    @classmethod
    def named(cls, settings: Settings) -> "Federation":
        """From the data set and the model that the settings name."""
        split, clients = Split(settings), settings.clients or DEFAULT_CLIENTS
        brief = named_brief(split, settings)
        dealt = {"clients": clients, "partition": settings.partition, "samples": settings.samples}
        brief = replace(brief, identity={**brief.identity, **dealt})
        return cls.of(brief, split.shares(clients), settings)

    def simulation(self) -> AbstractContextManager[Simulation]:
        members = [
            (make_learner(self.brief.task, share, part, self.settings), part)
            for share, part in zip(self.shares, self.parts, strict=True)
        ]
        return open_simulation(self.brief, members, self.settings)

    def simulate(self) -> Result:
        with self.simulation() as simulation:
            return simulation.run()
