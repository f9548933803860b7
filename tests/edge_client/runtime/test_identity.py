import shutil
import socket

import pytest
from support import V1

from fedmq_client.runtime.app import open_device
from fedmq_shared.config.loading import resolve


@pytest.fixture
def start(monkeypatch, tmp_path):
    """Starts a stock Pi with this home folder. Gives its name and the key that it trusts."""
    monkeypatch.setattr(socket, "gethostname", lambda: "raspberrypi")

    def started(home, out=None, **given):
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / home))
        given |= {"broker": "mqtt://127.0.0.1", "out": out and tmp_path / out}
        with open_device(resolve(given)) as (settings, verifier):
            return settings.name, verifier.key

    return started


def test_two_stock_pis_differ_and_each_keeps_its_name_when_a_folder_is_new(start):
    one, other = start("one", "state"), start("other")
    assert one != other and one[0].startswith("raspberrypi-")
    assert start("one") == start("one", "another") == start("new", "state") == one


def test_a_given_name_is_kept(start):
    start("home", "state", name="pump")
    assert start("home", "state")[0] == "pump"


def test_a_device_that_has_run_under_its_hosts_name_keeps_it(start, tmp_path):
    shutil.copytree(V1 / "finished/clients/client-a", tmp_path / "state")
    (tmp_path / "private/fedmq/default/raspberrypi").mkdir(parents=True)
    assert start("home", "state")[0] == start("private")[0] == "raspberrypi"


def test_an_accepted_key_outlasts_a_new_home_or_a_new_out(start):
    start("home", "state", name="pi", aggregator_key="AB" * 32)
    assert start("new", "state") == start("home", "another", name="pi") == ("pi", b"\xab" * 32)
    assert start("home", name="pi", federation="annex") == ("pi", None)


def test_two_unnamed_devices_on_one_machine_differ_unless_that_would_lift_a_budget(start, tmp_path):
    first, _ = start("home", "one")
    with open_device(resolve({"broker": "mqtt://127.0.0.1", "out": tmp_path / "one"})):
        assert start("home", "two")[0] == f"{first}-2"
    assert start("home", "two")[0] == f"{first}-2"
    with open_device(resolve({"broker": "mqtt://127.0.0.1", "epsilon": 1})):
        assert start("home", "three")[0] == first
