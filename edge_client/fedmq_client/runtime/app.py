"""Puts a client together, for a device or for the simulator, and runs it against a broker."""

import logging
import secrets
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager

import numpy as np

from fedmq_broker.mqtt.driver import LiveDriver
from fedmq_broker.mqtt.endpoint import Endpoint
from fedmq_client.continual.watcher import Watcher
from fedmq_client.device import DeviceStatus, OwnerLimits, Sensors, warn_of_missing_sensors
from fedmq_client.own_model.rollout import Deployment
from fedmq_client.policy.controller import ParticipationController
from fedmq_client.policy.interfaces import Policy
from fedmq_client.privacy.account import PrivacyAccount
from fedmq_client.privacy.store import PrivacyStore
from fedmq_client.runtime.equipment import Equipment
from fedmq_client.runtime.identity import Trust, keep_name, name_in_use
from fedmq_client.runtime.node import node_for
from fedmq_client.runtime.policies import owners_policy
from fedmq_client.runtime.predicting import FolderDeployment
from fedmq_client.runtime.profiles import profile_of
from fedmq_client.session.client import Client
from fedmq_client.session.follower import Follower
from fedmq_client.sources.device import DeviceSource
from fedmq_client.state_store import StateStore
from fedmq_shared.config.loading import revised
from fedmq_shared.config.settings import Settings
from fedmq_shared.errors import InputError
from fedmq_shared.model_files import check_replaceable
from fedmq_shared.protocol.events import Tick
from fedmq_shared.protocol.signatures import Verifier
from fedmq_shared.storage.folders import check_client_folder, sole_use_of
from fedmq_shared.user_code.importing import Objects
from fedmq_shared.user_state import device_folder

log = logging.getLogger("fedmq.client")


class ClientApp:
    """A client with its policy and its node.

    `schema_run` is the run that its schema or its model came from, if either did. Only a
    simulation may ask for `seeds_noise`.
    """

    def __init__(
        self,
        equipment: Equipment,
        name: str,
        settings: Settings,
        verifier: Verifier,
        *,
        policy: Policy | str | None,
        store: StateStore,
        sensors: Callable[[], DeviceStatus],
        instance: int,
        policy_store: StateStore | None = None,
        privacy_store: PrivacyStore | None = None,
        seeds_noise: bool = False,
        schema_run: bytes | None = None,
        deployment: Deployment | None = None,
    ) -> None:
        trainer = equipment.learner.trainer
        choosing, training = np.random.default_rng([settings.seed, *name.encode()]).spawn(2)
        limits = limits_of(settings)
        controller = ParticipationController(
            name, trainer.class_counts, policy, limits, sensors, policy_store or store, choosing
        )
        privacy = PrivacyAccount(
            settings.privacy_budget,
            privacy_store or PrivacyStore(),
            equipment.prepare_privacy,
            seeds_noise=seeds_noise,
        )
        source = DeviceSource(
            equipment.learner,
            privacy,
            store,
            training,
            equipment.keep,
            keeps_any=settings.wants_final_model,
            deployment=deployment,
        )
        self.client = Client(source, controller, store, instance, store.run_id(), schema_run)
        self.client.follower = Follower(source, controller)
        watcher = Watcher(self.client, equipment.learner, store)
        self.node, self.will = node_for(self.client, settings, verifier, equipment.engine, watcher)


def limits_of(settings: Settings) -> OwnerLimits:
    return OwnerLimits(settings.min_battery, settings.max_temperature, settings.daily_bytes)


@contextmanager
def open_device(settings: Settings) -> Iterator[tuple[Settings, Verifier]]:
    """Check what a client needs before it connects, and keep others out of its folder.

    Gives the settings with the device's name and its owner's privacy budget, and the check of its
    aggregator's signatures.
    """
    Endpoint.parse(settings.broker, settings.credentials)
    warn_of_missing_sensors(settings.min_battery, settings.max_temperature)
    with ExitStack() as stack:
        if settings.out:
            check_client_folder(settings.out)
            if settings.wants_final_model or settings.predictions:
                check_replaceable(settings.out)
            stack.enter_context(sole_use_of(settings.out))
        settings = stack.enter_context(name_in_use(settings))
        keep_name(settings)
        settings = _with_kept_budget(settings)
        yield settings, Trust(settings).verifier


def _with_kept_budget(settings: Settings) -> Settings:
    """The settings with the budget that the owner gives now, or else the one given last."""
    assert settings.name
    with closing(PrivacyStore.of_device(settings.name, settings.out)) as account:
        if not (account.exists or settings.epsilon):
            return settings
        account.claim()
        if account.is_budget_unknown and not settings.is_given("epsilon"):
            raise InputError(
                f"{settings.name} has trained privately, and its account does not say whether its "
                "owner set a budget. Start it once with its --epsilon, or with --epsilon none to "
                "let runs train it in the clear."
            )
        kept = account.budget
        if kept and not settings.is_given("epsilon"):
            settings = revised(settings, epsilon=kept.epsilon, delta=kept.delta)
        elif kept and not settings.is_given("delta"):
            settings = revised(settings, delta=kept.delta)
        account.set_budget(settings.privacy_budget)
    if settings.epsilon:
        text = "The budget of ε = %g and δ = %g stays with %s, until --epsilon none lifts it."
        log.info(text, settings.epsilon, settings.delta, settings.name)
    return settings


def drive_client(
    equipment: Equipment,
    settings: Settings,
    verifier: Verifier,
    schema_run: bytes | None = None,
    objects: Objects | None = None,
    deployment: FolderDeployment | None = None,
) -> None:
    """Run a client against a real broker, until the run finishes."""
    profile, policy_folder = profile_of(settings), settings.out
    if settings.daily_bytes and not policy_folder:  # the day's count must outlast this run
        policy_folder = device_folder(profile.name)
    with closing(PrivacyStore.of_device(profile.name, settings.out)) as account:
        app = ClientApp(
            equipment,
            profile.name,
            settings,
            verifier,
            policy=owners_policy(settings, objects or {}),
            store=StateStore(settings.out),
            sensors=Sensors(),
            instance=secrets.randbits(32),
            policy_store=StateStore(policy_folder),
            privacy_store=account,
            schema_run=schema_run,
            deployment=deployment,
        )
        endpoint = Endpoint.parse(settings.broker, settings.credentials)
        driver = LiveDriver(app.node, endpoint, keepalive=settings.keepalive, will=app.will)
        driver.slowdown = profile.slowdown
        if deployment:
            deployment.service.on_report = lambda: driver.post(Tick())
        try:
            driver.run(on_leaving=app.client.interrupt)
        finally:
            if deployment:
                deployment.service.on_report = lambda: None
            app.client.save()
