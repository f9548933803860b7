"""Rounds wait for a slow client only if its data is needed."""

import numpy as np
import pytest
from support import digits, entries

from fedmq.local.federation import Federation
from fedmq_aggregator.mechanism.needed import NeededClients
from fedmq_aggregator.records import Entry


def update(gain, staleness=0):
    return [Entry(1, "a", 1, "accepted", staleness=staleness, gain=gain)]


@pytest.mark.parametrize(
    ("gain", "staleness", "names"), [(2, 1, {"a"}), (1.9, 9, set()), (4, 0, set())]
)
def test_only_a_late_update_with_a_large_gain_shows_need(gain, staleness, names):
    needed = NeededClients()
    needed.observe(update(gain, staleness), 60)
    assert needed.names == names


def test_a_client_is_needed_until_twenty_updates_in_a_row_gain_little(caplog):
    needed = NeededClients()
    for round_ in (update(4, 5), *[update(1)] * 19, update(4), *[update(1), []] * 19):
        needed.observe(round_, 60)
    assert needed.names == {"a"}
    needed.observe(update(1), 60)
    assert not needed.names
    assert caplog.text.count("no longer wait for a") == 1


def lateness_of_slow_client(*, is_sole_owner=True, rounds=30, **settings):
    """The staleness of each update of client-0, but for any in the last round."""
    fleet = {"clients": 5, "partition": "iid", "slow": "1:6", "policy": "always"}
    whole = digits(**fleet, rounds=rounds, **settings)
    slow, *rest = whole.shards
    if is_sole_owner:
        rest = [share.subset(np.flatnonzero(share.labels < 8)) for share in rest]
    Federation.of(whole.bare_spec, [slow, *rest], whole.settings).simulate()
    own = (entry for entry in entries(settings["out"]) if entry.client == "client-0")
    return [entry.staleness for entry in own if entry.round < rounds]


def test_a_slow_sole_owner_is_waited_for_and_the_owner_is_told_once(tmp_path, caplog):
    lateness = lateness_of_slow_client(out=tmp_path)
    assert lateness[0] > 0 and lateness[-10:] == [0] * 10
    assert caplog.text.count("Rounds now wait for client-0") == 1


def test_the_wait_outlasts_a_resume(tmp_path):
    before = lateness_of_slow_client(out=tmp_path, rounds=20)
    assert set(lateness_of_slow_client(out=tmp_path)[len(before) :]) == {0}


@pytest.mark.parametrize(
    "change", [{"is_sole_owner": False}, {"quorum": 0.75}, {"units": "raw"}, {"deadline": 8}]
)
def test_otherwise_it_is_not_waited_for_and_the_owner_is_warned(tmp_path, caplog, change):
    assert min(lateness_of_slow_client(out=tmp_path, **change)) > 0
    assert "Rounds now wait" not in caplog.text
    assert "An update from client-0 came" in caplog.text
