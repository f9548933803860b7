"""Whether a private run's noise is seeded. Its ε is then only simulated, as the seed undoes it."""

from fedmq_aggregator.records import simulated_run_id
from fedmq_aggregator.storage.database import Database

_FACT = "is_noise_seeded"


def choose_noise(database: Database, *, is_seeded: bool) -> None:
    """Record the choice of a simulation that has yet to begin. A resumed one keeps its own."""
    if database.fact(_FACT) is None and not database.state().begun:
        with database.transaction():
            database.set_fact(_FACT, is_seeded)


def is_noise_seeded(database: Database) -> bool:
    is_seeded, run = database.fact(_FACT), database.fact("run")
    if is_seeded is None and run:  # a simulation that recorded no choice seeded its noise
        return bool(run["id"] == simulated_run_id(run["identity"].get("seed", 0)).hex())
    return bool(is_seeded)
