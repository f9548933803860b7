"""Runs a command-line client: it learns a run's recipe, schema and model, and takes part."""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from fedmq_broker.mqtt.exchange import exchange
from fedmq_client.continual.onlooker import Onlooker
from fedmq_client.device import Sensors
from fedmq_client.joining.graphs import GraphClient
from fedmq_client.joining.schema import SchemaClient, SchemaOutdated
from fedmq_client.joining.stand_by import StandBy
from fedmq_client.onnx.trainer import OnnxTrainer
from fedmq_client.policy.controller import ParticipationController
from fedmq_client.prediction.service import PredictionService
from fedmq_client.runtime.app import drive_client, limits_of, open_device
from fedmq_client.runtime.equipment import equip
from fedmq_client.runtime.final_model import FinalModelKeeper, MakeGraph
from fedmq_client.runtime.own_data import Examples, OwnData, open_data
from fedmq_client.runtime.predicting import FolderDeployment, Load, load_graph, predicting
from fedmq_client.runtime.profiles import profile_of
from fedmq_client.state_store import StateStore
from fedmq_shared import __version__
from fedmq_shared.config.loading import revised
from fedmq_shared.config.recipe import MODEL, OWN_CODE, Recipe, unset_in
from fedmq_shared.config.settings import Settings
from fedmq_shared.data.tables.formats.damage import TooFewRows
from fedmq_shared.dataset import Dataset
from fedmq_shared.errors import InputError, PeerError
from fedmq_shared.graphs.bundle import MAX_BYTES, unpack_bundle
from fedmq_shared.protocol.events import StateMachine
from fedmq_shared.protocol.messages import Status
from fedmq_shared.protocol.signatures import Verifier
from fedmq_shared.schema import Schema

if TYPE_CHECKING:
    from fedmq_client.torch.trainer import TorchTrainer

log = logging.getLogger("fedmq.client")

READINGS_SECONDS = 3.0

NamedTrainer = Callable[[Settings, Schema | None, Dataset], tuple["TorchTrainer", MakeGraph]]
"""Builds a PyTorch trainer for the model that the settings name, and the maker of its graph."""


def join(
    settings: Settings, named_trainer: NamedTrainer | None = None, load: Load = load_graph
) -> None:
    """Take part until a run finishes, or with `stay` in one run after another.

    With no `named_trainer`, the device trains the graphs that the aggregator sends.
    """
    if settings.predictions and not settings.is_given("stay"):
        settings = revised(settings, stay=True)
    with (
        open_device(settings) as (settings, verifier),
        predicting(settings, load) as service,
        open_data(settings, service.wake if service else lambda: None) as data,
    ):
        device = _Device(settings, verifier, data, named_trainer, service, load)
        while True:
            try:
                device.take_part()
            except SchemaOutdated as news:
                log.info("%s Asking for its model, columns and scaling.", news)
            except (InputError, PeerError) as error:
                if not (settings.stay or (isinstance(error, TooFewRows) and data.is_live)):
                    raise
                device.stand_by(error)
            else:
                if not settings.stay:
                    return
                log.info("Waiting for the next run.")


