"""The runs of a study keep the defaults that they began with. Its file decides all the rest."""

from collections.abc import Mapping
from typing import Any

from fedmq_shared.config import stored
from fedmq_shared.config.loading import revised
from fedmq_shared.config.presets import FRUGAL, HAND_TUNED
from fedmq_shared.config.settings import Settings


def with_defaults_of(begun: Mapping[str, Any], run: Settings) -> Settings:
    """`run`, with the values of `begun` for the defaults that have changed since format 1."""
    keys = (FRUGAL | HAND_TUNED).keys() & begun.keys()
    return revised(run, **{key: begun[key] for key in keys if not run.is_given(key)})


def with_stored_defaults(run: Settings) -> Settings:
    """The settings under which a run goes on, if it has begun."""
    if not (run.out and stored.holds_run(run.out)):
        return run
    begun = stored.read_settings(run.out / stored.FILE)
    defaults = {key: value for key, value in begun.values.items() if key not in begun.chosen}
    return with_defaults_of(defaults, run)
