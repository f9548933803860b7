"""The recipe: those settings of a run that its devices and sites need before they can join it."""

import json
from collections.abc import Collection
from typing import Any

from fedmq_shared.config.settings import Privacy, Settings, Training
from fedmq_shared.config.specs import is_factory
from fedmq_shared.errors import PeerError
from fedmq_shared.protocol.binary import Buffer

Recipe = dict[str, Any]

MAX_BYTES = 2**16
READING = ("task", "label", "label_kind", "features", "window", "stride", "horizon", "image_size")
MODEL = ("model", "trainable")
PRIVACY = tuple(Privacy.model_fields)
FOR_SITES = (
    *Training.model_fields,
    *("seed", "rounds", "codec", "low_rank", "policy", "alpha", "beta", "gamma", "units"),
    "holdout",
)
OWN_CODE = "own code"
"""In place of a model's name. A recipe never names code to import."""


def pack_recipe(settings: Settings, *, has_named_model: bool, holdout: float = 0.0) -> bytes:
    keys = {*filter(settings.is_given, READING), *MODEL, *PRIVACY, *FOR_SITES}
    recipe = settings.model_dump(mode="json", include=keys, exclude_none=True)
    recipe["holdout"] = holdout
    if is_factory(settings.model) or not has_named_model:
        recipe["model"] = OWN_CODE
    if is_factory(settings.policy):
        del recipe["policy"]
    return json.dumps(recipe).encode()


def unpack_recipe(payload: Buffer) -> Recipe:
    try:
        recipe = json.loads(bytes(payload[:MAX_BYTES]))
        names = [str(recipe.get(key, "")) for key in ("model", "policy")]
    except (ValueError, RecursionError, AttributeError):
        raise PeerError("the recipe is not a JSON object") from None
    if ":" in names[0] or is_factory(names[1]):
        raise PeerError("the recipe names code to import")
    return dict(recipe)


def unset_in(settings: Settings, recipe: Recipe, keys: Collection[str]) -> Recipe:
    """The recipe's values for those of `keys` that the owner has left open."""
    return {key: recipe[key] for key in keys if key in recipe and not settings.is_given(key)}
