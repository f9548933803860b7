"""Devices that predict get better models, and never a worse one."""

import numpy as np
import pytest
import torch
from support import LINEAR, blobs, tiny
from torch import nn

from fedmq import Task
from fedmq.simulator import simulation
from fedmq_client.own_model.learner import Learner
from fedmq_client.own_model.rollout import offer
from fedmq_client.torch.trainer import TorchTrainer
from fedmq_shared.protocol.messages import InUse
from fedmq_shared.tensors.layout import Weights

WIDE = Task(lambda: nn.Sequential(nn.Linear(6, 100), nn.ReLU(), nn.Linear(100, 3)))


class InMemory:
    def __init__(self, trainer):
        self.trainer, self.weights, self.report, self.rounds = trainer, None, None, []

    def outputs(self, data):
        return self.weights and self.trainer.outputs(self.weights, data)

    def install(self, weights, threshold, run, round_):
        self.weights, self.report = weights.copy(), InUse(round_, 0, 0, threshold)
        self.rounds.append(round_)


def simulate(monkeypatch, **settings):
    """client-0 predicts, and never joins a round."""
    deployments, make = {}, simulation.ClientApp

    def with_deployment(equipment, name, *others, **options):
        if name == "client-0":
            deployments[name] = InMemory(equipment.learner.trainer)
            options |= {"deployment": deployments[name], "policy": "random:0"}
        return make(equipment, name, *others, **options)

    monkeypatch.setattr(simulation, "ClientApp", with_deployment)
    with tiny(task=WIDE, learning_rate=0.01, **settings).simulation() as run:
        return run.run(), deployments["client-0"], run.server.aggregator.status()


def test_a_device_that_skips_gets_better_models_within_a_hard_budget(monkeypatch):
    result, deployment, status = simulate(monkeypatch, rounds=24, budget=5000, hard_budget=True)
    rounds = result.summary["rounds"]
    assert max(row["bytes"] for row in rounds) <= 5000
    assert not any("client-0" in row["joined"] for row in rounds)
    assert len([each for each in deployment.rounds if each < 24]) >= 3
    assert deployment.trainer.evaluate(deployment.weights, blobs(90, 7)).score > 0.9
    assert status.in_use["client-0"].round in deployment.rounds


def test_a_private_device_predicts_and_tells_nothing_of_it(monkeypatch):
    _, deployment, status = simulate(monkeypatch, rounds=2, epsilon=8)
    assert deployment.rounds and not status.in_use


@pytest.mark.parametrize("personal", [{"local_layers": ["2"]}, {"fine_tune": 1}])
def test_the_model_in_use_is_the_personal_one(personal, monkeypatch):
    deployments, make = [], simulation.ClientApp

    def with_deployment(equipment, *others, **options):
        deployments.append(InMemory(equipment.learner.trainer))
        return make(equipment, *others, **options | {"deployment": deployments[-1]})

    monkeypatch.setattr(simulation, "ClientApp", with_deployment)
    result = tiny(2, WIDE, rounds=3, learning_rate=0.01, **personal).simulate()
    heads = [each.trainer.layout.tensors_of(each.weights)["2.weight"] for each in deployments]
    assert not np.allclose(*heads)
    assert not torch.allclose(torch.from_numpy(heads[0]), result.model[2].weight)


def test_a_model_that_does_worse_on_held_out_data_is_not_used():
    data = blobs(200)
    learner = Learner(TorchTrainer(LINEAR, data, "cpu"), data, share=0.2)
    centres = np.array([data.values[data.labels == label].mean(0) for label in range(3)])
    tensors = {"weight": centres, "bias": -np.square(centres).sum(1) / 2}
    nearest = learner.trainer.layout.join(tensors)
    deployment = InMemory(learner.trainer)
    for round_, factor in enumerate([np.nan, -1, 0.1, -1, 0.01, np.nan, 0.5], 1):
        offer(deployment, learner, Weights(factor * nearest, {}), b"run", round_)
    assert deployment.rounds == [2, 3, 7]
    for round_, factor in [(8, -1), (9, 0.1)]:  # less accurate; as accurate, with more loss
        offer(deployment, learner, Weights(factor * nearest, {}), b"run", round_, is_settled=True)
    assert deployment.rounds == [2, 3, 7, 9]
