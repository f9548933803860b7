import pytest
from support import LINEAR, blobs, tiny

import fedmq
from fedmq_shared.config import roles
from fedmq_shared.config.loading import resolve
from fedmq_shared.model_files import SETTINGS_FILE, save_description


def test_a_simulation_warns_of_a_broker_and_goes_on(caplog):
    result = fedmq.simulate(
        LINEAR, clients=[blobs(30)], validation=blobs(30), rounds=1, broker="mqtt://me:secret@x"
    )
    assert len(result.summary["rounds"]) == 1
    assert "a simulation has no use for it: broker." in caplog.text and "secret" not in caplog.text


@pytest.mark.parametrize(
    ("role", "given", "warning"),
    [
        (roles.CLIENT, {"rounds": 30, "learning_rate": 1}, "for it: learning-rate, rounds."),
        (roles.AGGREGATOR, {"stay": True, "policy": "always"}, "for it: stay."),
        (roles.SIMULATION, {"min_battery": 30, "daily_bytes": "1MB"}, "--changing: min-battery."),
        (roles.SIMULATION, {"max_temperature": 70, "changing": True}, "for it: max-temperature."),
        (roles.AGGREGATOR, {"dashboard_port": 80}, "the dashboard is off: dashboard-port."),
        (roles.SIMULATION, {"preset": "fedavg", "density_up": 0.1}, "not auto: density-up."),
    ],
)
def test_a_setting_that_would_do_nothing_is_named(role, given, warning, caplog):
    resolve(given, role=role)
    assert len(caplog.messages) == 1 and caplog.messages[0].endswith(warning)


@pytest.mark.parametrize(
    ("role", "key", "value"),
    [(roles.FEDERATION, "stay", True), (roles.SITE, "rounds", 3), (roles.SITE, "preset", "paper")],
)
def test_a_setting_that_is_said_to_be_ignored_is_not_applied(role, key, value, caplog):
    settings = resolve({key: value}, role=role)
    assert f"no use for it: {key}." in caplog.text
    assert dict(settings) == dict(resolve({})) and not settings.is_given(key)


def test_simulated_batteries_obey_the_limit_and_no_warning_denies_it(caplog):
    def skips(**limit):
        clients, fixed = [blobs(30, seed) for seed in range(4)], {"policy": "always", "rounds": 8}
        result = fedmq.simulate(
            LINEAR, clients=clients, validation=blobs(30), changing=True, **fixed, **limit
        )
        return sum(len(row["skipped"]) for row in result.summary["rounds"])

    assert skips() == 0 < skips(min_battery=99)
    assert "Ignored" not in caplog.text


def test_only_what_the_user_chose_earns_a_warning(tmp_path, caplog):
    resolve({"preset": "paper", "budget": None}, role=roles.CLIENT)
    assert not caplog.messages
    save_description(tmp_path, resolve({"rounds": 7}), None)
    resolve({}, tmp_path / SETTINGS_FILE, role=roles.CLIENT)
    assert caplog.messages == ["Ignored, since a client has no use for it: rounds."]


@pytest.mark.parametrize(("density", "warns"), [(0.01, True), (0.1, False)])
def test_a_density_that_is_under_one_parameter_is_named(caplog, density, warns):
    tiny(rounds=1, density_up=density).simulate()  # the model has 21
    assert ("density-up is less than one" in caplog.text) == warns
