"""Reads the data at a path, whatever its form."""

import logging
import re
import tarfile
from dataclasses import replace
from pathlib import Path

from fedmq_shared.config.settings import Settings
from fedmq_shared.config.specs import is_broker_url
from fedmq_shared.data.arrays import read_arrays
from fedmq_shared.data.images import image_files, read_images
from fedmq_shared.data.records import Coded, Records
from fedmq_shared.data.tables.examples.series import read_tables
from fedmq_shared.data.tables.formats import rows
from fedmq_shared.errors import InputError

log = logging.getLogger("fedmq")

_MAX_LISTED = 12
_TABLE_KEYS = (
    "label",
    "group",
    "features",
    "decimal",
    "dates",
    "missing",
    "header",
    "window",
    "stride",
)
_ASIDE = (".", "~$", "readme", "license")


def read_records(path: Path, settings: Settings) -> Records:
    """The examples at `path`."""
    path, labels_optional = path.expanduser(), settings.task == "anomaly"
    if files := table_files(path, settings):
        records = read_tables(path, files, settings, growing=False).records
    else:
        if is_arrays(path):
            records = read_arrays(path, settings.label_kind, labels_optional=labels_optional)
        else:
            side = settings.image_size
            records = read_images(path, image_files(path), (side, side) if side else None)
        check_table_settings(settings, path)
    report(records)
    return replace(records, task=settings.task)


def report(records: Records) -> None:
    log.info(
        "Read %d examples of shape %s%s. %s",
        len(records),
        records.values.shape[1:],
        f" from {len(records.groups.names)} groups" if records.groups else "",
        _about_labels(records),
    )


def _about_labels(records: Records) -> str:
    if (labels := records.labels) is None:
        return "There is no label."
    what = "a number, so this is a regression"
    if isinstance(labels, Coded):
        counts = labels.counts()
        listed = [f"{name} ({count})" for name, count in zip(labels.names, counts, strict=True)]
        what = f"{len(listed)} classes: {', '.join(listed[:_MAX_LISTED])}"
    return f"The label{f', {records.label},' if records.label else ''} is {what}."


def check_table_settings(settings: Settings, source: object) -> None:
    """Names the settings that only tables have a use for, when `source` is no table."""
    if settings.horizon:
        raise InputError(f"--horizon forecasts a column of a table, and {source} is not one.")
    defaults = Settings.model_fields
    if idle := [key for key in _TABLE_KEYS if getattr(settings, key) != defaults[key].default]:
        log.warning("Ignored, since %s is not a table: %s.", source, ", ".join(idle))


def is_arrays(path: Path) -> bool:
    return path.suffix.lower() == ".npz"


def table_files(path: Path, settings: Settings) -> list[Path]:
    """The tables at `path`. There are none if it is an `.npz`, or holds images."""
    if is_broker_url(str(path)):  # it is not repeated, since it may hold a password
        raise InputError("Only a client collects readings from a broker. Give the path of a file.")
    if not path.exists():
        raise InputError(
            f"There is no data set or file {str(path)!r}. "
            "Use digits, mnist, fashion-mnist, cifar10, or a path."
        )
    if path.is_dir():
        files = tables_in(path)
        return [] if len(image_files(path)) > len(files) and not settings.label else files
    is_table = path.suffix.lower() in rows.SUFFIXES or not (
        is_arrays(path) or tarfile.is_tarfile(path)
    )
    return [path] if is_table else []


def tables_in(folder: Path) -> list[Path]:
    """The tables under a folder. Most `.txt` and `.json` files are notes, unless they are all."""
    found = {}
    for file in sorted(folder.rglob("*")):
        suffix = Path(re.sub(r"(\.\d+)?(\.gz)?$", "", file.name.lower())).suffix  # as rotated
        if suffix in rows.SUFFIXES and not file.name.lower().startswith(_ASIDE):
            found[file] = suffix
    tables = [file for file, suffix in found.items() if suffix not in (".txt", ".json")]
    if tables and (notes := found.keys() - set(tables)):
        log.warning("Left out, as notes: %s.", ", ".join(sorted(file.name for file in notes)))
    return tables or list(found)
