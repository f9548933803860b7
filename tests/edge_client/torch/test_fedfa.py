from dataclasses import replace

import numpy as np
import pytest
import torch
from support import blobs, request
from torch import nn

from fedmq import Task
from fedmq.models.built_in import cnn
from fedmq_client.torch.fedfa import FedFA
from fedmq_client.torch.trainer import TorchTrainer
from fedmq_client.training.fedfa import FeatureStatistics, channel_weights
from fedmq_shared.state_dict import pack_state, unpack_state
from fedmq_shared.torch.fedfa.stages import find_stages


def test_noise_has_the_fused_variance_and_moments_are_corrected_for_start_up():
    statistics = FeatureStatistics([2], "fedfa", {})
    statistics.adopt({"moments": np.sqrt([[1.0, 3.0], [0, 0]])})
    noise = statistics.draw_noise(0, 10**5, np.random.default_rng(2))
    np.testing.assert_allclose(noise.var(0), [[1.8, 2.2], [2, 2]], rtol=0.02)
    statistics.track_moments(0, np.float32([[1, 2], [3, 4]]))
    assert statistics.to_upload()["moments"].tolist() == [[1, 2], [3, 4]]


@pytest.mark.parametrize(("batch_size", "is_augmented"), [(4, False), (8, True)])
def test_within_classes_a_batch_needs_four_degrees_of_freedom(batch_size, is_augmented):
    trainer = TorchTrainer(Task(SharedPool), blobs(64, shape=(2, 16)), "cpu")
    plain, augmented = (
        request(trainer.initial_weights(0), augment=form, batch_size=batch_size)
        for form in ("none", "fedfa")
    )
    deltas = [trainer.train(replace(r, within_classes=True)).delta for r in (plain, augmented)]
    assert np.array_equal(*deltas) != is_augmented


def test_another_trainer_carries_on_from_the_state():
    first, second = (TorchTrainer(Task(SharedPool), blobs(99, shape=(2, 16)), "cpu") for _ in "12")
    weights, uneven = first.initial_weights(0), np.random.default_rng(0).random
    merged = {"moments": uneven((2, 10)), "histogram": uneven((6, 8))}
    first.train(request(weights, merged, augment="fedfa+"))
    second.load_state_dict(unpack_state(pack_state(first.state_dict())))
    ours, theirs = (t.train(request(weights, seed=1, augment="fedfa+")) for t in (first, second))
    np.testing.assert_equal(vars(ours), vars(theirs))
    assert second.can_augment


def test_channel_weights():
    # t = 1/2 and 3/4, so k = 2·t / (5/4).
    assert channel_weights(np.array([[1.0, 3.0], [0, 0]])).tolist() == [[0.8, 1.2], [1, 1]]


class SharedPool(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv1d(2, 4, 3), nn.Conv1d(4, 6, 3)
        self.pool, self.head = nn.MaxPool1d(2), nn.Linear(12, 3)

    def forward(self, x):
        return self.head(self.pool(self.second(self.pool(self.first(x).relu()))).flatten(1))


def test_stages_are_found_even_behind_a_shared_layer():
    model = SharedPool()
    stages = find_stages(model, lambda: model(torch.zeros(2, 2, 16)))
    assert stages == [(model.pool, 1, 4), (model.pool, 2, 6)]


def test_evaluation_and_state_dict_are_untouched():
    model, x = cnn((1, 28, 28), 10), torch.randn(4, 1, 28, 28)
    stages, statistics = (
        find_stages(model, lambda: model(x)),
        FeatureStatistics([16, 32], "fedfa+", {}),
    )
    fedfa = FedFA(model, stages, statistics, request(None, seed=2))
    keys, plain = list(model.state_dict()), model(x)
    with fedfa.attached(None):
        assert torch.equal(model(x), plain) and list(model.state_dict()) == keys
    with fedfa.attached(None):
        assert not torch.equal(model.train()(x), plain)
    assert torch.equal(model(x), plain)


def test_the_federations_statistics_change_what_is_learned():
    def delta(features):
        trainer = TorchTrainer(Task(SharedPool), blobs(64, shape=(2, 16)), "cpu")
        weights = trainer.initial_weights(0)
        return trainer.train(request(weights, features, augment="fedfa+", local_epochs=3)).delta

    uneven = np.random.default_rng(0).random
    assert np.array_equal(delta({}), delta({"moments": uneven((2, 99))}))
    assert not np.array_equal(delta({}), delta({"moments": uneven((2, 10))}))
    assert not np.array_equal(delta({}), delta({"histogram": uneven((6, 8))}))


def test_33_examples_with_batchnorm_and_a_1x1_map_train_without_nan():
    def model():
        stages = [nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.Conv2d(4, 3, 2), nn.BatchNorm2d(3)]
        return nn.Sequential(*stages, nn.Flatten())

    trainer = TorchTrainer(Task(model), blobs(33, shape=(1, 4, 4)), "cpu")
    learned = trainer.train(request(trainer.initial_weights(0), augment="fedfa+"))
    assert np.isfinite(learned.delta).all() and learned.delta.any()
    assert learned.buffers["1.num_batches_tracked"] == 2


def test_a_stage_that_ends_on_a_frozen_batchnorm_is_augmented_as_in_a_graph():
    def model():
        frozen = nn.BatchNorm1d(4).requires_grad_(False)
        return nn.Sequential(nn.Conv1d(2, 4, 3), frozen, nn.Conv1d(4, 3, 14), nn.Flatten())

    trainer = TorchTrainer(Task(model), blobs(64, shape=(2, 16)), "cpu")
    weights = trainer.initial_weights(0)
    plain, augmented = (trainer.train(request(weights, augment=a)) for a in ("none", "fedfa"))
    assert not np.array_equal(plain.delta, augmented.delta)
