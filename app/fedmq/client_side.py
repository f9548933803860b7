"""Puts a client together, for a device or for the simulator."""

import copy
from collections.abc import Callable

import numpy as np

from fedmq.cast import Part
from fedmq.keepsake import Keepsake
from fedmq_broker.node import Node, Packet
from fedmq_client.chooser import Chooser, make_policy
from fedmq_client.client import Client
from fedmq_client.collector import Collector
from fedmq_client.learner import Learner
from fedmq_client.memory import Memory
from fedmq_client.misbehaviour import Misbehaving, corrupted_labels
from fedmq_client.trainer import Trainer
from fedmq_client.vitals import OwnerLimits, Vitals
from fedmq_shared import wire
from fedmq_shared.examples import Examples
from fedmq_shared.machine import Role
from fedmq_shared.settings import Settings
from fedmq_shared.task import Task
from fedmq_shared.topics import Address, Topics


def make_learner(task: Task, data: Examples, part: Part, settings: Settings) -> Learner:
    trainer = Trainer(task, data, settings.device)
    if part.kind == "honest":
        return trainer
    rng = np.random.default_rng([settings.seed, *part.name.encode(), 0])
    corrupted = copy.copy(data)
    corrupted.labels = corrupted_labels(part.kind, data.labels, trainer.outputs, rng)
    return Misbehaving(Trainer(task, corrupted, settings.device), part.kind)


class ClientSide:
    def __init__(
        self,
        learner: Learner,
        name: str,
        settings: Settings,
        *,
        memory: Memory,
        sensors: Callable[[], Vitals],
        instance: int,
        keepsake: Keepsake | None = None,
    ) -> None:
        choosing, training = np.random.default_rng([settings.seed, *name.encode()]).spawn(2)
        policy = make_policy(settings.policy, learner.class_counts, choosing)
        limits = OwnerLimits(settings.min_battery, settings.max_temperature, settings.daily_bytes)
        chooser = Chooser(policy, limits, sensors, memory)
        self.client = Client(learner, chooser, memory, training, instance)
        topics = Topics(settings.federation)
        self.will = Packet(topics.up(name), wire.encode(self.client.farewell))
        role: Role = self.client
        if keepsake and keepsake.wanted:
            role = Collector(role, learner.layout, keepsake.take)
        self.node = Node(
            role,
            Address(topics, name),
            chunk_size=settings.chunk_size,
            parcel_limit=learner.layout.parcel_limit,
        )