class _Device:
    """The steps by which one device enters a run."""

    def __init__(
        self,
        settings: Settings,
        verifier: Verifier,
        data: OwnData,
        named_trainer: NamedTrainer | None,
        service: PredictionService | None,
        load: Load,
    ) -> None:
        self._settings = settings
        self._verifier = verifier
        self._data = data
        self._named_trainer = named_trainer
        self._service, self._load = service, load
        self._last_refusal = ""

    def take_part(self) -> None:
        store = StateStore(self._settings.out)
        asking = SchemaClient(self._data.describe, b"" if self._settings.stay else store.run_id())
        self._exchange(asking, "waiting for a run")
        if asking.has_finished:
            log.info("The run has finished.")
            store.save("run", {})
            return
        recipe = asking.recipe or {}
        self._train(self._data.examples(recipe, asking.schema), recipe, asking.run)

    def stand_by(self, error: Exception) -> None:
        """Sit out a run that does not suit this device. A fault of the link is raised again."""
        is_early = isinstance(error, TooFewRows)  # for the run's windows
        if (refusal := "too few" if is_early else str(error)) != self._last_refusal:
            text = "Waiting for more readings. %s" if is_early else "Sitting this run out. %s"
            log.warning(text, error)
        self._last_refusal = refusal
        self._data.forget()
        with suppress(SchemaOutdated):
            if self._service and self._look_on(self._service):
                return
            # The error's text may quote the data, so it stays in the log.
            waiting = StandBy(READINGS_SECONDS) if is_early else StandBy()
            self._exchange(waiting, "sitting a run out; see its log")

    def _look_on(self, service: PredictionService) -> bool:
        """Predict with the run's models for as long as only labels are lacking. Returns if so."""
        settings, asking = self._settings, SchemaClient(None, b"")
        self._exchange(asking, "waiting for a run")
        schema, can_train = asking.schema, partial(self._data.can_train, asking.recipe or {})
        if (
            not schema
            or schema.task == "anomaly"
            or can_train()
            or not self._data.can_predict(schema)
        ):
            return False
        try:
            bundle, layout = unpack_bundle(self._graphs(asking.run))
        except (InputError, PeerError) as error:
            log.warning("%s", error)
            return False
        settings = revised(settings, **unset_in(settings, asking.recipe or {}, MODEL))
        graph = bundle.evaluation.onnx
        keeper = FinalModelKeeper(layout, settings.out, (settings, schema), lambda _: graph)
        deployment = FolderDeployment(service, keeper, schema, load_graph)
        controller = ParticipationController(
            "",
            np.ones(1),
            "always",
            limits_of(settings),
            Sensors(),
            StateStore(settings.out),
            np.random.default_rng(0),
        )
        log.info("Until it can train, it takes the run's models and only predicts.")
        role = Onlooker(asking.run, layout, deployment, controller, can_train)
        self._exchange(role, "only predicting", layout.max_message_size)
        return True

    def _graphs(self, run: bytes) -> bytes:
        fetching = GraphClient(run)
        self._exchange(fetching, "fetching the model")
        return fetching.bundle

    def _train(self, examples: Examples, recipe: Recipe, run: bytes) -> None:
        data, schema, settings, grown = examples
        if not settings.is_given("model"):
            settings = revised(settings, **unset_in(settings, recipe, MODEL))
        trainer: TorchTrainer | OnnxTrainer
        if self._named_trainer and settings.model != OWN_CODE:
            trainer, make_graph = self._named_trainer(settings, schema, data)
        else:
            trainer = OnnxTrainer(
                self._graphs(run), data, threads=settings.threads, is_private=bool(settings.epsilon)
            )
            make_graph = trainer.graph_for
        keeper = FinalModelKeeper(trainer.layout, settings.out, (settings, schema), make_graph)
        profile, holdout = profile_of(settings), settings.holdout
        equipment = equip(
            trainer,
            data,
            profile,
            settings,
            holdout=holdout,
            keep=keeper,
            grown=grown,
            schema=schema,
        )
        self._last_refusal = ""
        deployment = None
        if self._service and schema:
            deployment = FolderDeployment(self._service, keeper, schema, self._load)
        elif self._service:
            log.warning("This run's models will not predict: one from Python names no columns.")
        drive_client(equipment, settings, self._verifier, run, deployment=deployment)

    def _exchange(self, role: StateMachine, state: str, most_bytes: int = MAX_BYTES) -> None:
        engine = "PyTorch" if self._named_trainer else "onnxruntime"

        def status(call: int) -> Status:
            return Status(call, __version__, engine, self._data.count, state)

        name = profile_of(self._settings).name
        exchange(role, name, self._verifier, self._settings, 2 * most_bytes, status)
