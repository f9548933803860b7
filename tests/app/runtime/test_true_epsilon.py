"""A run reports no ε that its saved model lacks."""

import json
import shutil

import pytest
from stored import FIXTURES, output_of
from support import same_weights, tiny

from fedmq import InputError
from fedmq.local.federation import Federation
from fedmq.reporting.dashboard.history import History
from fedmq.runtime.serving import serve
from fedmq_client.state_store import StateStore
from fedmq_shared.config.loading import resolve, revised
from fedmq_shared.data.split import Split

PRIVATE = {"epsilon": 3, "batch_size": 20, "rounds": 2, "threads": 1}


def table(file, rows=120, offset=0):
    lines = (f"{offset + n % 7}.5,{n % 5}.25,{n % 2}\n" for n in range(rows))
    file.write_text("x,y,label\n" + "".join(lines))
    return str(file)


@pytest.mark.parametrize("more", [{}, {"sites": 2}])
def test_a_simulation_seeds_its_noise_only_if_it_is_given_a_seed(more):
    def twice(**seed):
        return [tiny(2, **PRIVATE, **more, **seed).simulate().model for _ in range(2)]

    assert not same_weights(*twice())
    assert same_weights(*twice(seed=0))


@pytest.mark.parametrize(("first", "then"), [({}, {"seed": 0}), ({"seed": 0}, {})])
def test_a_resumed_simulation_draws_its_noise_as_it_began(first, then, tmp_path):
    tiny(2, out=tmp_path / "a", **PRIVATE, **first).simulate()
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    longer = PRIVATE | {"epsilon": 6, "rounds": 4} | then
    models = [tiny(2, out=tmp_path / name, **longer).simulate().model for name in "ab"]
    assert same_weights(*models) == bool(first)
    page = History(tmp_path / "a")
    page.refresh()
    assert page.devices()[0]["simulated_epsilon" if first else "epsilon"] > 3
    assert ("simulated ε" in output_of("ledger", tmp_path / "a")) == bool(first)


def test_a_simulated_client_writes_its_account_before_it_trains(tmp_path):
    with tiny(1, out=tmp_path, **PRIVATE).simulation() as simulation:
        simulation.switch_on()
        simulation.clock.run_until(lambda: simulation.server.run.state.round == 1)
        assert StateStore(tmp_path / "clients/client-0").load("privacy")["epsilon"] > 1


def test_a_run_that_has_lost_its_clients_accounts_does_not_spend_them_again(tmp_path):
    tiny(2, out=tmp_path, **PRIVATE).simulate()
    shutil.rmtree(tmp_path / "clients/client-1")
    with pytest.raises(InputError, match=r"client-1.privacy\.safetensors is missing"):
        tiny(2, out=tmp_path, **PRIVATE | {"rounds": 4}).simulate()


@pytest.mark.parametrize("start", [Federation.named, serve])
@pytest.mark.parametrize("validation", [None, "logs/a.csv", "logs"])
def test_no_part_of_a_private_file_serves_as_validation_data(start, validation, tmp_path):
    (tmp_path / "logs").mkdir()
    table(tmp_path / "logs/a.csv")
    flags = {"dataset": str(tmp_path / "logs"), "validation": validation and tmp_path / validation}
    with pytest.raises(InputError, match="--validation"):
        start(resolve(PRIVATE | flags | {"broker": "mqtt://127.0.0.1:1"}))


def test_a_private_run_is_scaled_and_steered_by_the_public_data_alone(tmp_path):
    private, public = table(tmp_path / "a.csv", offset=1000), table(tmp_path / "b.csv", 21)
    flags = {"dataset": private, "validation": public, "clients": 2, "out": tmp_path / "run"}
    federation = Federation.named(resolve(PRIVATE | flags))
    federation.simulate()
    assert len(federation.spec.validation) == 21
    assert json.loads((tmp_path / "run/schema.json").read_text())["mean"][0] == 3.5


def test_an_aggregator_scales_by_no_row_that_a_device_with_a_budget_trains_on():
    flags = {"dataset": str(FIXTURES / "v2/fan-a.csv"), "label": "state"}
    split = Split(resolve(flags))
    assert split.public_schema().mean == pytest.approx(split.validation().values.mean(0), 1e-4)
    assert not Split(resolve(flags | {"epsilon": 3})).schema.is_scaled


def test_a_device_that_takes_a_budget_after_training_in_the_clear_gets_no_epsilon():
    with tiny(1, rounds=4, threads=1).simulation() as simulation:
        (device,) = simulation.devices
        simulation.switch_on()
        simulation.clock.run_until(lambda: simulation.server.run.state.round == 2)
        device.host.crash()
        device._settings = revised(device._settings, epsilon=3)
        device.boot()
        simulation.clock.run_until(lambda: simulation.server.node.role.done)
        summary = simulation.finish().summary
    assert device._privacy_store.epsilon and summary["clients"][0]["epsilon"] is None


@pytest.mark.parametrize("private", [1, 2])
def test_a_site_reports_an_epsilon_only_if_it_holds_for_all_its_devices(private):
    with tiny(2, rounds=2, threads=1, sites=1, screening=False).simulation() as simulation:
        for device in simulation.sites[0].local.devices[:private]:
            device._settings = revised(device._settings, epsilon=3)
        (site,) = simulation.run().summary["clients"]
    assert (site["epsilon"] is not None) == (private == 2)
