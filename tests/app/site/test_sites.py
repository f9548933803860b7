"""Sites in the simulator, also under seeded faults. FEDMQ_SCHEDULES=1000 runs more of those."""

import json
import os
import random
from contextlib import ExitStack

import numpy as np
import pytest
from support import entries, tiny

from fedmq import InputError
from fedmq.reporting import audit
from fedmq.reporting.dashboard.history import History
from fedmq.runtime.server_app import ServerApp
from fedmq.simulator.sites import site_spec
from fedmq_aggregator.site.accounts import Accounts
from fedmq_aggregator.storage.store import Store

SCHEDULES = int(os.environ.get("FEDMQ_SCHEDULES", 12))


def check_ledgers(folder):
    audit.verify(folder)
    for site in sorted(folder.glob("sites/*")):
        audit.verify(site)
        paid = [entry.pay for entry in entries(folder) if entry.client == site.name]
        assert paid
        assert sum(entry.pay for entry in entries(site)) == pytest.approx(sum(paid), abs=1e-4)


def test_one_dense_step_through_sites_is_the_flat_one():
    settings = {"rounds": 1, "preset": "fedavg", "learning_rate": 0.05}
    flat, tiered = (tiny(5, **settings, sites=sites).simulate() for sites in (None, 2))
    assert [client["examples"] for client in tiered.summary["clients"]] == [120, 180]
    np.testing.assert_allclose(tiered.model.weight.detach(), flat.model.weight.detach(), atol=1e-6)


def test_a_site_pays_out_what_it_was_paid_and_screens_its_own_devices(tmp_path):
    result = tiny(8, sites=2, bad=["zero:1"], out=tmp_path).simulate()
    assert result.accuracy > 0.9
    check_ledgers(tmp_path)
    ledger = entries(tmp_path / "sites/site-1")
    assert {(e.verdict, e.pay) for e in ledger if e.client == "client-7"} == {("screened", 0)}
    history = History(tmp_path)
    history.refresh()
    rows = [(row["name"], row["site"]) for row in history.devices()]
    assert rows == [(f"client-{n}", f"site-{n // 4}") for n in range(8)]
    assert history.sites()[1]["pay"] == pytest.approx(sum(r["pay"] for r in history.devices()[4:]))


def test_the_roots_bytes_do_not_depend_on_the_devices():
    few, many = (tiny(count, sites=2).simulate().summary["bytes_up"] for count in (4, 24))
    assert many == pytest.approx(few, rel=0.1)


def test_a_site_that_is_cut_off_goes_on_and_catches_up(tmp_path):
    with tiny(4, sites=2, rounds=40, slow="4:10", out=tmp_path).simulation() as simulation:
        site, clock, seen = simulation.sites[0], simulation.clock, []
        clock.at(10, site.uplink.disconnect)
        clock.at(70, site.uplink.connect)
        for time in (11, 70):
            clock.at(time, lambda: seen.append(site.local.server.run.state.round))
        rounds = simulation.run().summary["rounds"]
    assert seen[1] >= seen[0] + 5
    assert "site-0" in rounds[-1]["uploads"]
    check_ledgers(tmp_path)


def test_an_outage_of_a_sites_devices_is_no_part_of_its_work(tmp_path):
    with tiny(4, sites=2, rounds=40, slow="4:10", out=tmp_path).simulation() as simulation:
        for device in simulation.sites[0].local.devices:
            simulation.clock.at(10, device.host.disconnect)
            simulation.clock.at(70, device.host.connect)
        rounds = simulation.run().summary["rounds"]
    assert "site-0" in rounds[-1]["uploads"]
    assert max(entry.train_seconds for entry in entries(tmp_path) if entry.client == "site-0") < 10


def test_the_root_hears_how_the_final_model_scores_on_the_devices(tmp_path):
    root = tiny(4, sites=2, fine_tune=1, holdout=0.3, rounds=1, out=tmp_path).simulate().summary
    for site in root["clients"]:
        own = json.loads((tmp_path / "sites" / site["name"] / "summary.json").read_text())
        assert site["local_accuracy"] == pytest.approx(own["device_accuracy"])
        personal = np.mean([device["personal_accuracy"] for device in own["clients"]])
        assert site["personal_accuracy"] == pytest.approx(personal)
    check_ledgers(tmp_path)


def test_more_sites_than_clients_are_refused():
    with pytest.raises(InputError, match="3 clients cannot fill 4 sites"):
        tiny(3, sites=4).simulate()


@pytest.mark.parametrize("seed", range(SCHEDULES))
def test_no_work_is_lost_or_paid_twice_under_faults(seed, tmp_path):
    rng = random.Random(seed)
    loss = rng.choice([0, 0.05, 0.15])
    federation = tiny(6, sites=2, rounds=12, codec="dense", screening=False, out=tmp_path)
    with federation.simulation() as simulation, ExitStack() as stack:
        clock = simulation.clock

        def later(call, within):
            clock.at(clock.now + within * rng.random(), call)

        def restart(site):
            old, accounts = site.local.server, Accounts()
            if old.node.role.done or site.local.server_host.node is None:
                return
            site.local.server_host.crash(), site.uplink.crash()
            store = stack.enter_context(Store(old.run.store.folder, durable=False))
            server = ServerApp(site_spec(federation.spec, accounts), old.settings, store, b"")
            site.install(server, accounts)
            later(lambda: site.local.server_host.boot(server.node), 4)

        def strike(left=8):
            site = rng.choice(simulation.sites)
            if rng.random() < 0.6:
                restart(site)
            else:
                site.uplink.disconnect()
                later(site.uplink.connect, 20)
            if left:
                later(lambda: strike(left - 1), 3)

        def fault_model(packet):
            is_lost = rng.random() < loss and not packet.retain
            return [] if is_lost else [rng.random() / 10] * rng.choice([1, 1, 1, 2])

        for each in (simulation, *(site.local for site in simulation.sites)):
            each.network.fault_model = fault_model
        later(strike, 2)
        clock.at(20_000, lambda: pytest.fail("the run stalled"))
        assert simulation.run().accuracy > 0.85
    check_ledgers(tmp_path)
    for site in tmp_path.glob("sites/*"):
        settled = [
            e.reason for e in entries(site) if e.verdict == "settled" and " paid " in e.reason
        ]
        rounds = {int(reason.split()[1]) for reason in settled}
        assert {e.joined for e in entries(tmp_path) if e.client == site.name} <= rounds
