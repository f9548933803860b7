"""Runs a site between two real brokers."""

import json
import logging
import secrets
import threading
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from fedmq.models.registry import named_task
from fedmq.runtime.results.result import Result
from fedmq.runtime.server_app import ServerApp, open_live, show_key
from fedmq.runtime.server_spec import ServerSpec
from fedmq.runtime.serving import collect_schemas
from fedmq.site.settings import for_site
from fedmq.site.uplink import make_uplink
from fedmq_aggregator.site.accounts import Accounts
from fedmq_aggregator.storage.database import Database
from fedmq_broker.admin.provision import UPSTREAM_FOLDER
from fedmq_broker.mqtt.driver import LiveDriver
from fedmq_broker.mqtt.endpoint import Endpoint
from fedmq_broker.mqtt.exchange import exchange
from fedmq_client.joining.schema import SchemaClient, SchemaOutdated
from fedmq_client.runtime.identity import Trust, host_name, keep_name, with_name
from fedmq_client.state_store import StateStore
from fedmq_shared.config import recipe as recipes
from fedmq_shared.config.loading import resolve, revised
from fedmq_shared.config.settings import Settings
from fedmq_shared.data.paths import read_records
from fedmq_shared.errors import FedmqError, InputError
from fedmq_shared.model_files import load_schema
from fedmq_shared.protocol.events import Meter, Posted, StateMachine
from fedmq_shared.protocol.signatures import Verifier
from fedmq_shared.schema import Schema
from fedmq_shared.storage.durable import replacing
from fedmq_shared.storage.folders import check_run_folder, sole_use_of
from fedmq_shared.torch.process import use_threads

log = logging.getLogger("fedmq")

UPSTREAM_FILE = "upstream.json"
_ANOTHER_RUN = "The aggregator above has begun another run. Use another --out."
_INHERITED = (*recipes.READING, *recipes.MODEL, *recipes.PRIVACY, *recipes.FOR_SITES)


class _RunAbove(NamedTuple):
    """What a site must know of the run above before it can serve its devices."""

    id: bytes
    recipe: recipes.Recipe
    schema: Schema | None


class _Above(NamedTuple):
    """The site as a client of the aggregator above."""

    name: str
    settings: Settings
    verifier: Verifier

    def exchange(self, role: StateMachine) -> None:
        exchange(role, self.name, self.verifier, self.settings)


def default_folder(settings: Settings, runs: Path) -> Path:
    """The folder of a site that names none. One that is named after the host stays in use."""
    hosts = runs / f"site-{host_name()}"
    if settings.name is None and hosts.is_dir():
        return hosts
    return runs / f"site-{with_name(settings).name}"


def run_site(settings: Settings) -> Result:
    """Serve the devices until the run above finishes. The same `out` resumes."""
    endpoint, above = Endpoint.parse(settings.broker, settings.credentials), _above(settings)
    show_key(settings)
    if settings.threads:
        use_threads(settings.threads)
    meter = Meter()
    (run, recipe, schema), settings = _run_to_serve(settings, above, meter)
    local = _local(settings, recipe)
    assert local.out
    if local.model == recipes.OWN_CODE:
        raise InputError("The run above has a model of its own. Give the site that --model too.")
    validation = None
    if settings.validation and schema:
        validation = read_records(settings.validation, local).examples(schema)
    accounts, identity = Accounts(), {"the run above": run.hex()}
    spec = ServerSpec(
        named_task(local, schema),
        validation,
        None,
        identity,
        schema=schema,
        site=accounts,
        negotiation=meter,
        split_above=recipe.get("split", {}),
    )
    with open_live(spec, local) as server:
        with replacing(local.out / UPSTREAM_FILE) as file:
            file.write(json.dumps({"run": run.hex(), "recipe": recipe}).encode())
        _drive(server, accounts, endpoint, above, run)
        return server.write_results()


