"""Moves a run that began under earlier rules for reading tables to today's, when it resumes.

Nothing is written here. The run's database, settings and schema are, once it has been opened.
"""

import logging
from pathlib import Path

from fedmq_shared.config.loading import revised
from fedmq_shared.config.settings import Settings
from fedmq_shared.data.named import NAMES
from fedmq_shared.model_files import load_schema
from fedmq_shared.schema import TABLE_RULES, Schema

log = logging.getLogger("fedmq")

_DATA_HASHES = (
    *("dataset", "the clients' data"),
    *("the validation data", "the hash of the validation inputs"),
)
_LINE_ENDS = ";,|"  # the first rules left such a mark in the last column's name and cells


def resumed(settings: Settings) -> tuple[Settings, Schema | None]:
    """The settings by which to read the data, and the schema that the run's folder holds."""
    schema = load_schema(settings.out)
    if schema and schema.kind == "images" and settings.dataset not in NAMES:
        return settings, schema.model_copy(update={"table_rules": TABLE_RULES})  # for 16 bits
    if schema is None or schema.kind != "table" or schema.table_rules >= TABLE_RULES:
        return settings, schema
    log.warning(
        "%s began under earlier rules for reading tables. It keeps its columns (%s) and goes on "
        "under today's, which may order and split the rows otherwise. Its scores may then include "
        "rows that it has trained on; for clean ones, start a new run.",
        *(settings.out, ", ".join(schema.columns)),
    )
    settings = revised(settings, features=settings.features or schema.feature_names)
    if schema.label.endswith(tuple(_LINE_ENDS)):
        label = schema.label.rstrip(_LINE_ENDS)
        classes = tuple(name.rstrip(_LINE_ENDS) for name in schema.classes)
        schema = schema.model_copy(update={"label": label, "classes": classes})
        settings = revised(settings, label=label)
    return settings, schema.model_copy(update={"table_rules": TABLE_RULES})


def outdated_identity(folder: Path, schema: Schema | None) -> tuple[str, ...]:
    """The parts of the run's identity to record anew, if `schema` is the migrated one."""
    stored = load_schema(folder)
    is_migrating = stored and schema and stored.table_rules < schema.table_rules
    return _DATA_HASHES if is_migrating else ()
