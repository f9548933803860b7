"""Puts an aggregator together, for a server or for the simulator."""

import logging
import platform
import secrets
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from fedmq.reporting import progress
from fedmq.reporting.curves import TensorBoard, progress_bar
from fedmq.reporting.dashboard.sidecar import dashboard_beside
from fedmq.runtime.energy import EnergyEstimate
from fedmq.runtime.preflight import check_fit, check_settings
from fedmq.runtime.results.result import Result
from fedmq.runtime.results.result_files import ResultFiles
from fedmq.runtime.server_spec import ServerSpec
from fedmq.runtime.table_migration import outdated_identity
from fedmq.runtime.tuning import TuningWatcher, changes_of, drop_overruled, retuned
from fedmq.user_code.rules import server_callbacks, server_invitations, server_rules
from fedmq_aggregator.evaluation.central import Evaluator
from fedmq_aggregator.mechanism.pipeline import RoundPipeline
from fedmq_aggregator.model.global_model import GlobalModel
from fedmq_aggregator.model.history import History
from fedmq_aggregator.model.momentum import BLIND_MOMENTUM
from fedmq_aggregator.records import ClosedRound
from fedmq_aggregator.server.aggregator import Aggregator
from fedmq_aggregator.server.final_model import Handover
from fedmq_aggregator.server.graphs import GraphServer
from fedmq_aggregator.server.run import Run
from fedmq_aggregator.server.schema import SchemaResponder
from fedmq_aggregator.server.states import State
from fedmq_aggregator.site.downlink import Downlink
from fedmq_aggregator.site.tuner import SiteTuner
from fedmq_aggregator.storage.diagnosis import why_untrained
from fedmq_aggregator.storage.display_names import save_display_names
from fedmq_aggregator.storage.presence import heartbeat
from fedmq_aggregator.storage.store import Store
from fedmq_aggregator.tuning.tuner import Tuner
from fedmq_aggregator.updates import sample_of
from fedmq_broker.mqtt.driver import LiveDriver
from fedmq_broker.mqtt.endpoint import Endpoint
from fedmq_broker.transport.node import Node
from fedmq_shared.compression.codecs import codec_for
from fedmq_shared.config.loading import revised
from fedmq_shared.config.recipe import pack_recipe
from fedmq_shared.config.settings import Settings
from fedmq_shared.config.specs import is_factory
from fedmq_shared.errors import FedmqError, InputError, Terminated
from fedmq_shared.model_files import GRAPH_FILE, save_description, save_graph
from fedmq_shared.protocol.events import Posted
from fedmq_shared.protocol.signatures import KEY_BYTES, Signer
from fedmq_shared.protocol.topics import AGGREGATOR, Address, Topics
from fedmq_shared.storage.folders import check_run_folder, sole_use_of
from fedmq_shared.tensors.layout import Layout, Weights
from fedmq_shared.torch.model import TorchModel
from fedmq_shared.torch.process import use_threads
from fedmq_shared.torch.structure import optimizer_for
from fedmq_shared.user_code.plug_in import PlugInError
from fedmq_shared.user_state import signer_for

log = logging.getLogger("fedmq")

SIMULATED_KEY = bytes(KEY_BYTES)


