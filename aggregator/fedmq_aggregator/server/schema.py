"""Schema negotiation on the aggregator: hear what data devices have, and answer with one schema.

`SchemaCollector` runs before the model exists, and `SchemaResponder` for the rest of the run.
"""

import logging
import math
from collections import Counter
from collections.abc import Mapping

from fedmq_shared.config.specs import MAX_CLIENTS
from fedmq_shared.errors import InputError, PeerError
from fedmq_shared.protocol.events import (
    Action,
    Announce,
    Connected,
    Event,
    Meter,
    Received,
    Send,
)
from fedmq_shared.protocol.messages import (
    Agreed,
    Announcement,
    AskRecipe,
    Described,
    Recipe,
    RewardTerms,
)
from fedmq_shared.schema import Schema, short_key

log = logging.getLogger("fedmq")

# It names no run, which tells the clients of an earlier one to describe their data again.
_CALL = Announcement(b"", 0, "gathering", 0, 0, b"", 0.0, 0.0, RewardTerms(*[0.0] * 6), 0.0, 1.0)

_Input = tuple[str, tuple[int, ...], str]


class SchemaCollector:
    """Gathers devices' schemas until `clients` have answered, or for `window` s after the first.

    `own` describes the aggregator's own data, if it has any. `recipe` says how to read theirs.
    """

    def __init__(
        self, own: Schema | None, clients: int | None, window: float, recipe: bytes = b"{}"
    ) -> None:
        self.meter = Meter()
        self.wake_at = math.inf
        self.done = False
        self.schemas: dict[str, Schema] = {}
        self._own = own
        self._clients = clients
        self._window = window
        self._recipe = Recipe(b"", recipe, b"")

    def handle(self, event: Event, now: float) -> list[Action]:
        match event:
            case Connected():
                return [Announce(_CALL, 0)]
            case Received(client, AskRecipe()):
                return [Send(client, self._recipe)]
            case Received(client, Described(payload)) if len(self.schemas) < MAX_CLIENTS:
                if schema := _unpacked(client, payload):
                    self._add(client, schema, now)
        self.done = now >= self.wake_at or len(self.schemas) >= (self._clients or math.inf)
        return []

    def _add(self, client: str, schema: Schema, now: float) -> None:
        is_news, self.schemas[client] = self.schemas.get(client) != schema, schema
        if self._own and not _inputs_of(self._own).keys() & _inputs_of(schema):
            if is_news:
                _warn_of_misfit(client, schema, self._own)
        elif self._clients is None:
            self.wake_at = min(self.wake_at, now + self._window)


def compatible(schemas: Mapping[str, Schema], own: Schema | None) -> dict[str, Schema]:
    """The largest set of devices that have an input in common, with each other and with `own`."""
    holders = Counter(key for schema in schemas.values() for key in _inputs_of(schema))
    best = max(_inputs_of(own) if own else holders, key=holders.__getitem__)
    kept = {name: schema for name, schema in schemas.items() if best in _inputs_of(schema)}
    # Among devices that all differ, nothing tells which has the right file.
    if len(kept) < (1 if own else min(2, len(schemas))):
        sides = [*([("the aggregator", own)] if own else []), *schemas.items()][:4]
        raise InputError(
            "No model fits the data of more than one side: "
            f"{'; '.join(f'{name} has {_summary(schema)}' for name, schema in sides)}. "
            "Name the columns alike, and give all the same --window or --image-size."
        )
    return kept


class SchemaResponder:
    """Answers every description with the run's schema, and every request for its recipe."""

    def __init__(self, schema: Schema | None, run: bytes, recipe: bytes = b"{}") -> None:
        self._schema = schema
        self._answer = Agreed(schema.pack() if schema else b"")
        self._recipe = Recipe(run, recipe, self._answer.schema)
        self._checked: set[str] = set()

    def answer(self, client: str, question: AskRecipe | Described) -> Recipe | Agreed:
        if isinstance(question, AskRecipe):
            return self._recipe
        if self._schema and client not in self._checked and len(self._checked) < MAX_CLIENTS:
            self._checked.add(client)
            _check_fit(client, question.schema, self._schema)
        return self._answer


def _check_fit(client: str, payload: bytes | memoryview, schema: Schema) -> None:
    theirs = _unpacked(client, payload)
    if theirs and not _inputs_of(schema).keys() & _inputs_of(theirs).keys():
        _warn_of_misfit(client, theirs, schema)


def _unpacked(client: str, payload: bytes | memoryview) -> Schema | None:
    try:
        return Schema.unpack(payload)
    except PeerError as error:
        log.warning("Ignored what %s says of its data: %s.", client, error)
        return None


def _inputs_of(schema: Schema) -> dict[_Input, None]:
    """What a model could read from this data, in order: each column, or else the whole input."""
    kind = f"{schema.task} {schema.kind}"
    if schema.kind != "table":
        return {(kind, schema.shape, ""): None}
    names = schema.feature_names
    return {(kind, (*schema.shape[1:], schema.horizon), short_key(n)): None for n in names}


def _summary(schema: Schema) -> str:
    if schema.kind != "table":
        return f"{schema.kind} of shape {schema.shape}"
    more = f" and {len(schema.columns) - 6} more" if len(schema.columns) > 6 else ""
    windows = f" in windows of {schema.shape[1]}" if schema.shape[1:] else ""
    ahead = f" with --horizon {schema.horizon}" if schema.horizon else ""
    ahead += " with --task anomaly" * (schema.task == "anomaly")
    return f"the columns {[name[:30] for name in schema.columns[:6]]}{more}{windows}{ahead}"


def _warn_of_misfit(client: str, theirs: Schema, ours: Schema) -> None:
    log.warning(
        "%s cannot take part: it has %s, but the run needs %s. Correct its data, and restart it.",
        client,
        _summary(theirs),
        _summary(ours),
    )
