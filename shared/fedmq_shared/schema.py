"""What a model's inputs and outputs mean, and how devices come to agree on that.

A device describes its data by a schema of its own: names, a count, means and standard deviations.
Merged, those give the federation's schema, with the scaling that the pooled rows would have had.
"""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from statistics import median_high
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from fedmq_shared.errors import InputError, PeerError
from fedmq_shared.protocol.binary import Buffer

MAX_BYTES = 2**19
MAX_CLASSES = 1000
TABLE_RULES = 4
_MAX_SPREADS = 100
UNNAMED = ""
"""The only class of a device whose labels are classes, but that may name none of them."""

Kind = Literal["table", "images", "arrays"]
_Number = Annotated[float, Field(ge=-1e30, le=1e30)]
_Name = Annotated[str, Field(max_length=200)]
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]\d+)?")  # not 00e1, which is some device's id
_SERIAL = re.compile(r"\s*[(\[][^()\[\]]*\b(s/?n|serial|id|mac)\b[^()\[\]]*\d[^()\[\]]*[)\]]")
TRUTHS = {"true": "1", "yes": "1", "false": "0", "no": "0"}
"""Words that stand for 1 and 0. Peers match class names by them, so the list cannot grow."""


def _folded(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold()


def column_key(name: str) -> str:
    """The form in which column names are compared: without case, spaces, `_` or `-`."""
    return "".join(_folded(name).replace("_", " ").replace("-", " ").split())


def short_key(name: str) -> str:
    """A column's key without a serial number in brackets, which differs from logger to logger."""
    return column_key(_SERIAL.sub("", _folded(name)) or name)


def class_key(name: str) -> str:
    """The form in which class names are compared.

    `1`, `1.0`, `yes` and `True` are one class, and so are `Idle.` and ` idle`.
    """
    text = " ".join(_folded(name).split())
    if not _NUMBER.fullmatch(text):
        word = text.removesuffix(".")
        return TRUTHS.get(word, word)
    number = float(text)
    return str(int(number)) if number.is_integer() and abs(number) < 2**53 else text


def in_order(names: Iterable[str]) -> tuple[str, ...]:
    """The distinct names as first spelled, sorted with numbers by size and then words."""
    spellings: dict[str, str] = {}
    for name in names:
        spellings.setdefault(class_key(name), name)

    def rank(key: str) -> tuple[float, str]:
        return int(key) if key.removeprefix("-").isdecimal() else math.inf, key

    return tuple(spellings[key] for key in sorted(spellings, key=rank))


def category_of(column: str, categories: Sequence[str]) -> str | None:
    """Which of `categories` the one-hot column `category=word` belongs to, if any."""
    return next((c for c in categories if column_key(column).startswith(f"{column_key(c)}=")), None)


def all_columns(tables: Sequence[Sequence[str]], categories: Sequence[str]) -> tuple[str, ...]:
    """The first table's columns, with a one-hot column for each word that any table has."""
    words = {column_key(name): name for table in reversed(tables) for name in table}
    plain = [name for name in tables[0] if not category_of(name, categories)]
    return (*plain, *(words[key] for key in sorted(words) if category_of(key, categories)))


def places_in(wanted: Sequence[str], columns: Sequence[str]) -> list[int | None]:
    """The index in `columns` of each that is `wanted`, or None if it is absent.

    Serial numbers may differ where each side has only one such column.
    """
    places = {column_key(name): place for place, name in enumerate(columns)}
    short = {short_key(name): place for place, name in enumerate(columns)}
    counts = Counter(map(short_key, [*wanted, *columns]))
    short = {key: place for key, place in short.items() if counts[key] == 2}
    return [places.get(column_key(name), short.get(short_key(name))) for name in wanted]


def each_once(tables: Iterable[Sequence[str]]) -> list[str]:
    """The columns that any of the tables has, as the first to have each spells it."""
    names: list[str] = []
    for own in tables:
        names += [name for name, at in zip(own, places_in(own, names), strict=True) if at is None]
    return names


def fill_steps(window: int) -> list[np.ndarray]:
    """How a forecast's window is filled: at each step, an empty cell takes the one at this index.

    That gives it the last reading before it or, at the window's start, the first.
    """
    shifts = [2**power for power in range((window - 1).bit_length())]
    places = np.arange(window)
    return [(places + sign * shift).clip(0, window - 1) for sign in (-1, 1) for shift in shifts]


class Schema(BaseModel):
    """The names, shape and scaling of a model's inputs and outputs."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)

    format: Literal[1] = 1
    kind: Kind
    shape: tuple[Annotated[int, Field(ge=1, le=2**24)], ...] = Field(min_length=1, max_length=8)
    """The shape of one input. A table's is (columns,), or (columns, window)."""
    columns: tuple[_Name, ...] = ()
    label: _Name = ""
    classes: tuple[_Name, ...] = Field(default=(), max_length=MAX_CLASSES)
    """Empty for a regression."""
    mean: tuple[_Number, ...] = (0.0,)
    spread: tuple[_Number, ...] = (1.0,)
    """Standard deviations: one for all, or one for each channel. 0 is taken as 1."""
    label_mean: _Number = 0.0
    label_spread: _Number = 1.0
    count: int = Field(default=1, ge=1, le=10**12)
    categories: tuple[_Name, ...] = ()
    """A table's columns of words. `columns` has a one-hot `category=word` for each word."""
    horizon: int = Field(default=0, ge=0, le=10**9)
    """How many steps after an input its label lies, in a forecast."""
    step: Annotated[float, Field(gt=0)] | None = None
    """The seconds in a forecast's step. Without them, a step is a row."""
    change: Annotated[float, Field(ge=0, le=1e30)] | None = None
    """The root mean square of a forecast's label less its last value, if it starts from that."""
    task: Literal["supervised", "anomaly"] = "supervised"
    threshold: _Number | None = None
    """The anomaly score above which an example is flagged, once a run has agreed on it."""
    is_scaled: bool = True
    """False if a device sends no means or standard deviations: it has a budget, or few rows."""
    table_rules: int = 1
    """The version of the rules that chose a table's columns and ordered its rows.

    Rules 2 see a time in several columns, a file that runs backwards, an hour, a list, and more
    words for no reading. Rules 3 see gaps, series and glitches. A stored run moves to
    today's when it resumes.
    """

    @model_validator(mode="after")
    def _lengths_fit(self) -> Self:
        channels = self.shape[0]
        fitting = {channels} if self.kind == "table" else {1, channels}
        if len(self.mean) != len(self.spread) or len(self.mean) not in fitting:
            raise ValueError("the scaling does not fit the shape")
        if len(self.columns) != (channels if self.kind == "table" else 0):
            raise ValueError("the columns do not fit the shape")
        return self

    @classmethod
    def unpack(cls, payload: Buffer) -> Self:
        if len(payload) > MAX_BYTES:
            raise PeerError(f"the schema is over {MAX_BYTES} bytes")
        try:
            return cls.model_validate_json(bytes(payload))
        except ValidationError as error:
            raise PeerError(f"the schema is malformed: {error.errors()[0]['msg']}") from None

    def pack(self) -> bytes:
        return self.model_dump_json().encode()

    @property
    def outputs(self) -> int:
        return math.prod(self.shape) if self.task == "anomaly" else len(self.classes) or 1

    @property
    def feature_names(self) -> tuple[str, ...]:
        """The columns as --features names them."""
        return tuple(dict.fromkeys(category_of(c, self.categories) or c for c in self.columns))

    def without_scaling(self) -> "Schema":
        """The names and the shape alone."""
        blank = {"mean": (0.0,) * len(self.mean), "spread": (1.0,) * len(self.spread), "count": 1}
        labels = {
            "label_mean": 0.0,
            "label_spread": 1.0,
            "change": None if self.change is None else 1.0,
        }
        return self.model_copy(update=blank | labels | {"is_scaled": False})

    @property
    def has_earlier_rules(self) -> bool:
        """Whether this is a stored run's table, read by rules that knew no gaps in time."""
        return self.kind == "table" and self.table_rules < 3

    def scaling(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean and standard deviation, shaped to broadcast over a batch."""
        along = (-1,) + (1,) * (len(self.shape) - 1)
        mean, spread = (np.reshape(part, along).astype("f4") for part in (self.mean, self.spread))
        return mean, np.where(spread > 1e-7 * np.abs(mean), spread, np.float32(1))

    def fill_steps(self) -> list[np.ndarray]:
        return fill_steps(self.shape[-1]) if self.horizon and self.shape[1:] else []

    def places_in(self, columns: Sequence[str]) -> list[int | None]:
        return places_in(self.columns, columns)


def agreed(schemas: Mapping[str, Schema], *, first_decides: bool = False) -> Schema:
    """Merges schemas, given by their owners' names, into the federation's.

    The first sets the spelling and order. It or else the majority decides on the columns, and on
    whether the labels are classes. A category gets the words of all.
    """
    (first_owner, first), parts = next(iter(schemas.items())), list(schemas.values())
    free = int(first.kind == "table")
    for owner, schema in schemas.items():
        if (schema.kind, schema.shape[free:]) != (first.kind, first.shape[free:]):
            raise InputError(
                f"{owner} has {schema.kind} of shape {schema.shape}, but {first_owner} has "
                f"{first.kind} of shape {first.shape}. Give both the same --window or --image-size."
            )
        if schema.horizon != first.horizon:
            raise InputError(f"{owner} and {first_owner} need the same --horizon.")
        if schema.task != first.task:
            raise InputError(f"{owner} and {first_owner} need the same --task.")
    names = _chosen_columns(parts, first_decides=first_decides)
    voters = parts[:1] if first_decides else parts
    as_words = Counter(short_key(name) for part in voters for name in part.categories)
    holders = Counter(short_key(name) for part in voters for name in part.feature_names)
    categories = [n for n in names if 2 * as_words[short_key(n)] > holders[short_key(n)]]
    common = [name for name in names if name not in categories]
    columns = all_columns([common, *(part.columns for part in parts)], categories)
    if free and not columns:
        raise InputError("The devices' tables have no feature in common. Name the columns alike.")
    is_scaled = any(part.is_scaled for part in parts)
    counts = np.array([part.count * (part.is_scaled or not is_scaled) for part in parts], float)
    mean, spread = _pooled(np.array([_moments(part, common) for part in parts]), counts)
    label_mean, label_spread = _pooled(
        np.array([[[part.label_mean], [part.label_spread]] for part in parts]), counts
    )
    classes, words = _all_classes(parts, voters), len(columns) - len(common)
    changes = [part.change for part in parts]
    change = None
    if not classes and any(each is not None for each in changes):
        change = _pooled(np.array([[[0], [each]] for each in changes], float), counts)[1].item()
    steps = [part.step for part in parts if part.step]
    return Schema(
        kind=first.kind,
        shape=(len(columns), *first.shape[1:]) if free else first.shape,
        columns=columns,
        label=first.label,
        classes=classes,
        mean=(*mean.tolist(), *[0.0] * words),
        spread=(*spread.tolist(), *[1.0] * words),
        label_mean=label_mean.item(),
        label_spread=label_spread.item(),
        count=min(int(counts.sum()), 10**12),
        categories=tuple(categories),
        horizon=first.horizon,
        step=(first_decides and first.step) or (median_high(steps) if steps else None),
        change=change,
        task=first.task,
        is_scaled=is_scaled,
        table_rules=TABLE_RULES,
    )


def _chosen_columns(parts: Sequence[Schema], *, first_decides: bool) -> list[str]:
    """The first part's features that any other has, or else those that most parts have."""
    names = each_once([part.feature_names for part in (parts[:1] if first_decides else parts)])
    needed = min(2, len(parts)) if first_decides else len(parts) // 2 + 1
    places = zip(*(places_in(names, part.feature_names) for part in parts), strict=True)
    return [n for n, at in zip(names, places, strict=True) if len(at) - at.count(None) >= needed]


def _moments(part: Schema, columns: Sequence[str]) -> np.ndarray:
    """The means and standard deviations of these columns, with NaN for one that a part lacks."""
    moments = np.broadcast_to([part.mean, part.spread], (2, part.shape[0]))
    if part.kind != "table":
        return moments
    places = [-1 if place is None else place for place in places_in(columns, part.columns)]
    return np.column_stack([moments, [np.nan, np.nan]])[:, places]


def _all_classes(parts: Sequence[Schema], voters: Sequence[Schema]) -> tuple[str, ...]:
    """The classes that any part has, or none if the labels are measurements."""
    if 2 * sum(bool(part.classes) for part in voters) <= len(voters):
        return ()
    classes = in_order(name for p in parts if p.classes != (UNNAMED,) for name in p.classes)
    if not classes:
        raise InputError(
            "The devices name no class, since hardly two of their rows have the same label. "
            "Check their --label and --label-kind, or name the classes there with --classes."
        )
    if len(classes) > MAX_CLASSES:
        raise InputError(f"The devices have over {MAX_CLASSES} classes. Check their --label.")
    return classes


def _pooled(moments: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each column's mean and standard deviation over all rows, from those of each part.

    A part has no weight where it has NaN, or lies so far from most that its sensor must be broken.
    """
    is_known = ~np.isnan(moments).any(1) & (counts > 0)[:, None]
    is_known |= ~is_known.any(0) & ~np.isnan(moments).any(1)
    means, spreads = np.where(is_known[:, None], moments, np.nan).swapaxes(0, 1)
    reach = spreads + np.abs(means - np.nanmedian(means, 0))
    usual = np.nanmedian(reach, 0)
    weights = counts[:, None] * (is_known & ((usual == 0) | (reach <= _MAX_SPREADS * usual)))
    total = np.maximum(weights.sum(0), 1)
    mean = np.nansum(weights * means, 0) / total
    squares = np.nansum(weights * (spreads**2 + (means - mean) ** 2), 0)
    return mean.clip(-1e30, 1e30), np.sqrt(squares / total).clip(max=1e30)
