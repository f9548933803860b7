"""Reads several tables as one: their common columns, and each row once."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedmq_shared.config.settings import Data
from fedmq_shared.data.notices import Notices, held, log, say_once
from fedmq_shared.data.records import Coded, Records, check_size
from fedmq_shared.data.tables.columns.labels import classes_or_numbers, coded, most_classes
from fedmq_shared.data.tables.columns.repeats import once_in_all
from fedmq_shared.data.tables.columns.table import Table, read_table
from fedmq_shared.data.tables.formats.cells import Cells
from fedmq_shared.data.tables.formats.damage import NoLabels, NoRows
from fedmq_shared.errors import InputError
from fedmq_shared.schema import all_columns, category_of, class_key, each_once, places_in, short_key
from fedmq_shared.tensors.packing import Array


def read_all(files: Sequence[Path], settings: Data, *, growing: bool) -> list[Table]:
    """The tables in those of `files` that have rows."""
    tables, empty, named, keyed = list[Table](), [], settings.features, growing or len(files) > 1
    notices: list[Notices] = [[] for _ in files]
    try:
        for file, own in zip(files, notices, strict=True):
            try:
                with held(own):
                    table = read_table(file, settings, labelled=True, keyed=keyed, growing=growing)
                tables.append(table)
            except (NoRows, NoLabels) as error:
                empty.append((file, error))
            if named and tables:  # a category stays one where its only word could be a number
                words = (f"{name}=" for name in tables[0].categories)
                settings = settings.model_copy(update={"features": (*words, *named)})
    finally:
        say_once(notices)
    if not tables:
        raise empty[0][1]
    if empty:
        names = ", ".join(file.name for file, _ in empty)
        log.warning("Left out, as they have no labels or no rows: %s.", names)
    return tables


def combined(source: Path, tables: Sequence[Table], settings: Data) -> tuple[Records, list[Array]]:
    """All rows, one table under another, with the series, time, `has_label` and key of each."""
    labels = [table.labels for table in tables if table.labels is not None]
    if 0 < len(labels) < len(tables):
        bare = next(table.path for table in tables if table.labels is None)
        raise InputError(f"{bare} has no label, unlike other tables. Give one to all, or to none.")
    logs = list(dict.fromkeys(_unzipped(table.path) for table in tables))
    numbers = [logs.index(_unzipped(table.path)) for table in tables]
    of_rows = np.repeat(numbers, [len(table.lines) for table in tables])
    records, stems = _inputs(source, tables, settings), _stems(source, logs)
    if labels:
        most = most_classes(records.label, is_forecast=bool(settings.horizon))
        records = replace(records, labels=classes_or_numbers(labels, settings.label_kind, most))
    if sorted(stem.lower() for stem in stems) == ["test", "train"]:
        records = replace(records, for_testing=of_rows == list(map(str.lower, stems)).index("test"))
    elif len(logs) > 1:
        records = replace(records, groups=Coded.of(of_rows, stems))
    if groups := [table.groups for table in tables if table.groups is not None]:
        records = replace(records, groups=coded(Cells.joined(groups)))
    parts = [(each.series, each.times.values, each.has_label, each.keys) for each in tables]
    series, *others = map(np.concatenate, zip(*parts, strict=True))
    of_each_row = [series * len(logs) + of_rows, *others]
    if len(tables) == 1 or (kept := _first_copies(tables)).all():
        return records, of_each_row
    log.warning("Rows that are in two files of one log count once: %d.", (~kept).sum())
    return records.subset(np.flatnonzero(kept)), [each[kept] for each in of_each_row]


def _unzipped(file: Path) -> Path:
    return file.with_name(file.name.removesuffix(".gz"))


def _first_copies(tables: Sequence[Table]) -> Array:
    """The mask of the rows that no earlier table has. With no time, only a log's archive can."""
    keys = {table.path: table.keys for table in tables}
    times, contents = [t.times.values for t in tables], [t.contents for t in tables]
    kept = once_in_all(list(keys), times, contents, [list(t.features.values()) for t in tables])
    for path, own in zip(keys, kept, strict=True):
        if (plain := _unzipped(path)) != path and plain in keys:
            own &= ~np.isin(keys[path], keys[plain])
    return np.concatenate(kept)


def _stems(source: Path, files: Sequence[Path]) -> list[str]:
    """The files' names, or their folders if that is what tells them apart."""
    stems = [file.name.rsplit(".", 1)[0] for file in files]
    if len(set(map(class_key, stems))) == len(stems):
        return stems
    paths = [file.relative_to(source) for file in files]
    folders = [path.parent.as_posix() for path in paths]
    return folders if len(set(folders)) == len(files) else list(map(str, paths))


def _inputs(source: Path, tables: Sequence[Table], settings: Data) -> Records:
    """The tables' features. A glitch counts as empty, except to a detector."""
    categories = tuple(dict.fromkeys(name for table in tables for name in table.categories))
    columns = _common_columns(source, tables, categories)
    count, start = sum(len(table.lines) for table in tables), 0
    check_size(source, 4 * count * len(columns), "Name fewer columns with --features.")
    blank = [0 if category_of(name, categories) else np.nan for name in columns]
    values, has_glitch = np.full((count, len(columns)), blank, np.float32), np.zeros(count, bool)
    for table in tables:
        rows, names = slice(start, start + len(table.lines)), list(table.features)
        for column, place in enumerate(places_in(columns, names)):
            if place is not None:
                values[rows, column] = table.features[names[place]]
                is_glitch = table.glitches.get(names[place], False)
                if settings.task == "anomaly":
                    has_glitch[rows] |= is_glitch
                else:
                    values[rows, column][is_glitch] = np.nan
        start = rows.stop
    records = Records(str(source), "table", values, None, columns, tables[0].label)
    records = replace(records, categories=categories, horizon=settings.horizon or 0)
    return replace(records, has_glitch=has_glitch if has_glitch.any() else None)


def _common_columns(
    source: Path, tables: Sequence[Table], categories: Sequence[str]
) -> tuple[str, ...]:
    """The measurements that most tables have, if only as empty columns, and all their words."""
    held_by = [[*table.features, *table.empty] for table in tables]
    names = each_once(list(table.features) for table in tables)
    words = set(map(short_key, categories))
    for name, values in (each for table in tables for each in table.features.items()):
        if short_key(name) in words and not np.isnan(values).all():
            raise InputError(
                f"{name!r} holds numbers in one table of {source}, and words in another. If a "
                "word means no reading, name it with --missing."
            )
    names = [n for n in names if not category_of(n, categories) and short_key(n) not in words]
    has = np.array([[at is not None for at in places_in(names, own)] for own in held_by], bool)
    is_common = 2 * has.sum(0) > len(tables)
    for table, own in zip(tables, has, strict=True):
        if lacking := [name for name, is_held in zip(names, own, strict=True) if not is_held]:
            problem = f"{table.path} has no column {lacking[0]!r}"
            if not (categories or (own & is_common).any()) and table is not tables[0]:
                raise InputError(f"{problem}. Name the columns alike in every file.")
            log.warning("%s. It counts as empty if most tables have it, or is left out.", problem)
    common = [name for name, is_kept in zip(names, is_common, strict=True) if is_kept]
    return all_columns([common, *(list(table.features) for table in tables)], categories)