def _above(settings: Settings) -> _Above:
    provisioned = settings.credentials and settings.credentials / UPSTREAM_FOLDER
    credentials = settings.upstream_credentials or (
        provisioned if provisioned and provisioned.is_dir() else None
    )
    if not (settings.upstream or credentials):
        raise InputError("A site needs the broker above it. Add --upstream mqtt://host:port.")
    kept = ("name", "federation", "keepalive", "chunk_size", "aggregator_key", "out")
    given: dict[str, Any] = {key: getattr(settings, key) for key in kept if settings.is_given(key)}
    if credentials:  # they name the federation above
        given.pop("federation", None)
    links = {"broker": settings.upstream, "credentials": credentials}
    above = resolve(given | {key: value for key, value in links.items() if value})
    there = Endpoint.parse(above.broker, above.credentials)
    here = Endpoint.parse(settings.broker, settings.credentials)
    if (str(there), above.federation) == (str(here), settings.federation):
        raise InputError("--upstream and --broker are the same. Give the site a broker of its own.")
    assert above.out
    check_run_folder(above.out)
    with sole_use_of(above.out):
        above = with_name(above)
        keep_name(above)
        return _Above(str(above.name), above, Trust(above).verifier)


def _local(settings: Settings, recipe: recipes.Recipe) -> Settings:
    return for_site(settings, **recipes.unset_in(settings, recipe, _INHERITED))


def _run_to_serve(settings: Settings, above: _Above, meter: Meter) -> tuple[_RunAbove, Settings]:
    """The run above, and the settings, which may now wait for fewer devices."""
    assert settings.out
    if (stored := _stored(settings)) is None:
        return _ask_above(settings, above, meter)
    with Database(settings.out, read_only=True) as database:
        if not database.state().stopped_early:
            return stored, settings
    asking = SchemaClient(None, stored.id)  # the run above may have been given more rounds
    above.exchange(asking)
    if asking.has_finished:
        return stored, settings
    if asking.run != stored.id or asking.recipe is None:
        raise InputError(f"{settings.out} served an earlier run above. Choose another --out.")
    return stored._replace(recipe=asking.recipe), settings


def _stored(settings: Settings) -> _RunAbove | None:
    """What a resumed site knows of the run above, so that it can start while cut off."""
    assert settings.out
    if not (file := settings.out / UPSTREAM_FILE).is_file():
        return None
    try:
        stored = json.loads(file.read_bytes())  # format 2 names no optimizer
        return _RunAbove(
            bytes.fromhex(stored["run"]),
            {"optimizer": "sgd", **stored["recipe"]},
            load_schema(settings.out),
        )
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{file} is damaged. Remove it, and the site will ask again.") from None


def _ask_above(settings: Settings, above: _Above, meter: Meter) -> tuple[_RunAbove, Settings]:
    asking = SchemaClient(None, b"")
    above.exchange(asking)
    assert asking.recipe is not None
    if asking.run:
        return _RunAbove(asking.run, asking.recipe, asking.schema), settings
    merged, fitting = collect_schemas(
        None, _local(settings, asking.recipe), meter, asking.recipe.get("split", {})
    )
    above.exchange(SchemaClient(lambda _: merged, b""))
    return _ask_above(revised(settings, clients=fitting.clients), above, meter)


def _drive(
    server: ServerApp, accounts: Accounts, endpoint: Endpoint, above: _Above, run: bytes
) -> None:
    """Run the aggregator on this thread, and from when it is ready the client on another."""
    below = LiveDriver(server.node, endpoint, keepalive=server.settings.keepalive)
    drivers: list[LiveDriver] = []
    with ExitStack() as stack:

        def drive_above(driver: LiveDriver) -> None:
            try:
                driver.run()
            except SchemaOutdated:
                below.fail(FedmqError(_ANOTHER_RUN))
            except Exception as error:  # on this thread it would go unseen
                below.fail(error if isinstance(error, FedmqError) else FedmqError(repr(error)))

        def start_above() -> None:
            model, store = (
                (server.run.model.layout, server.origin),
                StateStore(server.run.store.folder / "uplink"),
            )
            app = make_uplink(
                *above,
                run,
                model,
                accounts,
                store,
                secrets.randbits(32),
                below.post,
            )
            link = Endpoint.parse(above.settings.broker, above.settings.credentials)
            drivers.append(
                driver := LiveDriver(
                    app.node, link, keepalive=above.settings.keepalive, will=app.will
                )
            )
            thread = threading.Thread(target=drive_above, args=[driver], daemon=True)
            thread.start()
            stack.callback(thread.join)
            stack.callback(driver.fail, FedmqError("The site has stopped."))

        def post_up(event: Posted) -> None:
            drivers[0].post(event)

        server.link_up(post_up, start_above)
        log.info("Serving devices at %s.", endpoint)
        below.run()
