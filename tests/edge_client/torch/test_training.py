import numpy as np
import pytest
import torch
from support import LINEAR, blobs, request

from fedmq_client.torch.trainer import TorchTrainer
from fedmq_shared.errors import InputError


def test_the_logit_offset_keeps_a_missing_class_from_being_unlearned():
    data = blobs(90)
    trainer = TorchTrainer(LINEAR, data.subset(np.flatnonzero(data.labels < 2)), "cpu")

    def bias_change(offset):
        delta = trainer.train(request(trainer.initial_weights(0), logit_offset=offset)).delta
        return trainer.layout.split(delta)["bias"][2]

    assert bias_change(False) < 4 * bias_change(True) < 0


def test_new_data_replaces_the_old_unless_it_does_not_fit():
    trainer, more = TorchTrainer(LINEAR, blobs(30), "cpu"), blobs(61, seed=1)
    trainer.use(more)
    with pytest.raises(InputError, match="does not fit"):
        trainer.use(blobs(9, shape=(5,)))
    assert trainer.examples == 61 and trainer.class_counts.tolist() == [21, 20, 20]
    weights = trainer.initial_weights(0)
    expected = TorchTrainer(LINEAR, more, "cpu").train(request(weights)).delta
    assert np.array_equal(trainer.train(request(weights)).delta, expected)


def test_evaluation_is_of_the_given_weights_and_data():
    trainer, data = TorchTrainer(LINEAR, blobs(30), "cpu"), blobs(50, seed=1)
    weights = trainer.initial_weights(7)
    tensors = trainer.layout.split(weights.vector)
    logits = data.values @ tensors["weight"].T + tensors["bias"]
    loss = torch.nn.functional.cross_entropy(torch.tensor(logits), torch.tensor(data.labels))
    accuracy = np.mean(logits.argmax(1) == data.labels)
    assert trainer.evaluate(weights, data) == pytest.approx((accuracy, float(loss)))
    np.testing.assert_allclose(trainer.outputs(weights, data), logits, atol=1e-5)
    assert not trainer.can_augment
