import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import blobs, request
from torch import nn

from fedmq import Task
from fedmq.models.built_in import cnn
from fedmq_client.torch.fedfa.alignment import soft_histogram, symmetric_kl
from fedmq_client.torch.fedfa.augmentation import FedFA
from fedmq_client.torch.fedfa.redraw import Redraw, moments_of
from fedmq_client.torch.fedfa.stages import find_stages
from fedmq_client.torch.trainer import TorchTrainer
from fedmq_client.training.fedfa import FeatureStatistics, channel_weights, pooling_of
from fedmq_shared.state_dict import pack_state, unpack_state

CLASSES = np.array([0, 1, 0, 1, 1, 2, 0])


def over_the_batch(values):
    return values.var(0, correction=0)


def within_classes(values):
    return (2 * values[CLASSES == 0].var(0) + 2 * values[CLASSES == 1].var(0)) / 4


def as_in_the_paper(x, noise, variance):
    mean = x.mean((2, 3), keepdim=True)
    spread = (x.var((2, 3), correction=0, keepdim=True) + 1e-6).sqrt()
    new_mean, new_spread = (
        statistic + noise[:, row, :, None, None] * (variance(statistic) + 1e-6).sqrt()
        for row, statistic in enumerate((mean, spread))
    )
    return new_spread * (x - mean) / spread + new_mean


@pytest.mark.parametrize("xp", [np, torch])
@pytest.mark.parametrize("variance", [over_the_batch, within_classes])
def test_output_and_gradient_follow_the_formulas(variance, xp):
    torch.manual_seed(0)
    x, direction = torch.randn(7, 3, 4, 4, requires_grad=True), torch.randn(7, 3, 4, 4)
    noise = torch.randn(7, 2, 3)
    means, divisor = pooling_of(7, CLASSES, within_classes=variance is within_classes)
    means = None if means is None else xp.asarray(means)
    ours = Redraw.apply(x, moments_of(x, xp), xp.asarray(noise), means, divisor)
    theirs = as_in_the_paper(x, noise, variance)
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
    gradients = [torch.autograd.grad(y, x, direction)[0] for y in (ours, theirs)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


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


def test_histograms_and_their_divergence():
    pooled = torch.tensor([0.0, 0.5, 1.0]).view(3, 1, 1)  # positions 0, 3.5 and 7
    shares = soft_histogram(pooled)[0] * 1.08 - 0.01
    assert shares.tolist() == pytest.approx([1 / 3, 0, 0, 1 / 6, 1 / 6, 0, 0, 1 / 3], abs=1e-4)
    ours, theirs = torch.tensor([[0.5, 0.5]]), torch.tensor([[0.25, 0.75]])
    assert symmetric_kl(ours, theirs).item() == pytest.approx(math.log(3) / 8)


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
    fedfa = FedFA(stages, statistics, request(None, seed=2))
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
