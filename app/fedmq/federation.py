"""A whole federation on one machine: who takes part, with which data."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

from fedmq.aggregator_side import Brief
from fedmq.cast import Part, cast
from fedmq.client_side import make_learner
from fedmq.data.split import Split
from fedmq.keepsake import Keepsake
from fedmq.models.finding import named_task
from fedmq.result import Result
from fedmq.simulator.simulation import Member, Simulation, open_simulation
from fedmq_shared.errors import InputError
from fedmq_shared.examples import Examples
from fedmq_shared.settings import Settings
from fedmq_shared.wire import digest_of


def named_brief(split: Split, settings: Settings) -> Brief:
    task, identity = named_task(settings, split.schema), {"dataset": split.identity}
    return Brief(task, split.validation(), split.test(), identity, schema=split.schema)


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
        dealt = digest_of(*(share.fingerprint().encode() for share in shares)).hex()
        brief = replace(brief, identity={**brief.identity, "the clients' data": dealt})
        return cls(settings, brief, shares, cast(settings, len(shares)))

    @classmethod
    def named(cls, settings: Settings) -> "Federation":
        """From the data set and the model that the settings name."""
        if settings.dataset == "none":
            raise InputError("Only `fedmq aggregator` can do without data. Name a --dataset.")
        split = Split(settings)
        settings = split.settings
        names, brief = split.client_names(), named_brief(split, settings)
        dealt = {"clients": len(names), "partition": settings.partition}
        brief = replace(brief, identity={**brief.identity, **dealt, "samples": settings.samples})
        unnamed = cls.of(brief, split.shares(len(names)), settings)
        parts = [part._replace(name=n) for part, n in zip(unnamed.parts, names, strict=True)]
        return replace(unnamed, parts=parts)

    def members(self) -> list[Member]:
        task, settings, members = self.brief.task, self.settings, []
        for share, part in zip(self.shares, self.parts, strict=True):
            home = settings.out / "clients" / part.name if settings.out else None
            keepsake = Keepsake(task, share, settings, home)
            learner = make_learner(task, keepsake.training, part, settings)
            members.append(Member(learner, part, keepsake, home))
        return members

    def simulation(self) -> AbstractContextManager[Simulation]:
        return open_simulation(self.brief, self.members(), self.settings)

    def simulate(self) -> Result:
        with self.simulation() as simulation:
            return simulation.run()
