"""Runs with no end, on the virtual clock."""

import json
from dataclasses import replace

import numpy as np
import pytest
from support import blobs, entries, tiny

from fedmq import InputError
from fedmq.experiments.stress.arrivals import Arrivals
from fedmq.simulator.streams import Stream, turned
from fedmq_aggregator.server.states import State
from fedmq_aggregator.storage.drift_log import read_drift_log
from fedmq_client import state_store
from fedmq_client.privacy.account import PrivacyAccount
from fedmq_client.privacy.store import PrivacyStore
from fedmq_shared.config.loading import resolve
from fedmq_shared.config.roles import AGGREGATOR
from fedmq_shared.protocol.messages import PrivacyBudget, Welcome


def until(simulation, seconds):
    simulation.clock.at(seconds, lambda: None)
    simulation.clock.run_until(lambda: simulation.clock.now >= seconds)


def test_a_run_rests_in_silence_and_goes_on_resting_after_a_restart(tmp_path):
    with tiny(rounds="none", out=tmp_path).simulation() as simulation:
        simulation.switch_on()
        until(simulation, 600)
        aggregator = simulation.server.aggregator
        rounds, size = aggregator.run.state.round, aggregator.meter.total
        until(simulation, 4200)
        assert aggregator.state is State.RESTING
        assert (aggregator.run.state.round, aggregator.meter.total) == (rounds, size)
        assert np.array_equal(
            aggregator.run.model.master.vector, aggregator.run.model.reported.vector
        )
    assert len(json.loads((tmp_path / "summary.json").read_text())["rounds"]) == rounds > 10
    assert resolve({"out": tmp_path}, role=AGGREGATOR).rounds is None
    paid = entries(tmp_path)
    assert tiny(rounds="none", out=tmp_path).simulate().accuracy > 0.9
    assert entries(tmp_path) == paid


def test_a_shared_drift_is_learned_and_one_devices_passing_change_is_a_fault():
    streams = [Stream(blobs(460, seed), first=200, rate=1) for seed in range(3)]
    streams[0].change(16, 48, lambda values, _: -values)
    for stream in streams:
        stream.change(96, 1e9, lambda values, _: -values)
    with replace(tiny(rounds="none", local_steps=2), streams=streams).simulation() as simulation:
        result = simulation.run()
        events = read_drift_log(simulation.server.run.store.database).events
    decided = [(each.client, each.kind) for each in events if each.kind != "unusual"]
    assert decided[0] == ("client-0", "fault")
    assert sorted(decided[1:]) == [(f"client-{n}", "drift") for n in range(3)]
    assert "most devices share" in events[-1].reason
    assert result.summary["device_accuracy"] > 0.9 > 0.6 > result.test_accuracy  # the old data


def test_a_turn_of_120_degrees_takes_each_axis_to_the_next():
    assert np.allclose(turned(np.array([[1.0, 2, 3, 4, 5, 6]]), 120), [[3, 1, 2, 6, 4, 5]])


def test_a_scenario_changes_the_named_devices_columns_for_a_time():
    change = {"at": 10, "until": "20s", "devices": "a", "columns": [1], "shift": 2}
    federation, arrivals = tiny(2), Arrivals(first=30, rate=0.5, changes=[change])
    changed, same = arrivals.streamed(federation, "ab").streams
    expected = np.zeros((60, 6))
    expected[35:40, 1] = 2
    assert np.allclose(changed.data.values - federation.shards[0].values, expected)
    assert np.array_equal(same.data.values, federation.shards[1].values)
    with pytest.raises(InputError, match="6 columns"):
        Arrivals(first=1, rate=1, changes=[change | {"turn": 9}]).streamed(federation, "ab")


def test_a_device_with_its_own_budget_refuses_a_run_with_no_end():
    account = PrivacyAccount(PrivacyBudget(1, 1e-5), PrivacyStore(), lambda: None)
    with pytest.raises(InputError, match="no end"):
        account.enter(Welcome(b"run", 1, 0, b"", resolve({}).config, 0, rounds=0))


def test_a_device_keeps_only_its_newest_receipts(tmp_path, monkeypatch):
    monkeypatch.setattr(state_store, "MAX_RECEIPT_BYTES", 2000)
    store = state_store.StateStore(tmp_path)
    for number in range(100):
        store.add_receipt(state_store.StoredReceipt("run", number, "accepted", 1.0, "hash"))
    kept = [receipt.round for receipt in state_store.read_receipts(tmp_path)]
    assert kept == list(range(kept[0], 100)) and 10 < len(kept) < 30


@pytest.mark.parametrize("key", ["epsilon", "purse", "sites"])
def test_what_needs_a_last_round_is_refused(key):
    with pytest.raises(InputError, match=f"--{key} needs a run that ends"):
        resolve({"rounds": "none", key: 2})
