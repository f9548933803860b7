"""Models, losses and labels as people really write them."""

import pytest
import torch
from support import blobs, same_weights
from torch import nn
from torch.nn import functional
from torch.nn.utils.parametrizations import weight_norm

import fedmq
from fedmq import InputError, Task
from fedmq_shared.torch.fedfa.stages import find_stages


def pairs(seed, relabel):
    data = blobs(90, seed)
    return list(zip(data.values, relabel(torch.from_numpy(data.labels)), strict=True))


def trained(task, relabel=lambda y: y):
    shards = [pairs(seed, relabel) for seed in range(2)]
    settings = {"rounds": 8, "learning_rate": 0.1, "policy": "always", "threads": 2}
    return fedmq.simulate(task, clients=shards, validation=pairs(9, relabel), **settings)


class TwoHeaded(nn.Linear):
    def __init__(self):
        super().__init__(6, 3)

    def forward(self, inputs):
        return {"size": self.weight.norm(), "logits": super().forward(inputs)}


def first(y):
    return (y == 0).float()[:, None]


CASES = {
    "one logit": (Task(lambda: nn.Linear(6, 1), nn.BCEWithLogitsLoss()), first),
    "a chance": (Task(lambda: nn.Sequential(nn.Linear(6, 1), nn.Sigmoid()), nn.BCELoss()), first),
    "one-hot": (
        Task(lambda: nn.Linear(6, 3), nn.CrossEntropyLoss()),
        lambda y: functional.one_hot(y).float(),
    ),
    "a column": (Task(lambda: nn.Linear(6, 3)), lambda y: y[:, None]),
    "ignored": (Task(lambda: nn.Linear(6, 3)), lambda y: y.masked_fill(y == 2, -100)),
    "a dict": (Task(TwoHeaded), lambda y: y),
    "a dict, own loss": (
        Task(
            TwoHeaded, lambda out, y: functional.cross_entropy(out["logits"], y) + out["size"] / 99
        ),
        lambda y: y,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_classifier_is_scored_as_one(case):
    result = trained(*CASES[case])
    assert result.summary["metric"] == "accuracy" and 0.8 < result.accuracy <= 1  # a guess: 0.67


def test_a_factory_that_hands_out_one_module_leaves_it_alone():
    net = nn.Linear(6, 3)
    before = net.weight.detach().clone()
    result = trained(Task(lambda: net))
    assert torch.equal(net.weight, before) and result.accuracy > 0.9


def test_lazy_layers_follow_the_seed():
    assert same_weights(*(trained(Task(lambda: nn.LazyLinear(3))).model for _ in range(2)))


def test_fedfa_finds_a_parametrised_convolution():
    model = nn.Sequential(weight_norm(nn.Conv1d(4, 4, 3)))
    (stage,) = find_stages(model, lambda: model(torch.zeros(2, 4, 9)))
    assert stage.module is model[0]


@pytest.mark.parametrize(
    ("task", "data", "cause"),
    [
        (Task(nn.Linear), [([0.0], 0)], "no arguments"),
        (Task(TwoHeaded), [([0.0], 0), ([0.0, 1.0], 1)], "does not fit clients"),
        (Task(TwoHeaded), [([0.0] * 6, 1), ([0.0] * 6, -1)], "labels from -1 to 1"),
        (Task(lambda: nn.LazyLinear(3)), [([0.0], 0)], "Give validation data"),
    ],
)
def test_what_cannot_work_is_named(task, data, cause):
    with pytest.raises(InputError, match=cause):
        fedmq.simulate(task, clients=[data])