class ServerApp:
    """An aggregator with its model, rules and node, and the result files that it keeps current."""

    def __init__(
        self,
        spec: ServerSpec,
        settings: Settings,
        store: Store,
        fresh_id: bytes,
        signer: Signer | None = None,
    ) -> None:
        signer = signer or Signer(SIMULATED_KEY, settings.federation)
        self.public_key = signer.public_key
        settings = spec.suited(settings)
        self._spec = spec
        # As on devices and in `predict`, or random tensors outside its state_dict would differ.
        sample = spec.validation or spec.test
        network = TorchModel(spec.task, 0, settings.device, sample)
        if settings.seed:
            network.load(TorchModel(spec.task, settings.seed, settings.device, sample).read())
        if settings.optimizer == "auto" and not settings.epsilon:  # DP-SGD's rate suits only SGD
            settings = revised(settings, optimizer=optimizer_for(network, sample))
        self.settings = settings
        check_fit(spec, settings, network)
        self.origin = initial = network.read()
        pipeline = RoundPipeline(
            settings,
            _global_model(network.layout, initial, settings, bool(spec.validation)),
            Evaluator(network, spec.validation) if spec.validation else None,
            server_rules(settings, spec.objects, network.layout.size),
        )
        self.run = Run(
            SiteTuner(settings, pipeline) if spec.site else Tuner(settings, pipeline),
            server_callbacks(settings, spec.objects),
            {"site": spec.site} if spec.site else {},
            store,
            _identity(spec, settings),
            fresh_id,
            server_invitations(settings, spec.objects),
        )
        if settings.devices:
            self.run.joules_in = EnergyEstimate(settings.devices)
        self.results = ResultFiles(spec, self.run, network, settings)
        origin = initial if settings.local_layers or settings.fine_tune else None
        recipe = pack_recipe(
            settings,
            has_named_model=bool(spec.schema),
            holdout=self.run.holdout,
            split=spec.split_above,
        )
        self.aggregator = Aggregator(
            self.run,
            SchemaResponder(spec.schema, self.run.id, recipe),
            GraphServer(self.run.id, self._graphs),
            Handover(self.run, self.results.final_weights, origin),
        )
        self.aggregator.on_rest = self.results.on_rest
        self.node = Node(
            self.aggregator,
            Address(Topics(settings.federation), AGGREGATOR),
            signer,
            chunk_size=settings.chunk_size,
            max_message_size=network.layout.max_message_size,
        )
        drop_overruled(store.folder, settings)
        tuning = TuningWatcher(store.folder, self.retune)
        self.run.on_commit += [self._after_round, lambda _: tuning.check()]

    def link_up(self, post_up: Callable[[Posted], None], on_ready: Callable[[], None]) -> None:
        """Make a site follow the run above. `on_ready` starts the half that `post_up` reaches."""
        assert self._spec.site
        handover = self.aggregator.handover
        self.aggregator.site = Downlink(self.run, self._spec.site, handover, post_up, on_ready)

    def retune(
        self,
        changes: Mapping[str, Any],
        source: str = "the scenario",
        alpha_request: str | None = None,
    ) -> None:
        """Change budgets and prices between rounds, and record it."""
        before = self.settings
        self.settings = retuned(before, changes, len(self.aggregator.sessions.online))
        self.run.tuner.retune(self.settings)
        database, made = self.run.store.database, changes_of(before, self.settings, source)
        if self.aggregator.state is State.GATHERING:  # a restart applies the earlier ones again
            listed = {change.weight: change.new for _, change in database.changes()}
            made = [each for each in made if listed.get(each.weight, each.old) != each.new]
        if "alpha" in changes:
            made += self.run.tuner.reset_alpha(alpha_request)
        with database.transaction():
            database.add_changes(self.run.state.round, made)

    def write_results(self) -> Result:
        """Write the results of a run that has ended. One that accepted no update has failed."""
        self.aggregator.count_other_bytes()
        result = self.results.finish()
        if not self.run.model.version:
            cause = why_untrained(self.run.store.database)
            raise FedmqError(f"The model is untrained, as no update was accepted. {cause}")
        return result

    def _after_round(self, closed: ClosedRound) -> None:
        if self._spec.logs_rounds:
            names, rounds = self._spec.display_names, self.settings.rounds
            progress.show_round(closed.row, rounds, self.results.round_score(closed.row), names)
        self.results.after_round()

    def _graphs(self) -> bytes:
        from fedmq_aggregator.graphs import export_graphs
        from fedmq_shared.graphs.bundle import unpack_bundle

        spec, settings = self._spec, self.settings
        if not (sample := spec.sample):
            raise FedmqError("it has no validation data, which would show the inputs' shape")
        packed = export_graphs(spec.task, sample, settings.config, fedfa=settings.augment != "none")
        folder, graph = self.run.store.folder, unpack_bundle(packed)[0].evaluation
        if spec.schema and not (graph.noise or (folder / GRAPH_FILE).exists()):
            save_graph(folder, graph.onnx)  # so that such a device can predict with this folder too
        return packed


