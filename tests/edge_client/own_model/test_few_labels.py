"""A device's score of a regression shows nothing of a handful of labels."""

import numpy as np
import pytest
from torch import nn

from fedmq import Task
from fedmq_client.own_model.learner import Learner
from fedmq_client.torch.trainer import TorchTrainer
from fedmq_shared.dataset import ArrayDataset
from fedmq_shared.protocol.messages import EvalResult
from fedmq_shared.torch.model import TorchModel


@pytest.mark.parametrize(("count", "is_told"), [(25, False), (100, True)])
def test_a_regression_is_scored_only_on_enough_examples(count, is_told):
    rng, task = np.random.default_rng(0), Task(lambda: nn.Linear(2, 1))
    data = ArrayDataset(rng.normal(size=(count, 2)), rng.normal(size=count))
    learner = Learner(TorchTrainer(task, data, "cpu"), data, share=0.2)
    result = learner.score(TorchModel(task, 0, "cpu", data).read())
    assert (result != EvalResult(None, 0)) == (result.label_moments is not None) == is_told
