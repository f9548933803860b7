"""Which of a federation's clients misbehave, and which are slow."""

from typing import NamedTuple

from fedmq_shared.config.settings import Settings
from fedmq_shared.errors import InputError


class ClientProfile(NamedTuple):
    """A client's name, its behaviour (honest, or a kind of `--bad`) and its speed."""

    name: str
    kind: str = "honest"
    slowdown: float = 1.0
    shard: int = 0
    part: tuple[int, int] = (0, 1)
    """Sybils deal one shard out among them: which part is this one's, and of how many."""
    claim: int = 10**12
    """The examples that it claims, if it inflates its count."""


def assign_profiles(settings: Settings, clients: int) -> list[ClientProfile]:
    """Make a profile for each client: the first are the slow ones, and the last the bad ones."""
    slow, factor = (settings.slow.count, settings.slow.factor) if settings.slow else (0, 1.0)
    bad = sum(group.count for group in settings.bad)
    for flag, count in (("--bad", bad), ("--slow", slow)):
        if count > clients:
            raise InputError(f"{flag} names {count} clients of only {clients}. Lower its count.")
    kinds = ["honest"] * (clients - bad)
    kinds += [group.kind for group in settings.bad for _ in range(group.count)]
    profiles = [
        ClientProfile(f"client-{index}", kind, factor if index < slow else 1.0, index)
        for index, kind in enumerate(kinds)
    ]
    return with_sybils(profiles)


def with_sybils(profiles: list[ClientProfile]) -> list[ClientProfile]:
    """The same profiles, with every sybil on a part of the first one's shard."""
    sybils = [profile for profile in profiles if profile.kind == "sybil"]
    return [
        p._replace(shard=sybils[0].shard, part=(sybils.index(p), len(sybils)))
        if p.kind == "sybil"
        else p
        for p in profiles
    ]


def profile_of(settings: Settings) -> ClientProfile:
    """The profile of a client that runs by itself."""
    shard = settings.shard
    profile = assign_profiles(settings, shard.count if shard else 1)[shard.index if shard else 0]
    return profile._replace(name=settings.name or profile.name)