def _global_model(
    layout: Layout, initial: Weights, settings: Settings, has_validation: bool
) -> GlobalModel:
    entries = None if has_validation else sample_of(layout.size)
    return GlobalModel(
        layout,
        initial,
        codec_for(settings.codec, low_rank=settings.low_rank),
        momentum=BLIND_MOMENTUM if settings.server_momentum is None else settings.server_momentum,
        average_decay=settings.weight_average,
        history=History(layout.size, entries) if settings.screening else None,
    )


def _identity(spec: ServerSpec, settings: Settings) -> dict[str, object]:
    """What must stay the same when the run is resumed."""
    identity = {
        **spec.identity,
        "seed": settings.seed,
        "codec": settings.codec,
        "the validation data": spec.validation and spec.validation.fingerprint(),
        "the run's privacy": "on" if settings.epsilon else "off",
    }
    if digest := spec.validation and spec.validation.input_digest():
        identity["the hash of the validation inputs"] = digest
    return identity


def _versions() -> dict[str, str]:
    found = {
        "Python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
    }
    for package in ("fedmq", "torch", "numpy", "paho-mqtt"):
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


@contextmanager
def open_aggregator(
    spec: ServerSpec, settings: Settings, fresh_id: bytes, signer: Signer | None = None
) -> Iterator[ServerApp]:
    """Open the run in its folder, or in a temporary one. An interrupted run leaves results too."""
    check_settings(settings)
    with ExitStack() as stack:
        folder = settings.out or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.enter_context(sole_use_of(folder))
        check_run_folder(folder)
        outdated = outdated_identity(folder, spec.schema)
        store = stack.enter_context(
            Store(folder, durable=settings.out is not None, outdated=outdated)
        )
        stack.enter_context(store.database.explained())
        server = ServerApp(spec, settings, store, fresh_id, signer)
        store.add_other_bytes(spec.negotiation.sent, spec.negotiation.received)
        save_description(folder, settings, spec.schema)
        with store.database.transaction():
            store.database.set_fact("versions", _versions())
            save_display_names(store.database, spec.display_names)
        if settings.dashboard:  # it ends after the heartbeat, so that its page sees the run end
            stack.enter_context(dashboard_beside(folder, settings))
        stack.enter_context(heartbeat(folder, server.aggregator.status))
        _add_displays(stack, server, spec)
        try:
            yield server
        except (KeyboardInterrupt, Terminated, PlugInError):
            server.run.abort()
            server.results.finish()
            raise


def _add_displays(stack: ExitStack, server: ServerApp, spec: ServerSpec) -> None:
    run = server.run
    if spec.logs_rounds:
        progress.show_start(run, is_site=spec.site is not None)
    if spec.shows_bar:
        bar = progress_bar(run.state.round, run.settings.rounds, server.results.round_score)
        run.on_commit.append(stack.enter_context(bar))
    if server.settings.tensorboard:
        if server.settings.out is None:
            raise InputError("tensorboard writes into the run's folder. Give out= one.")
        board = TensorBoard(run.store.folder / "tensorboard", server.results.round_score)
        stack.enter_context(closing(board))
        run.on_commit.append(board.add)


def open_live(
    spec: ServerSpec, settings: Settings, signer: Signer | None = None
) -> AbstractContextManager[ServerApp]:
    signer = signer or signer_for(settings.federation, settings.credentials)
    return open_aggregator(spec, settings, secrets.token_bytes(4), signer)


def show_key(settings: Settings) -> None:
    """Log the public key, for the owner of a device that trusts another."""
    key = signer_for(settings.federation, settings.credentials).public_key
    log.info("This aggregator's key is %s.", key.hex())


def aggregate(spec: ServerSpec, settings: Settings) -> Result:
    """Run an aggregator on its own, against a real broker."""
    if is_factory(settings.policy):
        raise InputError(
            "An aggregator cannot send code to its clients. Give this --policy to each client."
        )
    endpoint = Endpoint.parse(settings.broker, settings.credentials)
    if settings.threads:
        use_threads(settings.threads)
    with open_live(spec, settings) as server:
        if not server.run.state.begun:
            count = settings.clients or 1
            awaited = f"{count} clients" if count > 1 else "the first client"
            log.info("Waiting for %s at %s.", awaited, endpoint)
        LiveDriver(server.node, endpoint, keepalive=settings.keepalive).run()
        return server.write_results()
