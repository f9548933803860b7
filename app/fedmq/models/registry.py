"""A model by its name: built in, torchvision's, or a user's own factory."""

import difflib
from collections.abc import Callable, Sequence
from functools import partial

from torch import nn

from fedmq.models.autoencoder import reconstruction_loss
from fedmq.models.built_in import BUILT_IN
from fedmq.models.fine_tuning import freeze_all_but, load_weights
from fedmq.models.forecast import FromLastValue, starts_from_last
from fedmq_shared.config.recipe import OWN_CODE
from fedmq_shared.config.settings import Settings
from fedmq_shared.errors import InputError
from fedmq_shared.schema import Schema
from fedmq_shared.torch.task import Task
from fedmq_shared.user_code.importing import import_named

Factory = Callable[[], nn.Module]

_WITH_AUX_LOGITS = ("googlenet", "inception")  # in training they return side outputs


def named_task(settings: Settings, schema: Schema | None) -> Task:
    """The task of the model that the settings name, with its starting weights and frozen layers."""
    if schema is None and ":" not in settings.model:
        raise InputError(
            "The aggregator was started from Python, so a built-in --model cannot fit itself to "
            "its data. Name its model as --model file.py:factory."
        )
    factory = model_for(settings.model, schema) if schema else find_model(settings.model, (), 0)

    def prepared() -> nn.Module:
        model = factory()
        if isinstance(model, nn.Module) and settings.weights:
            load_weights(model, settings.weights)
        if isinstance(model, nn.Module) and settings.trainable:
            freeze_all_but(model, settings.trainable)
        return model

    if schema and schema.task == "anomaly":
        return Task(prepared, reconstruction_loss)
    return Task(
        prepared, FromLastValue(schema).loss if schema and starts_from_last(schema) else None
    )


def model_for(name: str, schema: Schema) -> Factory:
    """The factory of the named model, made to fit the schema."""
    factory = find_model(name, schema.shape, schema.outputs)
    return partial(FromLastValue(schema).build, factory) if starts_from_last(schema) else factory


def is_own_code(name: str) -> bool:
    """Whether a model's name stands for a user's code, here or at the aggregator."""
    return ":" in name or name == OWN_CODE


def find_model(name: str, shape: Sequence[int], outputs: int) -> Factory:
    """The factory for `name`. A name with a colon imports, and so runs, the user's code."""
    if name in BUILT_IN:
        return partial(BUILT_IN[name], tuple(shape), outputs)
    source, _, attribute = name.rpartition(":")
    if not source:
        return _from_torchvision(name, outputs)
    factory = import_named(name, "--model")
    if not callable(factory):
        raise InputError(f"{source} has no function or class {attribute!r}. Check --model.")
    return factory  # type: ignore[no-any-return]


def _from_torchvision(name: str, outputs: int) -> Factory:
    from torchvision import models

    known = models.list_models(models)
    if name not in known:
        nearest = difflib.get_close_matches(name, [*BUILT_IN, *known], n=1)
        raise InputError(
            f"There is no model {name!r}{f' (but {nearest[0]!r})' if nearest else ''}. Use "
            f"{', '.join(BUILT_IN)}, a torchvision name, package.module:factory or file.py:factory."
        )
    plain = {"aux_logits": False, "init_weights": True} if name.startswith(_WITH_AUX_LOGITS) else {}
    return partial(models.get_model, name, num_classes=outputs, **plain)
