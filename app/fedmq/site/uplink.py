"""A site's side towards the aggregator above: a client whose updates are local rounds."""

import copy
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fedmq_aggregator.site.accounts import Accounts
from fedmq_broker.transport.node import Node, Packet
from fedmq_client.device import DeviceStatus, OwnerLimits
from fedmq_client.policy.controller import ParticipationController
from fedmq_client.runtime.node import node_for
from fedmq_client.session.client import Client
from fedmq_client.sources.site import SiteSource
from fedmq_client.state_store import StateStore
from fedmq_shared.config.settings import Settings
from fedmq_shared.protocol.events import Posted
from fedmq_shared.protocol.signatures import Verifier
from fedmq_shared.tensors.layout import Layout, Weights


class Uplink(NamedTuple):
    """The node of a site's client, and its last will."""

    node: Node
    will: Packet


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
) -> Uplink:
    """`model` is the layout and version 0."""
    in_flight = copy.deepcopy(accounts.in_flight)
    source = SiteSource(name, *model, accounts.examples, in_flight, post_down)
    rng = np.random.default_rng([settings.seed, *name.encode()]).spawn(1)[0]
    controller = ParticipationController(
        name, np.array([accounts.examples]), None, OwnerLimits(), DeviceStatus, store, rng
    )
    client = Client(source, controller, store, instance, last_run=run, only_run=run)
    return Uplink(*node_for(client, settings, verifier, "its devices"))
