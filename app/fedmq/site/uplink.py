"""A site's side towards the aggregator above: a client whose training is the site's local round."""

import copy
from collections.abc import Callable
from typing import cast

import numpy as np

from fedmq.site.accounts import Accounts
from fedmq_client.device import DeviceStatus
from fedmq_client.interfaces import Trainer, TrainResult
from fedmq_client.runtime.app import ClientApp
from fedmq_client.runtime.equipment import Equipment
from fedmq_client.session.learner import Learner
from fedmq_client.state_store import StateStore
from fedmq_shared.config.settings import Settings
from fedmq_shared.errors import FedmqError
from fedmq_shared.handoffs import Ended, Fetched, Finishing, Idle, Paid, Pooled, Scored
from fedmq_shared.protocol import messages
from fedmq_shared.protocol.events import (
    Action,
    Event,
    Finished,
    Middleware,
    Posted,
    Received,
    Send,
    Work,
)
from fedmq_shared.protocol.messages import Announcement, Welcome
from fedmq_shared.protocol.signatures import Verifier
from fedmq_shared.protocol.topics import AGGREGATOR
from fedmq_shared.tensors.layout import Layout, Weights
from fedmq_shared.tensors.packing import unpack_tensors


class _Devices:
    """What the client's state machine reads of a trainer. It is never asked to train."""

    can_augment = False

    def __init__(self, layout: Layout, origin: Weights, examples: int) -> None:
        self.layout = layout
        self.examples = examples
        self.class_counts = np.array([examples])
        self._origin = origin

    def initial_weights(self, seed: int) -> Weights:
        return self._origin


class Uplink(Middleware):
    """Hands the client's work to the site's devices, and what it is paid to their ledger."""

    def __init__(
        self,
        app: ClientApp,
        devices: _Devices,
        run: bytes,
        in_flight: Pooled | None,
        post_down: Callable[[Posted], None],
    ) -> None:
        super().__init__(app.client)
        self._client = app.client
        self._devices = devices
        self._run = run
        self._post_down = post_down
        self._pooled = in_flight
        self._must_resend = in_flight is not None
        self._withheld: list[Event] = []  # until then, so that it joins no new round first
        self._began_at = 0.0
        self._final: Weights | None = None
        self._has_ended = False

    @property
    def done(self) -> bool:
        return self._has_ended

    def handle(self, event: Event, now: float) -> list[Action]:
        match event:
            case Received(_, Announcement() as news) if news.run != self._run:
                raise FedmqError("The aggregator above has begun another run. Use another --out.")
            case Received(_, Announcement(phase="finished") as news):
                total = dict(news.site_pay).get(self._client.controller.name)
                self._post_down(Posted(Ended(total, self._final)))
                self._has_ended = True
                return []
            case Received(_, Announcement()) if self._must_resend:
                self._withheld = [event]
                return []
            case Received(sender, Welcome() as welcome, size):
                # The devices keep these for themselves.
                config = welcome.config._replace(local_layers=(), fine_tune=0.0)
                plain = welcome._replace(config=config, privacy=None, holdout=0.0)
                return self._pass(Received(sender, plain, size), now) + self._resend(now)
            case Received(_, messages.Final() as final):
                self._final = self._devices.layout.weights_from(unpack_tensors(final.weights))
                self._post_down(Posted(Finishing(self._final)))
                return []
            case Posted(Scored(result)):
                return [Send(AGGREGATOR, result)]
            case Received(_, messages.Receipt(round_) | messages.Declined(round_) as answer):
                receipt = answer if isinstance(answer, messages.Receipt) else None
                self._post_down(Posted(Paid(round_, receipt)))
            case Posted(Pooled() as pooled):
                return self._report(pooled, now)
            case Posted(Idle()):
                return self._pass(Finished(FedmqError("no device trained"), 0.0, 0.0), now)
        return self._pass(event, now)

    def _resend(self, now: float) -> list[Action]:
        """Send again what an earlier process may have sent. The aggregator counts it once."""
        if not (self._must_resend and self._pooled):
            return []
        self._must_resend, self._began_at = False, now
        self._client.resume(self._pooled.announcement, self._pooled.version, now)
        actions = self._report(self._pooled, now)
        return actions + [action for event in self._withheld for action in self._pass(event, now)]

    def _report(self, pooled: Pooled, now: float) -> list[Action]:
        assert self._client.updater
        self._pooled, self._devices.examples = pooled, pooled.examples
        encoded = self._client.updater.encoded(
            TrainResult(pooled.change.vector, pooled.change.buffers, {}),
            pooled.announcement.density,
        )
        firsts = [pooled.evaluation, pooled.wants_final and messages.Collect(self._run)]
        actions: list[Action] = [Send(AGGREGATOR, message) for message in firsts if message]
        return actions + self._pass(Finished(encoded, now - self._began_at, 0.0), now)

    def _pass(self, event: Event, now: float) -> list[Action]:
        actions: list[Action] = []
        for action in self.inner.handle(event, now):
            match action:
                case Work():
                    self._hand_down(now)
                    continue
                case Send(peer, messages.Hello() as hello):
                    can = (*hello.capabilities, messages.SITE, messages.DP_SGD)
                    action = Send(peer, hello._replace(capabilities=can))
                case Send(peer, messages.Update() as update, wait) if pooled := self._pooled:
                    telemetry = update.telemetry._replace(epsilon=pooled.epsilon)
                    update = update._replace(telemetry=telemetry, devices=pooled.devices)
                    action = Send(peer, update, wait)
            actions.append(action)
        return actions

    def _hand_down(self, now: float) -> None:
        joined, updater, self._began_at = self._client.joined, self._client.updater, now
        assert joined and updater and joined.version is not None
        held = updater.replica.weights
        assert held
        weights = Weights(held.vector.copy(), dict(held.buffers))
        self._post_down(Posted(Fetched(joined.announcement, joined.version, weights)))


def make_uplink(
    name: str,
    settings: Settings,
    verifier: Verifier,
    run: bytes,
    model: tuple[Layout, Weights],
    accounts: Accounts,
    store: StateStore,
    instance: int,
    post_down: Callable[[Posted], None],
) -> ClientApp:
    """A client whose node runs an `Uplink`. `model` is the layout and version 0."""
    devices = _Devices(*model, accounts.examples)
    equipment = Equipment(Learner(cast(Trainer, devices)))
    app = ClientApp(
        equipment,
        name,
        settings,
        verifier,
        policy=None,
        store=store,
        sensors=DeviceStatus,
        instance=instance,
    )
    in_flight = accounts.in_flight and copy.deepcopy(accounts.in_flight)
    app.node.role = Uplink(app, devices, run, in_flight, post_down)
    return app
