"""Makes a device split a shared data set as its run does, so that it trains on no test row."""

import numpy as np

from fedmq_shared.config.loading import resolve
from fedmq_shared.config.recipe import READING, SPLITTING, Recipe, unset_in
from fedmq_shared.config.settings import Settings
from fedmq_shared.data.named import NAMES
from fedmq_shared.data.notices import held
from fedmq_shared.data.split import Split
from fedmq_shared.errors import InputError

_FOR_NAMED_DATA = ("seed", "samples", "partition")
_WHERE_AND_HOW = ("dataset", "data_dir", "decimal", "dates", "header")


def splitting_for(owners: Settings, recipe: Recipe) -> Recipe:
    """The run's settings for splitting, of those that the owner has left open."""
    split = recipe.get("split", {})
    if owners.dataset not in NAMES and not owners.shard:
        return {}
    if "dataset" in split and not _may_be_tested_on(owners, split):
        return {}
    if owners.epsilon:  # a row that moved from device to device would spend the budget of each
        return {}
    return unset_in(owners, split, _FOR_NAMED_DATA if owners.dataset in NAMES else SPLITTING)


def check_shards(ours: Split, settings: Settings, recipe: Recipe) -> None:
    """Refuse a split, made by `settings`, that trains on what the run tests or validates on."""
    split = recipe.get("split", {})
    if "dataset" not in split or not _may_be_tested_on(settings, split):
        return
    keys = _FOR_NAMED_DATA if settings.dataset in NAMES else (*SPLITTING, *READING)
    values = {key: getattr(settings, key) for key in _WHERE_AND_HOW}
    values |= {key: value for key, value in (recipe | split).items() if key in keys}
    if split.get("has_own_validation"):  # any file will do, since it only spares rows
        values["validation"] = settings.validation or settings.dataset
    run = resolve(values)
    differing = [key for key in keys if getattr(run, key) != getattr(settings, key)]
    if bool(run.validation) != bool(settings.validation):
        differing.append("validation")
    if differing and _trains_on_held_out(ours, run):
        flags = ", ".join(f"--{key.replace('_', '-')} {_shown(run, key)}" for key in differing)
        raise InputError(
            f"This device would train on the run's test or validation data, since it splits "
            f"{settings.dataset} otherwise. Give it the run's settings: {flags:.500}."
        )


def _may_be_tested_on(settings: Settings, split: Recipe) -> bool:
    """Whether the run's data set may be the device's. A copy of a file may have any name."""
    if settings.dataset in NAMES or split["dataset"] in NAMES:
        return bool(settings.dataset == split["dataset"])
    return True


def _trains_on_held_out(ours: Split, run: Settings) -> bool:
    try:
        with held([]):
            theirs = Split(run, ours.named)
    except InputError:  # then the run has other data than this
        return False
    if len(ours.records or ()) != len(theirs.records or ()):  # the rows became other examples
        return True
    train, validation, test = theirs.parts
    held_out = np.setdiff1d(np.union1d(validation, test), train)  # anomaly runs test on all rows
    return bool(np.isin(ours.parts.train, held_out).any())


def _shown(run: Settings, key: str) -> str:
    value = getattr(run, key)
    if value is None or value == ():
        return "left out"
    if key == "validation":
        return "with a file"
    return ",".join(value) if isinstance(value, tuple) else str(value)
