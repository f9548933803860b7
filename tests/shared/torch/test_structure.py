"""Which optimizer a run takes, by its model and by its settings."""

import pytest
import torch
from support import LINEAR, tiny
from torch import nn

from fedmq import Task
from fedmq_shared.config import stored
from fedmq_shared.config.loading import resolve
from fedmq_shared.config.presets import PRESETS
from fedmq_shared.config.roles import SIMULATION
from fedmq_shared.torch.model import TorchModel
from fedmq_shared.torch.structure import optimizer_for


def beside(*layers):
    return nn.ModuleList(layers)


def frozen(layer):
    return layer.requires_grad_(False)


def normed():
    return nn.Sequential(nn.LayerNorm(6), nn.Linear(6, 3))


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (lambda: beside(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Linear(8, 2)), "sgd"),
        (lambda: beside(frozen(nn.Linear(8, 8)), nn.Linear(8, 2)), "sgd"),
        (lambda: beside(nn.Linear(9, 8), nn.Linear(9, 2), nn.Linear(2, 8)), "sgd"),
        (lambda: beside(frozen(nn.Linear(9, 8)), nn.Linear(9, 2), nn.Linear(2, 8)), "muon"),
        (
            lambda: beside(frozen(nn.Conv1d(4, 8, 3)), nn.Conv1d(4, 2, 3), nn.Conv1d(2, 8, 1)),
            "muon",
        ),
        (lambda: nn.GRU(3, 4), "muon"),
        (lambda: nn.LSTMCell(3, 4), "muon"),
        (lambda: nn.MultiheadAttention(4, 2), "muon"),
    ],
)
def test_auto_goes_by_the_layers_and_their_shapes(model, expected):
    assert optimizer_for(TorchModel(Task(model), 0, "cpu", None)) == expected
    assert (
        optimizer_for(TorchModel(Task(model, optimizer=torch.optim.Adam), 0, "cpu", None)) == "sgd"
    )


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, ("auto", 0.03, 0.9)),
        ({"horizon": 1, "window": 2}, ("auto", 0.01, 0.9)),
        ({"learning_rate": 0.1}, ("sgd", 0.1, 0.9)),
        ({"momentum": 0}, ("sgd", 0.03, 0)),
        ({"epsilon": 3}, ("sgd", 1, 0)),
        ({"optimizer": "adam"}, ("adam", 0.003, 0.9)),
        ({"optimizer": "adam", "epsilon": 3}, ("adam", 0.003, 0.9)),
        ({"optimizer": "muon", "epsilon": 3}, ("muon", 0.03, 0.9)),
        ({"optimizer": "muon", "learning_rate": 0.1}, ("muon", 0.1, 0.9)),
    ],
    ids=str,
)
def test_what_follows_from_the_settings(given, expected):
    settings = resolve(given)
    assert (settings.optimizer, settings.learning_rate, settings.momentum) == expected


def test_the_presets_keep_sgd():
    assert {resolve({"preset": name}).optimizer for name in PRESETS} == {"sgd"}


@pytest.mark.parametrize(
    ("task", "chosen", "other"), [(LINEAR, "sgd", "muon"), (Task(normed), "muon", "sgd")]
)
def test_clients_train_with_what_auto_chose(task, chosen, other):
    auto, same, different = (
        nn.utils.parameters_to_vector(
            tiny(2, task, rounds=2, policy="always", optimizer=name).simulate().model.parameters()
        )
        for name in ("auto", chosen, other)
    )
    assert auto.equal(same) and not auto.equal(different)


@pytest.mark.parametrize(("is_older", "expected"), [(False, "auto"), (True, "sgd")])
def test_a_stored_run_keeps_its_optimizer(is_older, expected, tmp_path):
    stored.save_settings(tmp_path, resolve({}), names_data=True)
    file = tmp_path / stored.FILE
    (tmp_path / "run.sqlite").touch()
    if is_older:
        file.write_text(file.read_text().replace('optimizer = "auto"\n', ""))
    for more in {}, {"learning_rate": 0.01}:
        assert resolve({"out": tmp_path} | more, role=SIMULATION).optimizer == expected
