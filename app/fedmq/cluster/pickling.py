"""Pickles a user's task and data for workers that have none of the user's files."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import ModuleType

import cloudpickle

from fedmq_shared.errors import InputError
from fedmq_shared.torch.building import build
from fedmq_shared.torch.pickling import dumps, loads
from fedmq_shared.torch.process import all_seeded
from fedmq_shared.torch.task import Task

_OURS = {"fedmq", "fedmq_aggregator", "fedmq_broker", "fedmq_client", "fedmq_shared"}
_INSTALLED = {"site-packages", "dist-packages"}


def pickled(value: object) -> bytes:
    """Pickle `value`, together with the code that it needs from modules that are not installed."""
    with ExitStack() as stack:
        for module in _local_modules():
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            return dumps(value, cloudpickle)
        except Exception as error:  # it is the user's object, and may raise anything
            raise InputError(
                f"The model or the data cannot be sent to Dask's workers: {error}. Keep open "
                "files and locks out of them, or leave out --cluster."
            ) from None


def portable(task: Task) -> Task:
    """The task with a model that was built here, since its factory may read the user's files."""
    with all_seeded(0):
        module = build(task.model, 0)
    with suppress(InputError):  # some layers refuse to be pickled, so the factory must go
        return replace(task, model=partial(loads, pickled(module)))
    return task


def _local_modules() -> Iterator[ModuleType]:
    known = {*_OURS, *sys.stdlib_module_names, *cloudpickle.list_registry_pickle_by_value()}
    for name, module in list(sys.modules.items()):
        facts = getattr(module, "__dict__", {})
        file = Path(facts.get("__file__") or "")
        is_source = file.suffix == ".py" and file.is_absolute() and facts.get("__name__") == name
        if is_source and not _INSTALLED & set(file.parts) and name.partition(".")[0] not in known:
            yield module
