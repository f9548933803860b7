"""Runs the aggregator on data from files, after negotiating the schema that all sides read it by.

A named data set has a fixed schema, and needs no negotiation.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace

from fedmq.models.registry import named_task
from fedmq.runtime.privacy import check_public_validation
from fedmq.runtime.results.result import Result
from fedmq.runtime.server_app import aggregate, show_key
from fedmq.runtime.server_spec import ServerSpec, named_spec
from fedmq.runtime.table_migration import resumed
from fedmq_aggregator.records import by_number
from fedmq_aggregator.server.schema import SchemaCollector, compatible
from fedmq_broker.mqtt.exchange import exchange
from fedmq_shared import schema as schemas
from fedmq_shared.config.loading import revised
from fedmq_shared.config.recipe import Recipe, pack_recipe
from fedmq_shared.config.settings import Settings
from fedmq_shared.data.named import NAMES
from fedmq_shared.data.paths import read_records
from fedmq_shared.data.split import Split
from fedmq_shared.errors import InputError
from fedmq_shared.model_files import with_scaling_of
from fedmq_shared.protocol.events import Meter
from fedmq_shared.protocol.topics import AGGREGATOR
from fedmq_shared.schema import Schema
from fedmq_shared.user_state import signer_for

log = logging.getLogger("fedmq")


def serve(settings: Settings) -> Result:
    """Run the aggregator on the data and model that the settings name."""
    show_key(settings)
    meter = Meter()
    settings, stored = resumed(settings)
    if settings.dataset == "none" or (settings.validation and not settings.is_given("dataset")):
        records = settings.validation and read_records(settings.validation, settings)
        own = records.described(None, settings.classes) if records else None
        schema, settings = _negotiate(own, stored, settings, meter)
        validation = records.examples(schema) if records else None
        spec = ServerSpec(named_task(settings, schema), validation, schema=schema)
    else:
        check_public_validation(settings)
        split = Split(settings)
        if settings.dataset not in NAMES:
            schema, settings = _negotiate(split.public_schema(), stored, settings, meter)
            split.adopt(schema)
        spec = named_spec(split, settings)
    return aggregate(replace(spec, negotiation=meter), settings)


def _negotiate(
    own: Schema | None, stored: Schema | None, settings: Settings, meter: Meter
) -> tuple[Schema, Settings]:
    """The schema that the run's folder holds, or else a new one."""
    if stored:
        if settings.horizon not in (None, stored.horizon):
            raise InputError(f"{settings.out} began with another --horizon. Choose another --out.")
        return stored, settings
    schema, settings = collect_schemas(own, settings, meter)
    if not schema.is_scaled:
        raise InputError(
            "Devices with a privacy budget, or with only a few examples, do not reveal their means "
            "and standard deviations. Give the aggregator some --validation data to scale by."
        )
    return schema, settings


def collect_schemas(
    own: Schema | None, settings: Settings, meter: Meter, split_above: Recipe | None = None
) -> tuple[Schema, Settings]:
    """Merge the schemas of the devices that fit. The settings then wait for those alone."""
    log.info(
        "Waiting to hear what data %s clients have. `fedmq devices` shows who is there.",
        settings.clients or "the",
    )
    recipe = pack_recipe(settings, has_named_model=True, split=split_above)
    collector = SchemaCollector(own, settings.clients, settings.decision_window, recipe)
    exchange(collector, AGGREGATOR, signer_for(settings.federation, settings.credentials), settings)
    meter.sent += collector.meter.sent
    meter.received += collector.meter.received
    heard = {name: collector.schemas[name] for name in sorted(collector.schemas, key=by_number)}
    devices = compatible(heard, own)
    if left_out := [name for name in heard if name not in devices]:
        log.warning("Going on without %s, whose data does not fit the rest.", ", ".join(left_out))
        settings = revised(settings, clients=settings.clients and len(devices))
    # The aggregator's data decides names and order, and has next to no weight in the scaling.
    parts = {"the aggregator": own.model_copy(update={"count": 1})} if own else {}
    schema = with_scaling_of(settings.weights, _merged(parts | devices, settings.classes, own))
    if settings.horizon not in (None, schema.horizon):
        raise InputError(f"The clients do not use --horizon {settings.horizon}. Give it to all.")
    if settings.is_given("task") and settings.task != schema.task:
        raise InputError(f"The clients do not use --task {settings.task}. Give it to all.")
    if (
        settings.features
        and not schema.categories
        and len(settings.features) != len(schema.columns)
    ):
        log.warning("The run does not use --features as given, as some devices lack or add one.")
    if schema.task == "anomaly" and not settings.is_given("model"):
        settings = revised(settings, model="autoencoder")
    return schema, settings


def _merged(parts: Mapping[str, Schema], more_classes: Sequence[str], own: Schema | None) -> Schema:
    schema = schemas.agreed(parts, first_decides=own is not None)
    if schema.classes:
        classes = schemas.in_order([*schema.classes, *more_classes])
        schema = schema.model_copy(update={"classes": classes})
    elif any(part.classes for part in parts.values()):
        owner = next(name for name, part in parts.items() if not part.classes)
        log.warning("This is a regression, since the labels of %s are measurements.", owner)
    for name, part in parts.items():
        used = schema.places_in(part.columns)
        if None in used and not schema.categories:
            log.warning("%s lacks some of the run's columns, which count as empty there.", name)
        if unused := [column for at, column in enumerate(part.columns) if at not in used]:
            log.warning("Left out, since %s has them but others do not: %a.", name, unused)
    log.info("Agreed on features %a and classes %a.", schema.columns, schema.classes)
    return schema
