"""The watch on a device's data, with a judge that calls any value over 5 unusual."""

import numpy as np

from fedmq_client.continual.drift import DriftWatch
from fedmq_shared.dataset import ArrayDataset, Unlabelled


class Device:
    def __init__(self, count, *, labelled=False):
        self.values, self.labelled, self.round, self.rotated = [0.0] * count, labelled, 1, 0
        self.watch = DriftWatch(self.data(), {})
        self.watch.findings.clear()

    def data(self):
        rows = np.arange(self.rotated, len(self.values))
        values = np.column_stack([np.array(self.values)[rows], rows]).astype("f4")
        data = ArrayDataset(values, rows % 2) if self.labelled else Unlabelled(values, 0, 1)
        data.keys = data.row_keys = (rows * 7919 % 100_003).astype("u8")  # in no order
        return data

    def add(self, value, count, *, is_resting=True):
        """The kinds of what it finds, apart from new data."""
        self.values += [value] * count
        self.round += 1
        self.watch.take(self.data())
        self.watch.review(
            lambda _: lambda block: (block.values[:, 0] > 5).mean() > 0.25,
            self.round,
            is_resting=is_resting,
        )
        self.found, self.watch.findings = self.watch.findings, []
        return [kind for kind, *_ in self.found if kind != "new"]

    def learns(self, value):
        return int((self.watch.normal().values[:, 0] == value).sum())


def test_examples_are_offered_once_they_have_grown_by_a_tenth():
    device = Device(400)
    device.add(0, 32)
    assert device.found == []
    device.add(0, 16)
    assert device.found == [("new", 448, 48)]


def test_a_new_device_offers_its_examples_each_time_that_they_double():
    device, found = Device(32), []
    for _ in range(6):
        device.add(0, 16)
        found += device.found
    assert found == [("new", 64, 32), ("new", 128, 64)]


def test_a_fault_is_never_learned_even_after_a_restart_and_a_rotation():
    device = Device(400)
    assert device.add(9, 240) == ["unusual"]
    assert device.learns(9) == 0
    assert device.add(0, 32) == ["passed"]
    device.rotated = 300
    device.watch = DriftWatch(device.data(), device.watch.state_dict())
    assert device.add(0, 16) == []
    assert (device.learns(9), device.learns(0)) == (0, 100 + 48)


def test_a_change_lasts_once_it_is_half_as_long_as_what_was_normal():
    device = Device(1024)
    assert device.add(9, 496) == ["unusual"]
    assert device.add(9, 16) == ["lasted"]
    assert (device.learns(9), device.learns(0)) == (512, 0)


def test_after_a_shared_drift_old_examples_give_way_and_a_cycle_lengthens_the_memory():
    device = Device(400)
    device.add(9, 32)
    device.watch.share(device.round)
    assert (device.learns(9), device.learns(0)) == (32, 96)
    assert device.add(1, 96) == ["shared"]
    assert device.learns(0) == 0
    device.add(8, 32)
    device.watch.share(device.round)
    assert len(device.watch.normal()) == 256


def test_nothing_is_judged_or_learned_until_the_model_knows_what_is_normal():
    device = Device(100)
    assert device.add(0, 28, is_resting=False) == device.add(9, 64, is_resting=False) == []
    assert (device.learns(0), device.learns(9)) == (128, 0)
    assert device.add(9, 0) == ["unusual"]


def test_labelled_examples_are_learned_when_their_episode_ends():
    device = Device(400, labelled=True)
    assert device.add(9, 32) + device.add(0, 32) == ["unusual", "passed"]
    assert device.learns(9) == 32
